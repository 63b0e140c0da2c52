"""When to save and stop: the deadline, the forecast and the vote. It imports neither torch nor MPI."""
