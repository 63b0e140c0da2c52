"""Saves gradients that a script carries from one step to the next, as in its own gradient accumulation."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer


class GradientTracker:
    """A gradient that an optimizer has used since the last backward pass is about to be zeroed, so is not saved."""

    def __init__(self) -> None:
        self._backwards = 0
        self._used: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._is_zeroed = False

    def note_backward(self) -> None:
        self._backwards += 1

    def note_step(self, optimizer: Optimizer) -> None:
        self._used[optimizer] = self._backwards

    def optimizers(self) -> list[Optimizer]:
        """The optimizers that have taken a step."""
        return list(self._used)

    def note_zero_grad(self) -> None:
        self._is_zeroed = True

    def capture(self, weights: Mapping[str, torch.Tensor], *, is_ever_zeroed: bool) -> dict[str, Any]:
        """None stands for zeros, which an optimizer treats differently from a missing gradient."""
        stepped = [one for one, backwards in self._used.items() if backwards == self._backwards]
        used = {id(weight) for weight in weights_of(stepped)} if is_ever_zeroed or self._is_zeroed else set()
        having = {name: weight for name, weight in weights.items() if weight.is_leaf and weight.grad is not None}
        return {name: None if id(weight) in used else weight.grad for name, weight in having.items()}

    def restore(self, weights: Mapping[str, torch.Tensor], saved: Mapping[str, Any]) -> None:
        for name, weight in weights.items():
            if name in saved:
                weight.grad = (
                    torch.zeros_like(weight) if saved[name] is None else saved[name].to(weight.device, copy=True)
                )
            elif weight.is_leaf:
                weight.grad = None


def weights_of(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]
