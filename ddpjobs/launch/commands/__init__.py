"""Builds the commands that start a job: its shell lines, srun and mpiexec."""
