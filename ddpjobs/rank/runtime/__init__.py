"""What makes a process a rank: MPI, GPU binding, the rendezvous of torch.distributed, and error reports."""
