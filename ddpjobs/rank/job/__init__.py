"""`Job`, and the loops, checkpoints and resumes behind it."""
