"""Profiler traces of a DDP job on GPUs, for a checkout that has no real ones and no GPU to record any."""

import gzip
import itertools
import json
import random
from pathlib import Path
from typing import Any

LAYERS = 100
_OPERATORS = "aten::conv2d", "aten::batch_norm", "aten::relu_", "aten::addmm"
_KERNEL = {"device": 0, "context": 1, "registers per thread": 96, "grid": [196, 4, 1], "block": [128, 1, 1]}
_SHAPES = {"Input Dims": [[32, 256, 56, 56], [256], []], "Input type": ["float", "float", "Scalar"]}


def write_traces(folder: Path, ranks: int, steps: int) -> list[Path]:
    folder.mkdir(exist_ok=True)
    paths = [folder / f"rank{rank}.json.gz" for rank in range(ranks)]
    for rank, path in enumerate(paths):
        profiler = _Profiler(rank)
        for step in range(steps):
            profiler.step(step)
        world = {"backend": "nccl", "rank": rank, "world_size": ranks}
        trace = {"schemaVersion": 1, "distributedInfo": world, "traceEvents": profiler.events}
        path.write_bytes(gzip.compress(json.dumps(trace, indent=1).encode(), 6))
    return paths


class _Profiler:
    def __init__(self, rank: int) -> None:
        self.events: list[dict[str, Any]] = []
        self._now, self._ids, self._random = 1_750_000_000 * 10**6, itertools.count(1), random.Random(rank)

    def step(self, number: int) -> None:
        start, layers = self._now, range(number * LAYERS, (number + 1) * LAYERS)
        self._now += 2000
        self._add("user_annotation", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", start)
        for layer in layers:
            self._launch(_OPERATORS[layer % len(_OPERATORS)], f"forward_kernel_{layer % 20}", layer)
        for layer in reversed(layers):
            self._launch("autograd::engine::evaluate_function: AddmmBackward0", f"backward_kernel_{layer % 20}", layer)
        self._launch("c10d::allreduce_", "ncclDevKernel_AllReduce_Sum_f32_RING_LL", -1)
        update = self._now
        self._launch("aten::_foreach_add_", "multi_tensor_apply_kernel", -1)
        self._add("user_annotation", "Optimizer.step#SGD.step", update)
        self._add("user_annotation", f"ProfilerStep#{number}", start)

    def _launch(self, operator: str, kernel: str, sequence: int) -> None:
        start, link = self._now, {"correlation": next(self._ids)}
        self._now += self._random.randint(20, 200)
        self._add("cpu_op", operator, start, _SHAPES | {"Sequence number": sequence})
        for inner in ("aten::empty", "aten::as_strided", "aten::view"):
            self._add("cpu_op", inner, start + 1, _SHAPES)
        self._add("cuda_runtime", "cudaLaunchKernel", start + 5, link)
        self._add("kernel", kernel, start + 10, _KERNEL | link | {"stream": 7})

    def _add(self, kind: str, name: str, start: int, args: dict[str, Any] | None = None) -> None:
        pid, tid = (0, 7) if kind == "kernel" else (4242, 4242)
        event = {"ph": "X", "cat": kind, "name": name, "pid": pid, "tid": tid, "ts": start, "dur": self._now - start}
        self.events.append(event | {"args": {"External id": next(self._ids), **(args or {})}})
