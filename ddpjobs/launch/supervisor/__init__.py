"""The process that supervises one attempt: it starts the ranks, detects hangs, records the end and requeues."""
