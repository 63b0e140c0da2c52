"""A rank's DDP models, and how their collectives are turned off during accumulation and evaluation."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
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


def broadcast_buffers(models: Sequence[DistributedDataParallel], source: int = 0) -> None:
    """Gives every rank the buffers of rank `source`, as DDP does with rank 0's before a forward pass."""
    for model in models:
        if model.will_sync_module_buffers():
            model._assign_modules_buffers()
            model._default_broadcast_coalesced(authoritative_rank=source)


@contextmanager
def evaluating(models: Sequence[DistributedDataParallel]) -> Iterator[None]:
    """Turns off gradients, dropout and DDP's buffer broadcast, so that ranks may run different numbers of batches."""
    modes = [(module, module.training) for model in models for module in model.modules()]
    broadcasts = [(model, model.require_forward_param_sync) for model in models]
    for model in models:
        model.eval()
        model.require_forward_param_sync = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:  # Parents come first, and a module may override `train`.
            if module.training != training:
                module.train(training)
        for model, broadcast in broadcasts:
            model.require_forward_param_sync = broadcast
