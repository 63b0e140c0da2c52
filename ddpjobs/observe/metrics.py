"""Turns what `job.log` is given into rows, without making the host wait for the GPU."""

from collections.abc import Mapping
from typing import Any

import torch

from ddpjobs.observe.recorder import Recorder
from ddpjobs.observe.steps.cuda_timer import prepare_reading_thread
from ddpjobs.store.schema import METRICS, Row


class Metrics:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.latest: dict[str, float] = {}

    def log(self, values: Mapping[str, Any], step: int, count: int) -> None:
        for name, value in values.items():
            try:
                self._log_one(name, value, step, count)
            except (TypeError, ValueError, OverflowError, RuntimeError):
                what = f"a tensor of shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__
                self._recorder.warn_once(
                    f"metric {name}", f"job.log skipped '{name}': expected one real number, but got {what}."
                )

    def _log_one(self, name: str, value: Any, step: int, count: int) -> None:
        if isinstance(value, torch.Tensor):
            value = value.detach().reshape(())
            if value.is_cuda:
                self._recorder.add_late(METRICS, _PendingMetric(value, name, step, count, self.latest))
                return
        self.latest[name] = float(value)
        self._recorder.add(METRICS, (name, step, self.latest[name], count))


class _PendingMetric:
    """A copy to pinned memory, queued behind the GPU's work. An event tells when it has arrived."""

    def __init__(self, value: torch.Tensor, name: str, step: int, count: int, latest: dict[str, float]) -> None:
        self._device = value.device
        self._copy = value.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(value.device).record_event()
        self._name, self._step, self._count, self._latest = name, step, count, latest

    def is_ready(self) -> bool:
        prepare_reading_thread(self._device)
        return bool(self._arrived.query())

    def read(self) -> Row:
        value = self._latest[self._name] = float(self._copy)
        return self._name, self._step, value, self._count
