"""`ddpjobs compare`: runs side by side, and why one is slower."""
