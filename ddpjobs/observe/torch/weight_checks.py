"""What is checked after some of the optimizer's steps: the weights' checksums, NaN gradients and DDP's settings."""

import math
import time
from typing import Any

import torch
from torch.optim import Optimizer

from ddpjobs.observe.steps import checksums
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch import features
from ddpjobs.observe.torch.ddp_info import DdpInfo
from ddpjobs.observe.torch.local_gradients import LocalGradients
from ddpjobs.util.log import suppress_and_log


class WeightChecks:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.due: dict[int, int] = {}
        """For each optimizer, by its id: after how many gradient exchanges its next check comes."""
        self.gradients = LocalGradients()
        self._ddp_info = DdpInfo()
        self._checked: dict[int, tuple[float, int]] = {}
        """For each optimizer, the time and the exchanges of its last check."""
        self._kept_weights: tuple[list[torch.Tensor], int] = [], 0
        """For the final check for NaN, with the number of their optimizer."""

    def follow(self, model: Any) -> None:
        self._ddp_info.follow(model)
        with features.LOCAL_GRADIENTS.guard():
            self.gradients.follow(model)

    def use_gpu_of(self, weights: list[torch.Tensor]) -> None:
        if self._timeline.thread and self._timeline.gpu is None and weights and weights[0].is_cuda:
            self._timeline.use_gpu(weights[0].device)

    def check(self, optimizer: Optimizer, exchanges: int) -> None:
        timeline, key = self._timeline, id(optimizer)
        is_first = key not in self.due
        then, earlier = self._checked.get(key, (-math.inf, 0))
        self._checked[key] = (now := time.monotonic()), exchanges
        self.due[key] = checksums.next_due(exchanges, (now - then) / max(exchanges - earlier, 1))
        with features.WEIGHT_CHECKSUMS.guard():
            self.use_gpu_of(next((group["params"] for group in optimizer.param_groups), []))
            is_capturing = timeline.gpu and torch.cuda.is_current_stream_capturing()
            due = checksums.next_due(exchanges)  # It is the same on all ranks.
            offset = hash((due, due))  # A multiple of 256 would always choose the same tensors.
            source = list(self.due).index(key)
            is_possible = features.WEIGHT_CHECKSUMS.is_on and not is_capturing
            if is_first and is_possible and (rows := checksums.zero_eps(optimizer)):
                timeline.note("attach", rows)
            if is_possible and (rows := checksums.of_weights(optimizer, source, offset)):
                timeline.note("attach", rows)
                if source != self._kept_weights[1] or not self._kept_weights[0]:
                    self._kept_weights = checksums.smallest_weights(optimizer), source
        with features.LOCAL_GRADIENTS.guard():
            # With a second optimizer, updates cannot be counted as steps. A CUDA graph replays no hook.
            if len(self.due) > 1 or (timeline.gpu and torch.cuda.is_current_stream_capturing()):
                self.gradients.stop()
            if rows := self.gradients.check():
                timeline.note("attach", rows)
        with features.DDP_BUCKETS.guard():
            if features.DDP_BUCKETS.is_on and (rows := self._ddp_info.changes(optimizer)):
                timeline.note("attach", rows)

    def finish(self) -> None:
        with suppress_and_log(Exception):  # The script may have ended by a fault of the GPU, or have freed the weights.
            if self._kept_weights[0]:
                self._timeline.note("finish", checksums.final_nan_check(*self._kept_weights))
            self._timeline.note("finish", self.gradients.check())
