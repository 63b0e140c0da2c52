"""What a script tracks, and its `job.state`: their way into a checkpoint and back."""

import hashlib
from collections.abc import Callable, Mapping
from itertools import chain, count, repeat
from pathlib import Path
from typing import Any

import torch

from ddpjobs.config.errors import UsageError
from ddpjobs.training.checkpoints import OWN_KEY
from ddpjobs.training.states import check_loadable, load_state, map_tensors, state_of, tensors_in, to_bytes

COMPARED_BYTES = 1 << 20
"""A module or an optimizer with a larger state is taken to be the same on every rank."""
COPIED_BYTES = 1 << 27
"""To undo changes to a larger state, its tensors are read from the checkpoint again."""

Part = dict[str, Any]
"""A `value` whose tensors are all on the CPU, and as `on_gpu` the numbers of those that came from the GPU."""


def pack(value: Any) -> Part:
    copies: dict[tuple[object, ...], torch.Tensor] = {}  # Tied weights stay one tensor.

    def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu or tensor.layout is not torch.strided:
            return tensor.cpu()
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        return copies[key] if key in copies else copies.setdefault(key, tensor.cpu())

    on_gpu = [number for number, tensor in enumerate(tensors_in(value)) if not tensor.is_cpu]
    return {"value": map_tensors(value, to_cpu), "on_gpu": on_gpu}


def unpack(part: Part, device: torch.device) -> Any:
    """Its tensors are copies, since the file that they are mapped from will be deleted."""
    on_gpu, numbers = set(part["on_gpu"]), count()
    return map_tensors(part["value"], lambda tensor: tensor.to(device if next(numbers) in on_gpu else "cpu", copy=True))


class Tracked:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.things: dict[str, Any] = {}
        self.since: dict[str, int] = {}
        """For each name, the outermost loops that had begun when it was tracked."""
        self.state: dict[Any, Any] = {}
        self._path = Path()
        self._saved: dict[str, Part] = {}
        self._saved_since: Mapping[str, int] = {}
        self._undo: dict[str | None, Callable[[], object]] = {}
        self._resuming = False

    def resume_from(self, path: Path, parts: dict[str, Part], since: Mapping[str, int], state: Part) -> None:
        self._path, self._saved, self._saved_since, self._resuming = path, parts, since, True
        self.state.update(unpack(state, self._device))

    def add(self, things: Mapping[str, Any], outer: int) -> list[str]:
        """Restores them, if the run is being resumed. Returns the names that its checkpoint lacks."""
        for name, thing in things.items():
            if name == OWN_KEY:
                raise UsageError(f"job.track keeps the name {OWN_KEY} for itself. Choose another.")
            if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
                raise UsageError(
                    f"job.track needs state_dict and load_state_dict, and {name} is a {type(thing).__name__}, which"
                    " lacks them. Keep plain values in job.state."
                )
        earlier = list(self.things) if self._resuming and not outer else []
        self.things |= things
        self.since |= dict.fromkeys(things, outer)
        # The earlier ones too: making a scheduler has set its optimizer's rate back to the first.
        for name in dict.fromkeys([*earlier, *things]):
            self._undo.pop(name, None)
            if self._saved_since.get(name, outer) <= outer:  # Otherwise the state is a later object's of that name.
                self._restore(name)
        return [name for name in things if self._resuming and name not in self._saved]

    def remember(self) -> None:
        """On its way to the saved position, a script runs code in its loops that the saved state has behind it."""
        state = map_tensors(self.state, torch.clone)
        self._undo[None] = lambda: _refill(self.state, state, set())
        for name in self.things:
            self._undo[name] = self._way_back(name)

    def _way_back(self, name: str) -> Callable[[], None]:
        thing = self.things[name]
        state = state_of(thing)
        if _size(state) <= COPIED_BYTES or name not in self._saved:
            copy = pack(state)
            copy["value"] = map_tensors(copy["value"], lambda tensor: tensor.detach().clone())
            return lambda: self._load(thing, copy)
        groups = [dict(group) for group in thing.param_groups] if isinstance(thing, torch.optim.Optimizer) else []

        def go_back() -> None:
            self._restore(name)
            for number, group in enumerate(groups):
                thing.param_groups[number].update(group)

        return go_back

    def arrive(self) -> None:
        """Undoes what has happened since `remember`, and lets go of what has been restored."""
        if self._undo:
            for name in self.things.keys() - self._undo.keys():
                self._restore(name)
        while self._undo:
            self._undo.popitem()[1]()
        self._saved = {name: part for name, part in self._saved.items() if name not in self.things}
        self._resuming = False

    def check_all_claimed(self) -> None:
        if unclaimed := sorted(self._saved.keys() - self.things.keys()):
            raise UsageError(
                f"the checkpoint {self._path} holds {' and '.join(unclaimed)}, which the script has not given to"
                " job.track. Track it under that name, or start a new run."
            )

    def states(self) -> dict[str, Any]:
        """Each thing's state. It refuses what could not be read back, in `job.state` too."""
        self.check_all_claimed()
        states = {name: state_of(thing) for name, thing in self.things.items()}
        for name, state in states.items():
            check_loadable(state, f"{name}.state_dict()")
        check_loadable(self.state, "job.state")
        return states

    def digests(self, states: Mapping[str, Any]) -> dict[str, bytes]:
        """Of the states that may differ between ranks."""
        found = {}
        for name, state in states.items():
            replicated = isinstance(self.things[name], torch.nn.Module | torch.optim.Optimizer)
            if not replicated or _size(state) <= COMPARED_BYTES:
                data = to_bytes(map_tensors(state, lambda tensor: tensor.detach().to("cpu", copy=True)))
                found[name] = hashlib.sha256(data).digest()
        return found

    def _load(self, thing: Any, part: Part) -> None:
        load_state(thing, part["value"] if isinstance(thing, torch.nn.Module) else unpack(part, self._device))

    def _restore(self, name: str) -> None:
        if (part := self._saved.get(name)) is None:
            return
        try:
            self._load(self.things[name], part)
        except (RuntimeError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            detail = " ".join(str(error).split()).removeprefix("Error(s) in loading state_dict for ")
            raise UsageError(
                f"the checkpoint {self._path} does not fit {name}: {detail[:400].rstrip('. ')}."
                f" Make {name} as it was when that was saved, or start a new run."
            ) from None


def _size(state: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(state))


def _refill(present: Any, wanted: Any, used: set[int]) -> Any:
    """`wanted`, in the containers of `present` where it has them: the script may hold a list of `job.state`."""
    if type(present) is not type(wanted) or id(present) in used:
        return wanted
    used.add(id(present))
    if isinstance(wanted, dict):
        items = {key: _refill(present.get(key), item, used) for key, item in wanted.items()}
        present.clear()
        for key, item in items.items():
            present[key] = item
    elif isinstance(wanted, list):
        present[:] = [_refill(old, item, used) for old, item in zip(chain(present, repeat(None)), wanted, strict=False)]
    elif isinstance(wanted, set):
        present.clear()
        present.update(wanted)
    elif type(wanted) is torch.Tensor and (present.dtype, present.device) == (wanted.dtype, wanted.device):
        present.data = wanted.data
    else:
        return wanted
    return present
