"""The floor of watching: the fewest wrappers that can take a step's nine marks and its loss, and nothing else.

They check nothing, count nothing, catch no fault and write no row. Importing this module installs them.
"""

import sys
from collections import deque
from time import perf_counter
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data.dataloader import _BaseDataLoaderIter

keep = deque[float](maxlen=64).append
next_batch, run_backward = _BaseDataLoaderIter.__next__, vars(torch.autograd)["_engine_run_backward"]
engine = torch.autograd.Variable._execution_engine
is_in_forward = False


def mark(*_: object) -> None:
    keep(perf_counter())


def fetch(self: Any) -> Any:
    mark()
    batch = next_batch(self)
    mark()
    return batch


def call_module(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    global is_in_forward
    call = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
    if is_dynamo_compiling() or is_in_forward:
        return call(*args, **kwargs)
    is_in_forward = True
    mark()
    result = call(*args, **kwargs)
    mark()
    is_in_forward = False
    return result


def backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
    (loss,) = roots
    loss._backward_hooks = HOOKS
    loss.grad_fn._register_hook_dict(loss)
    loss._backward_hooks = None
    keep(loss.item())
    mark()
    result = run_backward(roots, *args, **kwargs)
    mark()
    return result


HOOKS = {0: lambda _: engine.queue_callback(mark)}
_BaseDataLoaderIter.__next__ = fetch  # type: ignore[method-assign]
torch.nn.Module.__call__ = call_module  # type: ignore[method-assign]
vars(torch.autograd)["_engine_run_backward"] = backward
sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(mark)
sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(mark)
