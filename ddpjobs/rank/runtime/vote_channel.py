"""Carries votes over MPI, on a communicator of their own, since one may be under way during any other call."""

from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING

from ddpjobs.stopping.vote import StopVote

if TYPE_CHECKING:
    from mpi4py import MPI


class MpiVoteChannel:
    def __init__(self, comm: "MPI.Intracomm", wait: Callable[["MPI.Request"], object]) -> None:
        from mpi4py import MPI

        self._comm, self._wait, self._in_place, self._largest = comm, wait, MPI.IN_PLACE, MPI.MAX
        self._fields = array("d", StopVote().as_numbers())
        self._request: MPI.Request | None = None

    def post(self, vote: StopVote) -> None:
        self._fields = array("d", vote.as_numbers())
        self._request = self._comm.Iallreduce(self._in_place, self._fields, self._largest)

    def nudge(self) -> None:
        """MPI moves a reduction on only while it is called."""
        if self._request and self._request.Test():
            self._request = None

    def read(self) -> StopVote:
        if self._request:
            self._wait(self._request)
            self._request = None
        return StopVote.of_numbers(self._fields)

    def retire(self) -> bool:
        """For a rank that has left its script, to call until it returns True. It never waits.

        The rank hands in one last vote that says so. No rank votes again after that tally, so none waits for it.
        """
        self.nudge()
        if not self._request and not StopVote.of_numbers(self._fields).gone:
            self.post(StopVote(gone=1))
        return not self._request
