"""Evaluation without DDP's collectives, so that ranks may have different numbers of batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.nn.parallel import DistributedDataParallel


def broadcast_buffers(models: Sequence[DistributedDataParallel], source: int = 0) -> None:
    """Gives every rank the buffers of rank `source`, as DDP does with rank 0's before a forward pass."""
    for model in models:
        if model.will_sync_module_buffers():
            model._assign_modules_buffers()
            model._default_broadcast_coalesced(authoritative_rank=source)


@contextmanager
def evaluating(models: Sequence[DistributedDataParallel]) -> Iterator[None]:
    """Turns off gradients, dropout and DDP's buffer broadcast, and restores each afterwards."""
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
