"""Keeps track of a rank's DDP models, and turns their gradient all-reduce off during accumulation."""

import weakref

from torch.nn.parallel import DistributedDataParallel

from ddpjobs.util.errors import UsageError


class DdpModels:
    """Holds weak references, so that the script can free a model."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[DistributedDataParallel]] = []
        self._unsynced: list[DistributedDataParallel] = []

    def add(self, model: DistributedDataParallel) -> None:
        self._references = [*filter(lambda reference: reference() is not None, self._references), weakref.ref(model)]

    def live(self) -> list[DistributedDataParallel]:
        return [model for reference in self._references if (model := reference()) is not None]

    def disable_sync(self) -> None:
        """Like DDP's `no_sync`, until `restore_sync`. Call it for each micro-batch of a step except the last."""
        for model in self.live():
            if model.static_graph and not model._static_graph_delay_allreduce_enqueued:
                raise UsageError(
                    "DDP cannot accumulate gradients in its first step with static_graph=True."
                    " Remove static_graph, or remove accumulate from job.steps."
                )
            if model.require_backward_grad_sync:
                model.require_backward_grad_sync = False
                self._unsynced.append(model)

    def restore_sync(self) -> None:
        while self._unsynced:
            self._unsynced.pop().require_backward_grad_sync = True
