"""Builds results.h5 from the journals, and reads it back."""
