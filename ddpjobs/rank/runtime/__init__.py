"""What makes a process a rank: the control plane, GPU binding, torch.distributed's rendezvous, and error reports."""
