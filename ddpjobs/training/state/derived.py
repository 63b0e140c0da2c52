"""Finds values that a script computes from a module after job.track, where a resumed run has trained weights."""

import re
import sys
from contextlib import suppress
from typing import Any

import torch

from ddpjobs.training.checkpoint.digests import sampled_digest
from ddpjobs.training.state import frames
from ddpjobs.training.state.modules import is_named, modules_in
from ddpjobs.training.state.search import StateSearch
from ddpjobs.training.state.values import encode


class DerivedValues:
    def __init__(self, search: StateSearch) -> None:
        """`search` is taken when job.track first gets a module."""
        self._ids = {key: id(ref.value) for key, ref in search.references.items()}
        self._numbers = {ref.value for ref in search.references.values() if type(ref.value) in (int, float)}

    def weight_copies(self, search: StateSearch) -> set[str]:
        """The keys of copies of the weights, such as a reference model. Those are saved though they never change."""
        later = {key: ref for key, ref in search.references.items() if self._ids.get(key) != id(ref.value)}
        modules = modules_in(search)
        named = [list[torch.Tensor](module.parameters()) for key, module in modules.items() if is_named(key)]
        groups = {key: list[torch.Tensor](module.parameters()) for key, module in modules.items() if key in later}
        for key, ref in later.items():
            if ref.kind == "value":
                encode(ref.value, groups.setdefault(key, []).append, len)
        groups = {key: tensors for key, tensors in groups.items() if _size(tensors)}
        digests = {_digest(weight) for weights in named for weight in weights} - {""} if groups else set()
        found = set()
        for key, tensors in groups.items():
            same = [tensor for tensor in tensors if _digest(tensor) in digests]
            is_flattened = key not in modules and _size(tensors) in map(_size, named)
            if is_flattened or 2 * _size(same) >= _size(tensors):
                found |= {key, *(f"{key}/{name}" for name in (modules[key].state_dict() if key in modules else ()))}
        return found

    def without_computed_numbers(self, starts: dict[str, Any]) -> dict[str, Any]:
        """Drops numbers that are in neither the code nor the arguments, such as a first loss. They are no settings."""
        codes = [code for frame in frames.user_frames() for code in (frame.f_code, *frames.inner_codes(frame.f_code))]
        typed = self._numbers | {one for code in codes for one in code.co_consts if type(one) in (int, float)}
        for word in re.split(r"[\s=,]", " ".join(sys.argv)):
            with suppress(ValueError):  # Not logged: an argument may be a secret.
                typed.add(float(word))
        return {key: value for key, value in starts.items() if type(value) not in (int, float) or value in typed}


def _digest(tensor: torch.Tensor) -> str:
    return "" if torch.nn.parameter.is_lazy(tensor) else sampled_digest(tensor)


def _size(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
