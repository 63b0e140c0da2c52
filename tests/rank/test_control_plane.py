"""The collective calls of `ControlPlane`, on a second transport in which each rank is a thread."""

import io
import math
import queue
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from ddpjobs import UsageError
from ddpjobs.rank.runtime import byte_stream
from ddpjobs.rank.runtime.control_plane import Call, ControlPlane
from tests.support import TIMEOUT_SECONDS


@dataclass
class ThreadCommunicator:
    rank: int
    size: int
    barrier: threading.Barrier
    values: list

    def allgather(self, value):
        self.values[self.rank] = value
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values

    def gather(self, value):
        values = self.allgather(value)
        return None if self.rank else values

    def bcast(self, value, root):
        return self.allgather(value)[root]


class ThreadGroup(ControlPlane):
    def __init__(self, rank, barrier, values, queues):
        super().__init__(ThreadCommunicator(rank, barrier.parties, barrier, values), on_progress=lambda: None)
        self._queues = queues

    def _all_reduce(self, values, timeout=math.inf):
        values[:] = array("d", map(sum, zip(*self._objects.allgather(values.tolist()), strict=True)))

    def send(self, data, dest):
        self._queues[self.rank, dest].put(bytearray(data))

    def recv(self, source):
        return self._queues[source, self.rank].get(timeout=TIMEOUT_SECONDS)


def on_ranks(*functions):
    """What each rank's function returned or raised."""
    shared = threading.Barrier(len(functions), timeout=TIMEOUT_SECONDS), [None] * len(functions)
    queues = {(0, 1): queue.Queue()}
    with ThreadPoolExecutor(len(functions)) as pool:
        futures = [pool.submit(function, ThreadGroup(rank, *shared, queues)) for rank, function in enumerate(functions)]
    return [future.exception() or future.result() for future in futures]


def test_reduce_gather_and_broadcast():
    def calls(group):
        return group.all_reduce(group.rank), group.gather(group.rank), group.broadcast(lambda: group.rank, root=2)

    assert on_ranks(calls, calls, calls) == [(3, [0, 1, 2], 2), (3, [], 2), (3, [], 2)]


def test_a_usage_error_on_one_rank_is_raised_on_all():
    def refuse():
        raise UsageError("no such file")

    errors = on_ranks(lambda group: group.agree(int), lambda group: group.agree(refuse))
    assert list(map(repr, errors)) == ["UsageError('no such file')"] * 2


def test_ranks_that_make_different_calls_are_told_which():
    for error in on_ranks(lambda group: group.mean(1, 1), ControlPlane.barrier, ControlPlane.barrier):
        assert isinstance(error, UsageError)
        assert "2 ranks in job.barrier" in str(error)
        assert "1 rank in job.mean" in str(error)


def test_a_call_fails_if_another_ranks_script_has_ended():
    error, _ = on_ranks(ControlPlane.barrier, lambda group: group._count_calls(Call.EXIT))
    assert isinstance(error, RuntimeError)


@pytest.mark.parametrize("join", [ControlPlane.join, ControlPlane.join_in_background])
def test_a_rank_that_has_run_out_joins_the_others_means_with_no_weight(join):
    def busy(group):
        means = [group.mean(3, 2), group.mean(math.nan, 0)]
        group.join()
        return means, group.all_gather("next")

    (means, _), after = on_ranks(busy, lambda group: join(group) or group.all_gather("next"))
    assert means == pytest.approx([3, math.nan], nan_ok=True)
    assert after == ["next", "next"]


def test_a_stream_longer_than_a_chunk_arrives_whole(monkeypatch):
    monkeypatch.setattr(byte_stream, "CHUNK_BYTES", 7)

    def send(group):
        with io.BufferedWriter(sender := byte_stream.ByteSender(group, 1)) as file:
            file.write(bytes(range(100)))
        sender.end()

    assert on_ranks(send, lambda group: byte_stream.ByteReceiver(group, 0).read()) == [None, bytes(range(100))]
