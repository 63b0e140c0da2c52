"""How a data set is cut into global batches, and each batch into the ranks' shares. Pure functions."""

from typing import NamedTuple


class Share(NamedTuple):
    """One rank's part of one global batch, as places in the epoch's order."""

    start: int
    stop: int
    total: int
    """The size of the global batch."""

    @property
    def size(self) -> int:
        return self.stop - self.start


def count_batches(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)


def share_of(batch: int, samples: int, batch_size: int, rank: int, world_size: int) -> Share:
    """Shares differ by one sample at most, and the lower ranks take the larger ones."""
    first = batch * batch_size
    total = min(batch_size, samples - first)
    each, extra = divmod(total, world_size)
    start = first + rank * each + min(rank, extra)
    return Share(start, start + each + (rank < extra), total)


def loss_weight(count: float, total: float, world_size: int) -> float:
    """The factor on a rank's mean loss that makes DDP's plain average of gradients the mean over all items."""
    return count * world_size / total if total else 0.0
