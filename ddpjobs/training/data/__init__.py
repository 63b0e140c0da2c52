"""Loaders and iterators that give every rank the same number of steps, and can resume within an epoch."""
