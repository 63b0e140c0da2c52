"""Samples and queries GPUs. All that depends on a vendor is in `cluster.gpu_vendors`."""
