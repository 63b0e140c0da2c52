"""Decodes the JSON that torch.profiler writes into arrays, with one entry for each event that has a duration."""

import re
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import numpy.typing as npt

from ddpjobs.analysis.importers.sources import ForeignFileError
from ddpjobs.analysis.intervals import Intervals, Mask
from ddpjobs.config.errors import UsageError

MOST_RANKS = 1 << 17

OPERATOR, ANNOTATION, PYTHON, RUNTIME, KERNEL, COPY = range(6)
# In 2021 an annotation was an operator too, and the names had capitals.
_KINDS = {
    **dict.fromkeys(("cpu_op", "operator"), OPERATOR),
    "user_annotation": ANNOTATION,
    "python_function": PYTHON,
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), RUNTIME),
    "kernel": KERNEL,
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), COPY),
}
_NOT_JSON = re.compile(rb'(?<=": )-?(?:inf|Infinity|nan|NaN|N/A)\b|[\x00-\x08\x0b\x0c\x0e-\x1f]')
_NULL = msgspec.Raw(b"null")
_Id = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Microseconds = Annotated[float, msgspec.Meta(ge=-1e20, le=1e20)]


class Arguments(msgspec.Struct, frozen=True, gc=False):
    """The few that matter. Those that are seldom needed stay undecoded."""

    correlation: _Id = -1
    sequence: _Id = msgspec.field(default=-1, name="Sequence number")
    stack: msgspec.Raw = msgspec.field(default=_NULL, name="Call stack")
    shapes: msgspec.Raw = msgspec.field(default=_NULL, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=_NULL, name="Input type")
    collective: Any = msgspec.field(default=None, name="Collective name")
    elements: Any = msgspec.field(default=None, name="In msg nelems")
    dtype: Any = None


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = -1
    """For a GPU's event, the device."""
    tid: int | str = -1
    ts: _Microseconds = 0.0
    dur: _Microseconds = -1.0
    args: Arguments = Arguments()


class _World(msgspec.Struct, frozen=True):
    backend: str = ""
    rank: Annotated[int, msgspec.Meta(lt=MOST_RANKS)] = -1
    world_size: Annotated[int, msgspec.Meta(le=MOST_RANKS)] = -1


class _File(msgspec.Struct, rename="camel"):
    trace_events: list[Event] = []
    distributed_info: _World = _World()
    device_properties: list[msgspec.Raw] = []
    base_time_nanoseconds: _Id = 0
    host_name: str = msgspec.field(default="", name="host_name")


_DECODER = msgspec.json.Decoder(_File, strict=False)


class Trace:
    """Times are microseconds from `origin`, since Unix times in a float64 are too coarse for short events."""

    def __init__(self, path: Path, data: bytearray) -> None:
        file = _decoded(path, data)
        kinds = {cat: _KINDS.get(cat.lower()) for cat in set(map(attrgetter("cat"), file.trace_events))}
        self.events = [e for e in file.trace_events if e.dur >= 0 and e.ph == "X" and kinds[e.cat] is not None]
        if not self.events:
            raise ForeignFileError(
                f"{path} is JSON, but holds no events of the PyTorch profiler."
                " Write it with torch.profiler's export_chrome_trace, after some active steps."
            )
        self.world, self.host = file.distributed_info, file.host_name
        self.had_gpus = bool(file.device_properties) or "nccl" in self.world.backend
        self.kind = self._array(map(kinds.__getitem__, self._each("cat")), "int8")
        self.names, self.name = self._numbered("name")
        _, self.thread = self._numbered("tid")
        self.correlation = self._array(self._each("args.correlation"), "int64")
        """Equal for a call of CUDA and the GPU's work that it launched."""
        self.sequence = self._array(self._each("args.sequence"), "int64")
        """Equal for an operator and its node in the backward pass."""
        times = self._array(self._each("ts"), "float64")
        self.origin: float = file.base_time_nanoseconds / 1e9 + float(times.min()) / 1e6
        """In Unix seconds."""
        self.start = times - times.min()
        self.end = self.start + self._array(self._each("dur"), "float64")

    def named(self, pattern: str, *kinds: int) -> Mask:
        """The events of those kinds whose names begin with the pattern."""
        match = re.compile(pattern).match
        return np.asarray(np.array([bool(match(name)) for name in self.names])[self.name] & self.of_kind(*kinds))

    def of_kind(self, *kinds: int) -> Mask:
        return np.isin(self.kind, kinds)

    def during(self, events: Mask) -> Intervals:
        return Intervals.union(self.start[events], self.end[events])

    def _each(self, field: str) -> Iterable[Any]:
        return map(attrgetter(field), self.events)

    def _array(self, values: Iterable[Any], dtype: str) -> npt.NDArray[Any]:
        return np.fromiter(values, dtype, len(self.events))

    def _numbered(self, field: str) -> tuple[list[Any], npt.NDArray[np.int32]]:
        numbers = {value: number for number, value in enumerate(dict.fromkeys(self._each(field)))}
        return list(numbers), self._array(map(numbers.__getitem__, self._each(field)), "int32")


def _decoded(path: Path, data: bytearray) -> _File:
    try:
        try:
            return _DECODER.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if isinstance(error, msgspec.ValidationError) or "truncated" in str(error):
                raise
            # The profiler writes names as it gets them, and a bandwidth of inf for a copy that took no time.
            return _DECODER.decode(_NOT_JSON.sub(b"0", data).decode(errors="replace"))
    except (msgspec.ValidationError, RecursionError) as error:
        raise ForeignFileError(
            f"{path} is JSON, but not as the PyTorch profiler writes it ({error}). Import the profiler's own file."
        ) from None
    except msgspec.DecodeError as error:
        raise UsageError(
            f"{path} is a trace that is cut short or damaged ({error})."
            " Copy it again, or profile again and let the profiler finish writing."
        ) from None
