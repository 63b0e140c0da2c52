"""Runs the user's script from the snapshot, and redirects its imports and file calls there."""
