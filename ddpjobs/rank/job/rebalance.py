"""`job.rebalance`: carries out the plan of moves, over MPI."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import Subset

from ddpjobs.rank.context import RankContext
from ddpjobs.rank.runtime.byte_stream import CHUNK_BYTES, ByteReceiver, ByteSender
from ddpjobs.training.data.loader import check_indexable
from ddpjobs.training.data.pickling import dump_portable
from ddpjobs.training.data.rebalance_plan import (
    Move,
    concat_blocks,
    find_changing_sample,
    plan_moves,
    split_into_blocks,
)
from ddpjobs.util.errors import UsageError


def rebalance(shard: Any, context: RankContext) -> Any:
    world = context.world
    size = world.agree(lambda: check_indexable(shard, "job.rebalance"))
    sizes, hosts = zip(*world.all_gather((size, context.placement.host)), strict=True)
    if not any(sizes):
        raise UsageError("job.rebalance was given an empty data set on every rank. Check the path or the filter.")
    world.agree(lambda: _refuse_changing_samples(shard))
    mover = _Mover(shard, context)
    for move in plan_moves(sizes, hosts):  # All ranks keep to one order, so the first move that is left can always go.
        if world.rank == move.source:
            mover.send(move)
            size = move.samples.start
        elif world.rank == move.target:
            mover.receive(move)
    if faults := [(takes, fault) for takes, fault in world.all_gather((size == len(shard), mover.fault)) if fault]:
        raise UsageError(min(faults)[1])  # A sender's fault comes first, since it cuts its stream short.
    if mover.received:
        return concat_blocks(shard, mover.received)
    return shard if size == len(shard) else Subset(shard, range(size))


def _refuse_changing_samples(shard: Any) -> None:
    try:
        index = find_changing_sample(shard)
    except Exception:  # The move will meet the same fault, and name it.
        return
    if index is not None:
        raise UsageError(
            f"job.rebalance was given a data set whose sample {index} changes from read to read, and a sample that"
            " moves would keep one draw for good. Give it the raw samples, and the augmentation apart:"
            " job.rebalance(part, transform=augment)."
        )


class _Mover:
    """After a fault it still ends each of its streams, so that no rank is left waiting."""

    def __init__(self, shard: Any, context: RankContext) -> None:
        self._shard, self._context = shard, context
        self.received: list[Any] = []
        self.fault: str | None = None

    def send(self, move: Move) -> None:
        outlet = ByteSender(self._context.world, move.target)
        file = io.BufferedWriter(outlet, CHUNK_BYTES)
        with self._noting_faults("read and pickle"):
            for block in () if self.fault else split_into_blocks(self._shard, move.samples):
                dump_portable(block, file)
                self._context.heartbeat.beat()
        file.close()
        outlet.end()

    def receive(self, move: Move) -> None:
        inlet = ByteReceiver(self._context.world, move.source)
        file = io.BufferedReader(inlet)
        with self._noting_faults("unpickle"):
            while file.peek(1):
                self.received.append(pickle.load(file))
        inlet.drain()

    @contextmanager
    def _noting_faults(self, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault = self.fault or (
                f"job.rebalance could not {work} a sample on rank {self._context.world.rank} ({error!r})."
                " Mend that, or leave the parts as they are: job.loader(part, sharded=True) takes any sizes."
            )
