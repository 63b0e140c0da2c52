"""What `job.ddp` adds to DistributedDataParallel: weighted gradients, compression, local SGD and evaluation."""
