"""Measures a rank without changing its training, and never communicates with other ranks."""
