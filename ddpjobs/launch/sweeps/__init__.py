"""Sweeps: a run for each point of a grid, as Slurm job arrays or packed into the slots of a few nodes."""
