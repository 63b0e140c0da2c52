"""The login node and the batch step: start a run, see it to its end, and tell how it stands."""
