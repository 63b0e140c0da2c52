"""Recognizes DDP's comm hooks by the qualified names under which a run records them."""

LOCAL_SGD = frozenset({"LocalSgd.average_within_node", "post_localSGD_hook"})
"""Of `job.ddp(sync_every=...)` and of PyTorch. With either, the nodes' weights differ by design."""
JOB_COMPRESSION = frozenset({"_CompressionHook.compressed", "_Exchange.compressed"})
"""Of `job.ddp(compress=...)`. The second is in runs of 0.1.0."""
