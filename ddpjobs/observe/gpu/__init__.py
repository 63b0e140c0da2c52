"""Reads GPUs through their vendor's library."""
