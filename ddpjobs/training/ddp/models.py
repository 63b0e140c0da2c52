"""A rank's DDP models, and control of their collectives: when they run, and in which order they sum."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.training.sharding import fsdp2
from ddpjobs.util.errors import UsageError


class DdpModels:
    """Holds weak references, so that the script can free a model."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[DistributedDataParallel]] = []
        self._unsynced: list[DistributedDataParallel] = []
        self._unsynced_groups: list[object] = []
        """FSDP2's."""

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
        self._unsynced_groups += fsdp2.disable_sync()

    def restore_sync(self) -> None:
        while self._unsynced:
            self._unsynced.pop().require_backward_grad_sync = True
        if self._unsynced_groups:
            fsdp2.set_sync(self._unsynced_groups, is_on=True)
            self._unsynced_groups = []


def broadcast_buffers(models: Sequence[DistributedDataParallel], source: int = 0) -> None:
    """Gives every rank the buffers of rank `source`, as DDP does with rank 0's before a forward pass."""
    for model in models:
        if model.broadcast_buffers and model.modules_buffers:
            model._assign_modules_buffers()
            model._default_broadcast_coalesced(authoritative_rank=source)


def suspend_buffer_broadcast(model: DistributedDataParallel, is_suspended: bool) -> None:
    """DDP's own flag would last for one forward pass, and a step may have several."""
    if is_suspended:
        vars(model)["will_sync_module_buffers"] = _never
    else:
        vars(model).pop("will_sync_module_buffers", None)


def _never() -> bool:
    return False


@contextmanager
def evaluating(models: Sequence[DistributedDataParallel], sharded: Sequence[nn.Module] = ()) -> Iterator[None]:
    """Turns off gradients, dropout and DDP's buffer broadcast, so that ranks may run different numbers of batches."""
    modes = [(module, module.training) for model in (*models, *sharded) for module in model.modules()]
    broadcasts = [(model, model.require_forward_param_sync) for model in models]
    for module in (*models, *sharded):
        module.eval()
    for model in models:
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


def rebuild_buckets(model: DistributedDataParallel, order: Sequence[nn.Parameter] = ()) -> bool:
    """Rebuilds DDP's buckets now, at the cost of one all-reduce. Returns False if their order cannot be fixed.

    DDP would do so after a process's first step, so a resumed job would sum one step in another order. torch has no
    public call for this. Every rank must call it. `order` is that of the gradients, by default last to first.
    """
    if model.process_group.size() < 3:  # a + b is b + a.
        return True
    if model.static_graph or model._delay_all_reduce_params or getattr(model, "_use_python_reducer", False):
        return False
    if model.find_unused_parameters or model._has_rebuilt_buckets:  # With the first, DDP never rebuilds.
        return True
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    sparse = {id(module.weight) for module in embeddings if module.sparse}
    parameters = [parameter for parameter in order[::-1] or model.parameters() if parameter.requires_grad]
    gradients = [parameter.grad for parameter in parameters]
    model.zero_grad()
    model.reducer.prepare_for_backward([])
    with torch.enable_grad():  # The gradients come last to first, much as in a real backward pass.
        sums = [(_first_row(p) if id(p) in sparse else p).sum().real for p in parameters]
        torch.autograd.backward(sums, [torch.zeros_like(total) for total in sums])
    model._has_rebuilt_buckets = model.reducer._rebuild_buckets()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return True


def _first_row(weight: torch.Tensor) -> torch.Tensor:
    return nn.functional.embedding(torch.zeros(1, dtype=torch.long, device=weight.device), weight, sparse=True)
