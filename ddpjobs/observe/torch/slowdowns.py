"""Garbage collections, recompilations and debugging switches. The recorder's thread reads them all."""

import functools
import gc
import math
import os
import sys
import time
import tracemalloc
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ddpjobs.observe.stack_frames import short_name
from ddpjobs.observe.torch import features
from ddpjobs.store.schema import SYMPTOMS, Row, Table

MIN_PAUSE_SECONDS = 0.002
_MAX_COLLECTIONS = 10_000
_MAX_REASON = 200
_FIRST_LOOKS, _LATER_STRIDE = 32, 11
"""The debugging switches are read at each of the first writes, and then at every eleventh, which counts for all eleven.
A prime seldom falls in step with a profiler's schedule."""


class GcPauses:
    """The callback runs no Python code: a signal's handler could run inside it, and its exception would be lost."""

    def __init__(self, add: Callable[[Table, Row], None]) -> None:
        self._add = add
        self._marks: deque[tuple[str, float, tuple[int, ...]]] = deque(maxlen=2 * _MAX_COLLECTIONS)
        self._start: tuple[float, bool] | None = None
        # Python calls it with "start" or "stop" and a dictionary, which becomes the default of `getattr`.
        phases = type("Phases", (), {phase: self._marking(phase) for phase in ("start", "stop")})
        self.callback = functools.partial(getattr, phases())

    def _marking(self, phase: str) -> property:
        marks = zip(iter(phase.lower, None), iter(time.time, None), iter(gc.get_count, None), strict=False)
        return property(functools.partial(next, map(self._marks.append, marks)))

    def collect(self, *, wait: bool, last: bool) -> None:
        threshold = gc.get_threshold()[0]
        for _ in range(len(self._marks)):
            phase, now, counts = self._marks.popleft()
            if phase == "start":
                self._start = now, 0 < threshold < counts[0]
            elif self._start:
                (start, is_automatic), self._start = self._start, None
                if now - start >= MIN_PAUSE_SECONDS:
                    self._add(SYMPTOMS, ("gc", start, now - start, -1, -1, "", "" if is_automatic else "gc.collect"))


class Recompilations:
    """Dynamo keeps a record of its latest compilations, so nothing need be patched."""

    def __init__(self, add: Callable[[Table, Row], None]) -> None:
        self._add = add
        self._seen: list[Any] = []

    def collect(self, *, wait: bool, last: bool) -> None:
        feature = features.RECOMPILATIONS
        if not (feature.is_on and features.is_imported(feature.needs[0])):
            return
        with feature.guard():
            seen, self._seen = set(map(id, self._seen)), sys.modules["torch._dynamo.utils"].get_compilation_metrics()
            for record in self._seen:
                if id(record) not in seen and getattr(record, "cache_size", None) and record.start_time:
                    self._add(SYMPTOMS, _recompilation(record))


def _recompilation(record: Any) -> Row:
    failure = f"{record.fail_type} {record.fail_reason}".lower().replace("_", " ")
    name = "compile limit" if "recompile limit" in failure or "cache size limit" in failure else "recompile"
    function = f"{record.co_name} ({short_name(record.co_filename)}:{record.co_firstlineno})"
    reason = (getattr(record, "recompile_reason", None) or "").partition("\n")[0].partition("  #")[0].rstrip()
    seconds = record.entire_frame_compile_time_s or math.nan
    return name, record.start_time, seconds, record.cache_size, -1, function, reason.split(": ", 1)[-1][:_MAX_REASON]


class DebugSwitches:
    """Samples, since a script may turn a switch on for a part of each step, or for a few steps."""

    def __init__(self, add: Callable[[Table, Row], None], steps: Callable[[], int]) -> None:
        self._add, self._steps, self._step = add, steps, steps()
        self._on: Counter[str] = Counter()
        self._samples = self._looks = self._counted_looks = 0

    def collect(self, *, wait: bool, last: bool) -> None:
        before, self._step = self._step, self._steps()
        self._looks += self._step != before
        is_due = self._looks <= _FIRST_LOOKS or self._looks - self._counted_looks >= _LATER_STRIDE
        if has_stepped := self._step != before and is_due and features.DEBUG_SWITCHES.is_on:
            self._samples += 1
            weight, self._counted_looks = self._looks - self._counted_looks, self._looks
            with features.DEBUG_SWITCHES.guard():
                self._on.update({name: weight for name, is_on in _switches().items() if is_on})
        if last or (has_stepped and self._samples.bit_count() == 1):
            for name, count in self._on.items():
                self._add(SYMPTOMS, ("debug", time.time(), math.nan, count, self._counted_looks, name, ""))


def _switches() -> dict[str, bool]:
    on_gpu, variable = torch.cuda.is_initialized(), os.environ.get
    has_group = dist.is_initialized()
    nccl_level, nccl_parts = variable("NCCL_DEBUG", "").upper(), variable("NCCL_DEBUG_SUBSYS", "").upper()
    logs_collectives = nccl_level in ("INFO", "TRACE") and bool({"ALL", "COLL"} & {*nccl_parts.split(",")})
    return {
        "detect_anomaly": torch.is_anomaly_enabled(),
        "profiler": torch.autograd.profiler._is_profiler_enabled,
        "tracemalloc": tracemalloc.is_tracing(),
        "TORCH_DISTRIBUTED_DEBUG": has_group and dist.get_debug_level() == dist.DebugLevel.DETAIL,  # type: ignore[attr-defined]
        "CUDA_LAUNCH_BLOCKING": on_gpu and variable("CUDA_LAUNCH_BLOCKING") == "1",
        "PYTORCH_NO_CUDA_MEMORY_CACHING": on_gpu and variable("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1",
        "NCCL_DEBUG_SUBSYS": on_gpu and has_group and logs_collectives and not nccl_parts.startswith("^"),
    }
