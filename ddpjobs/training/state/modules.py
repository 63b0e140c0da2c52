"""Picks the modules, optimizers and weights out of a search's results, and decides which gradients to save."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer

from ddpjobs.training.checkpoint.digests import digest
from ddpjobs.training.state.frames import is_user_code
from ddpjobs.training.state.kinds import kind_of
from ddpjobs.training.state.search import StateSearch, unwrapped

_T = TypeVar("_T")


def is_named(key: str) -> bool:
    return key.startswith("job.track(")


def _once(pick: Callable[[StateSearch], _T]) -> Callable[[StateSearch], _T]:
    """A walk through all submodules is slow, and training waits for each while it is saved."""

    @functools.wraps(pick)
    def cached(search: StateSearch) -> _T:
        if pick not in search.derived:
            search.derived[pick] = pick(search)
        return cast(_T, search.derived[pick])

    return cached


@_once
def modules_in(search: StateSearch) -> dict[str, nn.Module]:
    """The top-level modules, unwrapped from DDP and torch.compile. Those named in job.track come first."""
    every = {key: unwrapped(obj) for key, obj in search.objects.items() if isinstance(obj, nn.Module)}
    inner = {id(part) for module in every.values() for part in list(module.modules())[1:]}
    found: dict[int, tuple[str, nn.Module]] = {}
    for key, module in every.items():
        if is_named(key) or not (id(module) in inner or id(module) in search.ignored):
            found.setdefault(id(module), (key, module))
    return dict(found.values())


def stateful_in(search: StateSearch) -> dict[str, Any]:
    """The objects with a `state_dict` that were not named in job.track."""
    referenced = {ref.of or key for key, ref in search.references.items()}
    others = {key: obj for key, obj in search.objects.items() if key in referenced and kind_of(obj) == "stateful"}
    return {key: obj for key, obj in (modules_in(search) | others).items() if not is_named(key)}


@_once
def weights_in(search: StateSearch) -> dict[str, torch.Tensor]:
    """The modules' parameters, and then any other tensors that an optimizer trains."""
    found: dict[str, torch.Tensor] = {
        f"{key}/{name}": weight
        for key, module in modules_in(search).items()
        for name, weight in module.named_parameters()
    }
    known = set(map(id, found.values()))
    for key, obj in search.objects.items():
        for number, weight in enumerate(weights_of([obj]) if isinstance(obj, Optimizer) else ()):
            if id(weight) not in known and id(weight) not in search.ignored:
                found[f"{key}/{number}"] = weight
    return found


def weights_of(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def trained_in(search: StateSearch) -> set[int]:
    """The ids of the weights that an optimizer may change."""
    optimizers = [obj for obj in search.objects.values() if isinstance(obj, Optimizer)]
    return {id(weight) for weight in weights_of(optimizers) if weight.requires_grad}


def weight_names(optimizer: Optimizer, weights: Mapping[str, torch.Tensor]) -> list[list[str | None]]:
    names = {id(weight): name for name, weight in weights.items()}
    return [[names.get(id(weight)) for weight in group["params"]] for group in optimizer.param_groups]


def module_tensors_in(search: StateSearch) -> dict[str, torch.Tensor]:
    """The modules' parameters and persistent buffers, by name."""
    return {
        f"{key}/{name}": tensor
        for key, module in modules_in(search).items()
        for name, tensor in (*module.named_parameters(), *_persistent_buffers(module))
    }


def structure_of(module: nn.Module) -> list[Any]:
    """What a `state_dict` lacks: the number of the script's hooks, and a digest of the submodules' classes."""
    parts = list(module.modules())
    weights = {id(weight): weight for part in parts for weight in part._parameters.values() if weight is not None}
    hooks = [weight._backward_hooks or {} for weight in weights.values()]
    for part in parts:
        hooks += [part._forward_pre_hooks, part._forward_hooks, part._backward_pre_hooks, part._backward_hooks]
    own = sum(is_user_code(getattr(hook, "__module__", None)) for some in hooks for hook in some.values())
    classes = [getattr(type(part), "cls_to_become", None) or type(part) for part in parts]
    return [own, digest([kind.__name__ for kind in classes])]


def _persistent_buffers(module: nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
    for path, part in module.named_modules():
        for name, buffer in part._buffers.items():
            if buffer is not None and name not in part._non_persistent_buffers_set:
                yield f"{path}.{name}".lstrip("."), buffer


class GradientTracker:
    """Finds the gradients that a script carries from one step to the next, as in its own gradient accumulation.

    A gradient that an optimizer has used since the last backward pass is about to be zeroed, so is not saved.
    """

    def __init__(self) -> None:
        self._backwards = 0
        self.stepped: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """Each optimizer that has taken a step, with the number of backward passes before its last one."""
        self._is_zeroed = False

    def note_backward(self) -> None:
        self._backwards += 1

    def note_step(self, optimizer: Optimizer) -> None:
        self.stepped[optimizer] = self._backwards

    def note_zero_grad(self) -> None:
        self._is_zeroed = True

    def capture(self, weights: Mapping[str, torch.Tensor], *, is_ever_zeroed: bool) -> dict[str, Any]:
        """None stands for zeros, which an optimizer treats differently from a missing gradient."""
        current = [one for one, backwards in self.stepped.items() if backwards == self._backwards]
        used = {id(weight) for weight in weights_of(current)} if is_ever_zeroed or self._is_zeroed else set()
        having = {name: weight for name, weight in weights.items() if weight.is_leaf and weight.grad is not None}
        return {name: None if id(weight) in used else weight.grad for name, weight in having.items()}
