"""`job.rebalance`: moves samples between ranks over MPI, following `rebalance_plan`."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import Subset

from ddpjobs.rank.context import RankContext
from ddpjobs.rank.runtime.byte_stream import CHUNK_BYTES, ByteReceiver, ByteSender
from ddpjobs.training.data.consistency import find_changing_sample
from ddpjobs.training.data.loader import check_indexable
from ddpjobs.training.data.pickling import dump_portable
from ddpjobs.training.data.rebalance_plan import Move, concat_blocks, plan_moves, split_into_blocks
from ddpjobs.util.errors import UsageError


def rebalance(shard: Any, context: RankContext) -> Any:
    group = context.group
    size = group.agree(lambda: check_indexable(shard, "job.rebalance"))
    sizes, hosts = zip(*group.all_gather((size, context.placement.host)), strict=True)
    if not any(sizes):
        raise UsageError("job.rebalance got an empty dataset on every rank. Check the dataset's path and filters.")
    group.agree(lambda: _refuse_changing_samples(shard))
    mover = _Mover(shard, context)
    for move in plan_moves(sizes, hosts):  # All ranks use one order, so the first move that is left can always go.
        if group.rank == move.source:
            mover.send(move)
            size = move.samples.start
        elif group.rank == move.target:
            mover.receive(move)
    sent_nothing = size == len(shard)
    if errors := [report for report in group.all_gather((sent_nothing, mover.error)) if report[1]]:
        raise UsageError(min(errors)[1])  # A sender's error comes first, since it cuts its stream short.
    if mover.received:
        return concat_blocks(shard, mover.received)
    return shard if sent_nothing else Subset(shard, range(size))


def _refuse_changing_samples(shard: Any) -> None:
    try:
        index = find_changing_sample(shard)
    except Exception:  # The move will meet the same error, and name it.
        return
    if index is not None:
        raise UsageError(
            f"job.rebalance got a dataset whose sample {index} changes each time it is read. A moved sample is read"
            " only once, so its augmentation would be frozen. Pass the raw dataset and the augmentation separately:"
            " job.rebalance(part, transform=augment)."
        )


class _Mover:
    """After an error it still ends each of its streams, so that no rank is left waiting."""

    def __init__(self, shard: Any, context: RankContext) -> None:
        self._shard, self._context = shard, context
        self.received: list[Any] = []
        self.error: str | None = None

    def send(self, move: Move) -> None:
        sender = ByteSender(self._context.group, move.target)
        file = io.BufferedWriter(sender, CHUNK_BYTES)
        with self._recording_errors("read and pickle"):
            for block in () if self.error else split_into_blocks(self._shard, move.samples):
                dump_portable(block, file)
                self._context.heartbeat.beat()
        file.close()
        sender.end()

    def receive(self, move: Move) -> None:
        receiver = ByteReceiver(self._context.group, move.source)
        file = io.BufferedReader(receiver)
        with self._recording_errors("unpickle"):
            while file.peek(1):
                self.received.append(pickle.load(file))
        receiver.drain()

    @contextmanager
    def _recording_errors(self, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or (
                f"job.rebalance could not {work} a sample on rank {self._context.group.rank} ({error!r})."
                " Fix that error, or skip job.rebalance: job.loader(part, sharded=True) accepts shards of any size."
            )
