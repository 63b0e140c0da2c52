"""Job settings, the templates that hold them, and the states of a run."""
