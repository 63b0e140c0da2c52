"""Samples a node's processes, CPUs and network, in a process of its own."""
