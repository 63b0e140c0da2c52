"""Copies a script's code and configuration into the run folder, so that later edits do not reach the job."""
