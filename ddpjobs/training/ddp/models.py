"""The DDP models of a rank, and what a step does to them."""

import weakref

from torch.nn.parallel import DistributedDataParallel

from ddpjobs.util.errors import UsageError


class DdpModels:
    """It keeps none of them alive."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[DistributedDataParallel]] = []
        self._unsynced: list[DistributedDataParallel] = []

    def add(self, model: DistributedDataParallel) -> None:
        self._references = [*filter(lambda reference: reference() is not None, self._references), weakref.ref(model)]

    def live(self) -> list[DistributedDataParallel]:
        return [model for reference in self._references if (model := reference()) is not None]

    def disable_sync(self) -> None:
        """For each item of a step but its last, until `restore_sync`."""
        for model in self.live():
            if model.static_graph and not model._static_graph_delay_allreduce_enqueued:
                raise UsageError("under static_graph, DDP cannot accumulate in its first step. Drop one of the two.")
            if model.require_backward_grad_sync:
                model.require_backward_grad_sync = False
                self._unsynced.append(model)

    def restore_sync(self) -> None:
        while self._unsynced:
            self._unsynced.pop().require_backward_grad_sync = True
