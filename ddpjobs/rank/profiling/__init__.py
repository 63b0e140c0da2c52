"""Starts what `observe` provides, and does the measurements that need all ranks."""
