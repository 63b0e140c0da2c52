"""The benchmark `time-to-loss`: how soon two nodes on a slow link reach the held-out loss of one."""
