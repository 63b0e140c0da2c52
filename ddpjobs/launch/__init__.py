"""Starts runs and sweeps, supervises their ranks, and reports their state."""
