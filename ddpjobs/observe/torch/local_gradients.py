"""Finds the step in which a rank's own gradients became NaN. After DDP's all-reduce, every rank's are."""

import cmath
import math
import sys
import time
from collections import deque
from typing import Any

import torch

from ddpjobs.observe.steps.events import Attachment
from ddpjobs.observe.torch.features import LOCAL_GRADIENTS
from ddpjobs.store.schema import CHECKSUMS, Row, Table

MAX_VALUES = 8192
MIN_STEP_SECONDS = 0.005
"""Looking at a gradient takes some microseconds, which a faster loop would notice."""
_MAX_KEPT = 4096


class LocalGradients:
    """Keeps the gradients of one small, early parameter until the next checksum. NaN in later layers reaches it."""

    def __init__(self) -> None:
        self.arrived: deque[tuple[torch.Tensor | None]] = deque(maxlen=_MAX_KEPT)
        """Since the optimizer's last step."""
        self.steps = 0
        """Of the optimizer, since the last check."""
        self._kept: deque[tuple[int, torch.Tensor]] = deque(maxlen=_MAX_KEPT)
        """Each gradient with the value of `steps` after its step."""
        self._handle: Any = None
        self._checked = -math.inf

    def follow(self, model: Any) -> None:
        """DDP keeps the parameter's accumulator alive, and the hook with it. The hook runs no Python code."""
        self.stop()
        small = (one for one in model._module_parameters if one.requires_grad and 0 < one.numel() <= MAX_VALUES)
        if type(weight := next(small, None)) is torch.nn.Parameter and not _compiles_autograd():
            self.steps, self._checked = 0, -math.inf
            self._handle = torch.autograd.graph.get_gradient_edge(weight).node.register_prehook(self.arrived.append)

    def stop(self) -> None:
        if self._handle:
            self._handle.remove()
        self._handle = None
        self.arrived.clear()
        self._kept.clear()

    def sort_out(self) -> None:
        """Frees the finite gradients in host memory. Kept, they fragment the heap, and page faults slow each step."""
        try:
            while self.arrived:
                if (gradient := self.arrived.pop()[0]) is None or gradient.is_sparse:
                    continue
                if gradient.is_cuda or not gradient.is_cpu or not cmath.isfinite(gradient.sum().item()):
                    self._kept.append((self.steps, gradient))
        except Exception as error:
            self.stop()
            LOCAL_GRADIENTS.fail(error)

    def check(self) -> Attachment | None:
        """Call it after an optimizer's step. It does not wait for the GPU."""
        steps, self.steps = self.steps, 0
        steps_ago, gradients = [steps - step for step, _ in self._kept], [gradient for _, gradient in self._kept]
        self._kept.clear()
        before, self._checked = self._checked, time.monotonic()
        if (steps > 3 and self._checked - before < MIN_STEP_SECONDS * (steps - 1)) or _compiles_autograd():
            self.stop()
        if not gradients:
            return None
        with torch.no_grad():
            is_finite = torch.stack(gradients).reshape(len(gradients), -1).isfinite().all(dim=1)
        copy = is_finite.to("cpu", non_blocking=is_finite.is_cuda)

        def rows(step: int) -> list[tuple[Table, Row]]:
            bad = {step - ago for ago, is_good in zip(steps_ago, copy.tolist(), strict=True) if not is_good}
            since = max((one for one in bad if one - 1 not in bad), default=None)  # Earlier ones were skipped.
            return [] if since is None else [(CHECKSUMS, ("nan gradients", 0, since, len(bad), steps, -1))]

        return rows


def _compiles_autograd() -> bool:
    """Compiled autograd would trace the hook."""
    return bool(getattr(sys.modules.get("torch._dynamo.config"), "compiled_autograd", False))
