"""The process that runs one attempt: it starts the ranks, detects hangs, records the outcome and requeues."""
