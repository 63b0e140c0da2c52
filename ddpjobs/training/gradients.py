"""The backward pass of a rank whose loss must count for nothing."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def zeroed_gradients(loss: torch.Tensor, models: Iterable[torch.nn.Module]) -> Iterator[None]:
    """A weight of zero is not enough: the mean over no items is NaN, and zero times that would reach every rank.

    `models` adds the parameters that the loss's graph does not show, as under reentrant checkpointing.
    """
    with ExitStack() as hooks:
        for leaf in {*_leaves(loss), *(parameter for model in models for parameter in model.parameters())}:
            if leaf.requires_grad:
                hooks.callback(leaf.register_hook(lambda g: None if g is None else torch.zeros_like(g)).remove)
        yield


def _leaves(loss: torch.Tensor) -> list[torch.Tensor]:
    seen, ahead = set(), [loss.grad_fn]
    while ahead:
        if (node := ahead.pop()) is not None and node not in seen:
            seen.add(node)
            ahead += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
