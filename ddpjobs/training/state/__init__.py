"""Finds all that a script's loops change, so that a checkpoint holds it whether it was named or not."""
