"""What training and analysis both know of DDP's comm hooks, such as the names under which a run records them."""

LOCAL_SGD = frozenset({"LocalSgd.average_within_node", "post_localSGD_hook"})
"""Of `job.ddp(sync_every=...)` and of PyTorch. With either, the nodes' weights differ by design."""
JOB_COMPRESSION = frozenset({"_CompressionHook.compressed", "_Exchange.compressed"})
"""Of `job.ddp(compress=...)`. The second is in runs of 0.1.0."""


def overlapped_steps(sync_every: int) -> int:
    """How many steps the nodes take while their exchange is under way. An older result would fit them worse."""
    return sync_every // 4
