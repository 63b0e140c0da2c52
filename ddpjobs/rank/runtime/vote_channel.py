"""Carries stop votes over MPI. It has its own communicator, since a vote may be in flight during any other call."""

from array import array
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ddpjobs.stopping.vote import StopVote

if TYPE_CHECKING:
    from mpi4py import MPI


class MpiVoteChannel:
    def __init__(self, comm: "MPI.Intracomm", wait: Callable[["MPI.Request"], object]) -> None:
        from mpi4py import MPI

        self._all_reduce_max = partial(comm.Iallreduce, MPI.IN_PLACE, op=MPI.MAX)
        self._wait = wait
        self._fields = array("d", StopVote().as_numbers())
        self._request: MPI.Request | None = None

    def post(self, vote: StopVote) -> None:
        self._fields = array("d", vote.as_numbers())
        self._request = self._all_reduce_max(self._fields)

    def nudge(self) -> None:
        """MPI makes progress on a nonblocking reduction only while it is being called."""
        if self._request and self._request.Test():
            self._request = None

    def read(self) -> StopVote:
        if self._request:
            self._wait(self._request)
            self._request = None
        return StopVote.of_numbers(self._fields)

    def retire(self) -> bool:
        """A rank whose script has ended calls this until it returns True. It never blocks.

        The rank casts one last vote, marked `gone`. No rank votes again after that round, so none waits for this one.
        """
        self.nudge()
        if not self._request and not StopVote.of_numbers(self._fields).gone:
            self.post(StopVote(gone=1))
        return not self._request
