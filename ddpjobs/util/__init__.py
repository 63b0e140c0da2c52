"""Small helpers that every part shares: errors, logging, units, durations, files and processes."""
