"""The machine around a job: Slurm, environment variables and the choice of a GPU."""
