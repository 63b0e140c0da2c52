"""Pure functions that cut a dataset into global batches, and each batch into the ranks' slices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class BatchSlice(NamedTuple):
    """One rank's part of one global batch, as indices into the epoch's order."""

    start: int
    stop: int
    total: int
    """The size of the global batch."""

    @property
    def size(self) -> int:
        return self.stop - self.start

    def piece(self, number: int, pieces: int) -> "BatchSlice":
        """Pieces differ by one sample at most, and the earlier ones are the larger."""
        each, extra = divmod(self.size, pieces)
        start = self.start + number * each + min(number, extra)
        return BatchSlice(start, start + each + (number < extra), self.total)

    def cut(self, pieces: int, usual: int, batch_size: int) -> list["BatchSlice"]:
        """Micro-batches. A short batch fills as few as their `usual` size allows, since BatchNorm needs two samples."""
        filled = pieces if self.total == batch_size else min(pieces, -(-self.size // max(1, usual)))
        empty = BatchSlice(self.stop, self.stop, self.total)
        return [self.piece(number, filled) if number < filled else empty for number in range(pieces)]


def shard_slicer(shard_sizes: Sequence[int], rank: int) -> Callable[[BatchSlice], BatchSlice]:
    """Returns a function from a global batch to this rank's slice of it, as indices into the rank's own shard.

    The ranks are halved repeatedly, and each time the samples so far are divided in proportion to the shard sizes. So
    the slices always add up, no rank's index ever decreases, and all shards run out together.
    """
    halvings = []
    while len(shard_sizes) > 1:
        middle = len(shard_sizes) // 2
        halvings.append((sum(shard_sizes[:middle]), sum(shard_sizes) or 1, rank < middle))
        shard_sizes, rank = (shard_sizes[:middle], rank) if rank < middle else (shard_sizes[middle:], rank - middle)

    def own(samples: int) -> int:
        for lower, both, is_lower in halvings:
            taken = (2 * samples * lower + both) // (2 * both)
            samples = taken if is_lower else samples - taken
        return samples

    return lambda batch: BatchSlice(own(batch.start), own(batch.stop), batch.total)


def loss_weight(count: float, total: float, world_size: int) -> float:
    """The factor on a rank's mean loss that makes DDP's plain average of gradients the mean over all items."""
    return count * world_size / total if total else 0.0
