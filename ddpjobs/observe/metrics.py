"""Turns what `job.log` is given into rows, without making the host wait for the GPU."""

from collections.abc import Mapping
from typing import Any

import torch

from ddpjobs.observe.recorder import Recorder
from ddpjobs.observe.steps.cuda_timer import has_passed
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
                self._log_later(name, value, step, count)
                return
        self.latest[name] = float(value)
        self._recorder.add(METRICS, (name, step, self.latest[name], count))

    def _log_later(self, name: str, value: torch.Tensor, step: int, count: int) -> None:
        """The copy to pinned memory is queued behind the GPU's work. An event tells when it has arrived."""
        device = value.device
        copy = value.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(device).record_event()

        def read() -> Row | None:
            if not has_passed(arrived, device):
                return None
            number = self.latest[name] = float(copy)
            return name, step, number, count

        self._recorder.add_late(METRICS, read)
