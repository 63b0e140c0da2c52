"""Collectives between the ranks' writer threads, over their own connections to the job's TCPStore.

MPI and the process groups belong to the training thread: calls from a second thread could come in another order.
"""

import socket
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from ddpjobs.rank.runtime.control_plane import Group
from ddpjobs.rank.runtime.rendezvous import connect_to_store
from ddpjobs.rank.runtime.store_group import SignedStore, StoreRounds
from ddpjobs.rank.runtime.tcp_store import JobStore
from ddpjobs.util.errors import UsageError

_MIN_SLEEP_SECONDS, _MAX_SLEEP_SECONDS = 0.002, 0.25
_CONNECT_SECONDS = 10.0

_T = TypeVar("_T")


class _JobStoreClient(SignedStore):
    def __init__(self, job_store: JobStore, rank: int, secret: bytes) -> None:
        super().__init__(rank, job_store.world_size, secret)
        self._job_store = job_store

    @cached_property
    def store(self) -> Any:
        return connect_to_store(self._job_store.address, self._job_store.port)

    def reconnect(self) -> None:
        """Raises OSError at once if rank 0 is gone, where torch would retry for minutes."""
        socket.create_connection((self._job_store.address, self._job_store.port), _CONNECT_SECONDS).close()
        vars(self).pop("store", None)


class WriterGroup(Group):
    """A `SaveGroup`. All ranks give the same `name`, which no earlier group had, and the same `secret`."""

    def __init__(self, job_store: JobStore, rank: int, name: str, secret: bytes) -> None:
        self._client, self._abort_key = _JobStoreClient(job_store, rank, secret), f"{name}/aborted"
        super().__init__(StoreRounds(self._client, name, self._wait))

    def all_gather(self, value: _T) -> list[_T]:
        return self._objects.allgather(value)

    def gather(self, value: _T) -> list[_T]:
        return self._objects.gather(value) or []

    def abort(self, message: str) -> None:
        """Makes the ranks that wait for this one raise a UsageError. The group is of no use afterwards."""
        self._client.reconnect()  # The connection may be what has failed.
        self._client.put(self._abort_key, message.encode(errors="replace"))

    def _wait(self, is_done: Callable[[], bool]) -> None:
        """Each look takes the GIL from training, so it looks ever more seldom."""
        start = time.monotonic()
        while not is_done():
            if self._client.has(self._abort_key):
                raise UsageError(self._client.get(self._abort_key)[0].decode())
            time.sleep(min(max((time.monotonic() - start) / 10, _MIN_SLEEP_SECONDS), _MAX_SLEEP_SECONDS))
