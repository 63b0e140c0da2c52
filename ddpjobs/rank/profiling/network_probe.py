"""A short probe of the script's own process group: the latency and the bandwidth of an all-reduce."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

from ddpjobs.store.schema import Row

LATENCY_ROUNDS, BANDWIDTH_ROUNDS = 7, 3
MIN_BYTES, MAX_BYTES = 1 << 18, 1 << 26
LONG_ENOUGH_SECONDS = 0.01
"""The message grows until an all-reduce takes this long. An all-reduce of ten times that is not repeated."""


def probe(group: dist.ProcessGroup, device: torch.device, *, with_bandwidth: bool) -> Iterator[Row]:
    """Rows of /network. Every rank of the group must call it. Each decision follows from figures that all share."""
    ranks, backend = group.size(), _backend(group, device)
    largest, timed = partial(largest_of, group, device), partial(time_all_reduce, group)

    if backend == "gloo":
        yield "transport", -1, float("nan"), -1, "gloo/TCP"
    word = torch.zeros(1, dtype=torch.float32, device=device)
    yield "latency", -1, statistics.median(timed(word) for _ in range(LATENCY_ROUNDS)), word.nbytes, backend
    if not with_bandwidth:
        return

    size, times = MIN_BYTES // 4, [0.0]
    while size < MAX_BYTES and times[0] < LONG_ENOUGH_SECONDS:
        size *= 4
        try:
            message = torch.zeros(size // 4, dtype=torch.float32, device=device)
        except RuntimeError:
            message = word
        if largest(message is word):  # A rank has no memory to spare.
            return
        times = [timed(message)]
        if times[0] >= LONG_ENOUGH_SECONDS and times[0] < 10 * LONG_ENOUGH_SECONDS:
            times = [min(times[0], timed(message))]  # The first of a size may have set up buffers.
    if times[0] < 10 * LONG_ENOUGH_SECONDS:
        times = [timed(message) for _ in range(BANDWIDTH_ROUNDS)]
    yield "bandwidth", -1, bus_bandwidth(size, statistics.median(times), ranks), size, backend


def largest_of(group: dist.ProcessGroup, device: torch.device, value: float) -> float:
    shared = torch.tensor([value], dtype=torch.float32, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    return shared.item()


def time_all_reduce(group: dist.ProcessGroup, message: torch.Tensor) -> float:
    """The shortest time of any rank: the rank that came last has waited for no other."""
    start = time.perf_counter()
    dist.all_reduce(message, group=group)
    message[0].item()
    return -largest_of(group, message.device, start - time.perf_counter())


def bus_bandwidth(size: int, seconds: float, ranks: int) -> float:
    """As nccl-tests has it: the bytes that each link carries in a second, whatever the number of ranks."""
    return size / seconds * 2 * (ranks - 1) / ranks


def _backend(group: dist.ProcessGroup, device: torch.device) -> str:
    """A group may have a backend for each kind of device, as in `cpu:gloo,cuda:nccl`."""
    pairs = (pair.rpartition(":") for pair in dist.get_backend_config(group).split(","))
    return next((name for kind, _, name in pairs if kind in ("", device.type)), "")
