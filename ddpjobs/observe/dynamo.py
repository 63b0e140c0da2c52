"""Keeps torch.compile away from ddpjobs's wrappers. `torch.compiler.disable` would take seconds to import."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ddpjobs.util.log import suppress_and_log

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")


def skip_frame(function: _F) -> _F:
    """For a wrapper: its own frame is not compiled, and what it calls may be."""
    return _skip(function, "DEFAULT")


def never_compiled(function: _F) -> _F:
    """Neither the function's frame is compiled, nor any that it calls."""
    return _skip(function, "SKIP")


def methods_never_compiled(owner: type[_T]) -> type[_T]:
    """Applies `never_compiled` to each public method, which also covers the private ones that it calls."""
    for name, method in inspect.getmembers(owner, inspect.isfunction):
        if not name.startswith("_"):
            setattr(owner, name, never_compiled(method))
    return owner


def never_traced(function: _F) -> _F:
    """Compiled code ends its graph at a call of this function, and then makes the call for real."""
    vars(function)["_torchdynamo_disable"] = True
    return never_compiled(function)


def _skip(function: _F, callees: str) -> _F:
    with suppress_and_log(Exception):  # `features.COMPILE_GUARD` tells the user.
        return skip_or_raise(function, callees)
    return function


def skip_or_raise(function: _F, callees: str) -> _F:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, getattr(frames._FrameAction, callees))
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:  # Before torch 2.7, `skip_code` skips one frame, and not those that this frame calls.
        function = _with_compiler_off(function, frames.set_eval_frame) if callees == "SKIP" else function
        frames.skip_code(function.__code__)
    return function


def _with_compiler_off(function: _F, set_compiler: Callable[[object], object]) -> _F:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        compiler = set_compiler(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(compiler)

    return cast(_F, call)
