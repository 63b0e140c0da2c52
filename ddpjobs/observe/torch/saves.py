"""Patches that tell where a script saves, what it saves, and when it begins another step."""

import os
import re
from collections.abc import Callable, Mapping
from itertools import islice
from threading import get_ident
from typing import Any, Protocol

import torch
from torch.compiler import is_compiling

from ddpjobs.observe.dynamo import never_compiled, never_traced
from ddpjobs.observe.torch.features import LIBRARY_CHECKPOINTS, SCRIPT_CHECKPOINTS, Feature
from ddpjobs.observe.torch.wrapping import Function, Patcher
from ddpjobs.store.own_checkpoints.script_saves import Contents

_COUNTER_KEY = re.compile(r"(?i)(\w+_)?(global)?(step|epoch|iter(ation|_num)?|update)s?|it")
_WEIGHTS_KEY = re.compile(r"(?i).*(weight|bias)|(model|net|module|ema)\w*")
_MAX_PARTS = 30

Action = Callable[[], None]
_Describe = Callable[..., tuple[object, int]]
"""From the arguments of a save, its path and its contents."""


class SaveListener(Protocol):
    is_open: bool
    """Whether the process has saved since its last step."""

    def begin(self, path: str, contents: int) -> int | None:
        """Returns a number for `end`, or None for a file of no interest."""

    def end(self, number: int, *, succeeded: bool) -> None: ...


class SavePatches(Patcher):
    def __init__(self, listener: SaveListener) -> None:
        super().__init__()
        self._listener = listener

    def watch_torch_save(self) -> None:
        self._watch(SCRIPT_CHECKPOINTS, "torch.serialization:save", _of_torch_save)

    def watch_library(self, need: str) -> None:
        """Call it for each need of LIBRARY_CHECKPOINTS as its module is imported, before others bind the name."""
        self._watch(LIBRARY_CHECKPOINTS, need, _LIBRARIES[need.rpartition(":")[2]])

    def watch_steps(self, before_backward: Function, before_update: Function) -> None:
        """Both are called on this thread only. An `Action` that either returns may raise into the script.

        After the first update, `before_backward` is called only while a save is open.
        """
        thread, listener, has_updated = get_ident(), self._listener, False

        def calling(callback: Function, *, is_update: bool) -> Function:
            def call(*_: object) -> None:
                nonlocal has_updated
                action = None
                try:
                    if SCRIPT_CHECKPOINTS.is_on and get_ident() == thread and torch._C._current_graph_task_id() == -1:
                        has_updated |= is_update
                        action = callback()
                except Exception as error:
                    SCRIPT_CHECKPOINTS.fail(error)
                if action:
                    action()

            return call

        def make_wrapper(original: Function) -> Function:
            call = never_compiled(calling(before_backward, is_update=False))

            def backward(*args: Any, **kwargs: Any) -> Any:
                if (listener.is_open or not has_updated) and not is_compiling() and kwargs.get("accumulate_grad"):
                    call()
                return original(*args, **kwargs)

            return backward

        self.wrap(SCRIPT_CHECKPOINTS, "_engine_run_backward", make_wrapper)
        before_step = never_traced(calling(before_update, is_update=True))
        self.add_hook(SCRIPT_CHECKPOINTS, "register_optimizer_step_pre_hook", before_step)

    def _watch(self, feature: Feature, name: str, describe: _Describe) -> None:
        @never_compiled
        def begin(*args: Any, **kwargs: Any) -> int | None:
            with feature.guard():
                file, contents = describe(*args, **kwargs)
                path = getattr(file, "name", None) if hasattr(type(file), "write") else file
                if feature.is_on and isinstance(path, str | os.PathLike):
                    return self._listener.begin(os.fsdecode(path), contents)
            return None

        @never_compiled
        def end(number: int, *, succeeded: bool) -> None:
            with feature.guard():
                self._listener.end(number, succeeded=succeeded)

        def make_wrapper(original: Function) -> Function:
            def save(*args: Any, **kwargs: Any) -> Any:
                if is_compiling() or (number := begin(*args, **kwargs)) is None:
                    return original(*args, **kwargs)
                try:
                    result = original(*args, **kwargs)
                except BaseException:
                    end(number, succeeded=False)
                    raise
                future: Any = getattr(result, "upload_completion", result)  # Of `async_save`.
                if hasattr(future, "add_done_callback"):
                    future.add_done_callback(lambda done: end(number, succeeded=done.exception() is None))
                else:
                    end(number, succeeded=True)
                return result

            return save

        self.wrap(feature, name, make_wrapper)


def contents_of(saved: object, depth: int = 3) -> int:
    """Which of `Contents` an object has. It reads no tensor, and calls none of the script's methods."""
    if isinstance(saved, torch.optim.Optimizer):
        return Contents.OPTIMIZER
    if isinstance(saved, torch.nn.Module | torch.nn.Parameter):
        return Contents.WEIGHTS
    if not depth or not isinstance(saved, dict | list | tuple):
        return 0
    if not isinstance(saved, Mapping):
        pairs: Any = enumerate(saved)
    elif "param_groups" in saved:
        return Contents.OPTIMIZER
    else:
        pairs = dict.items(saved)
    found = Contents.WEIGHTS if "_metadata" in getattr(saved, "__dict__", ()) else 0  # A module's `state_dict`.
    for key, part in islice(pairs, _MAX_PARTS):
        name = key if isinstance(key, str) else ""
        if _COUNTER_KEY.fullmatch(name):
            found |= Contents.COUNTER
        elif _WEIGHTS_KEY.fullmatch(name) and isinstance(part, torch.Tensor):
            found |= Contents.WEIGHTS
        found |= contents_of(part, depth - 1)
    return found


def _of_torch_save(obj: object = None, f: object = None, *_: object, **__: object) -> tuple[object, int]:
    return f, contents_of(obj)


def _of_safetensors(tensors: object = None, filename: object = None, *_: object, **__: object) -> tuple[object, int]:
    return filename, contents_of(tensors)


def _of_fabric(checkpoint: object = None, filepath: object = None, *_: object, **__: object) -> tuple[object, int]:
    return filepath, contents_of(checkpoint)


def _of_dcp(state_dict: object = None, *_: object, **options: Any) -> tuple[object, int]:
    """A `Stateful` object does not show what it has."""
    path = options.get("checkpoint_id") or getattr(options.get("storage_writer"), "path", None)
    return path, contents_of(state_dict) or sum(Contents)


def _of_accelerate(accelerator: Any, output_dir: object = None, *_: object, **__: object) -> tuple[object, int]:
    if accelerator.project_configuration.automatic_checkpoint_naming:
        output_dir = os.path.join(accelerator.project_dir, "checkpoints", f"checkpoint_{accelerator.save_iteration}")
    return output_dir, sum(Contents)


_LIBRARIES: dict[str, _Describe] = {
    "save": _of_dcp,
    "async_save": _of_dcp,
    "save_file": _of_safetensors,
    "Accelerator.save_state": _of_accelerate,
    "_atomic_save": _of_fabric,
}
