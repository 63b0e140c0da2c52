"""What only watches a rank, and never communicates."""
