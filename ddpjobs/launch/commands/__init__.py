"""Builds every command that starts a process of a job. No other code knows the Python, or srun's options."""
