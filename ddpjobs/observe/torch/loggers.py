"""Records the scalars that a script gives to its own logger. The logger gets each call first, and unchanged."""

import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch.compiler import is_compiling

from ddpjobs.observe.dynamo import methods_never_compiled
from ddpjobs.observe.steps.losses import on_host
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch.features import LOGGED_METRICS
from ddpjobs.observe.torch.wrapping import Function, Patcher

_NO_METRIC = re.compile(
    r"(^|/)(epoch|step|global_step|total_flos|hp_metric)$|_(runtime|(samples|steps)_per_second|preparation_time)$"
)
"""Counters and timings that the run records anyway, and Lightning's placeholder for TensorBoard."""
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|test|dev)(?![a-z])")


def scalars_in(logged: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Leaves out images, texts and the like. A nested key is joined with a dot, as wandb shows it."""
    for key, value in logged.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict):
            yield from scalars_in(value, f"{name}.")
        elif _is_scalar(value) and not _NO_METRIC.search(name):
            yield name, value


def _is_scalar(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return False  # Reading a DTensor, such as the gradients' norm under FSDP2, may need the other ranks.
        return value.numel() == 1 and not value.is_complex() and (value.is_cuda or value.is_cpu)
    if isinstance(value, np.ndarray):
        return value.size == 1 and value.dtype.kind in "fiu"
    return isinstance(value, numbers.Real)


def _directory(writer: object) -> str:
    """tensorboardX calls it `logdir`."""
    return os.path.normpath(str(getattr(writer, "log_dir", None) or getattr(writer, "logdir", "")))


@methods_never_compiled
class ScriptLoggers(Patcher):
    def __init__(self, timeline: Timeline) -> None:
        super().__init__()
        self.job_log: Callable[[Mapping[str, Any]], None] | None = None
        """A `Job` knows the step, and whether the script is only repeating an earlier attempt."""
        self.is_driven: Callable[[], bool] = lambda: False
        """Whether an integration is following Trainer or Lightning. It then records their logs itself."""
        self._timeline = timeline
        self._is_logging = False
        """A logger that another one calls, as Trainer calls TensorBoard, would repeat its values."""
        self._directories: set[str] = set()

    def patch(self, need: str, *_: object) -> None:
        """For one of the needs of LOGGED_METRICS, once the script has imported its module."""
        method = need.rpartition(".")[2]
        if method == "__init__":
            self.after(LOGGED_METRICS, need, lambda _, writer, *args: self._directories.add(_directory(writer)))
        else:
            self.wrap(LOGGED_METRICS, need, lambda original: self._wrapper(original, getattr(self, f"took_{method}")))

    # Each of these has the signature of the method that it follows.

    def took_add_scalar(self, writer: Any, tag: str, scalar_value: object, *_: object, **__: object) -> None:
        self._record({f"{self._prefix(writer)}{tag}": scalar_value})

    def took_add_scalars(self, writer: Any, main_tag: str, tag_scalar_dict: Any, *_: object, **__: object) -> None:
        self._record({f"{self._prefix(writer)}{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()})

    def took_log(self, run: object, data: Mapping[str, Any], *_: object, **__: object) -> None:
        self._record(data)

    def took_on_log(self, handler: object, args: object, state: Any, control: object, logs: Any, **_: object) -> None:
        if state.is_world_process_zero and not self.is_driven():
            self._record(logs or {}, is_apart=True)

    def took_log_metrics(self, connector: Any, metrics: Mapping[str, Any], *_: object, **__: object) -> None:
        if connector.trainer.is_global_zero and not self.is_driven():
            self._record(metrics, is_apart=connector.trainer.state.fn != "fit")

    def _wrapper(self, original: Function, took: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._is_logging or get_ident() != self._timeline.thread:
                return original(*args, **kwargs)
            self._is_logging = True
            try:
                result = original(*args, **kwargs)
            finally:
                self._is_logging = False
            try:
                if LOGGED_METRICS.is_on:
                    took(*args, **kwargs)
            except Exception as error:
                LOGGED_METRICS.fail(error)
            return result

        return call

    def _prefix(self, writer: Any) -> str:
        """A script with a writer for training and another for validation uses the same tags in both."""
        if len(self._directories) < 2:
            return ""
        split = _HELD_OUT.search(os.path.basename(_directory(writer)).lower())
        return f"{split[0]}/" if split else ""

    def _record(self, logged: Mapping[str, Any], *, is_apart: bool = False) -> None:
        """`is_apart`: they are from after the training, perhaps with other weights than the last step's."""
        values = {name: value.item() if type(value) is np.ndarray else value for name, value in scalars_in(logged)}
        if self.job_log:
            self.job_log(values)
        elif values:
            self._timeline.note("logged", is_apart, value=[(name, self._copy(one)) for name, one in values.items()])

    def _copy(self, value: Any) -> float | torch.Tensor:
        if not isinstance(value, torch.Tensor):
            return float(value)
        if value.is_cuda and self._timeline.gpu is None:
            self._timeline.use_gpu(value.device)
        return on_host(value)
