"""One process of a job: start-up, pinning, `Job` and failures."""
