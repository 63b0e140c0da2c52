"""What `job.ddp` adds to DistributedDataParallel: weighted gradients, compression and evaluation."""
