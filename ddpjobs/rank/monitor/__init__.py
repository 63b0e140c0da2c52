"""The small parent process of each rank. It forwards signals, reports progress and records how the rank ended."""
