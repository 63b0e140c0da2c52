#!/bin/bash

# Parameters
#SBATCH --error={project}/queued-run/logs/launcher.log
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output={project}/queued-run/logs/launcher.log
#SBATCH --requeue

# setup
cd {project} || exit 1

# command
export SUBMITIT_EXECUTOR=slurm
exec {python} -P -m ddpjobs.launch.supervisor {project}/queued-run
