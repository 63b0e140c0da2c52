"""GPUs through NVML: which ones a job has, and their samples. A field that cannot be read is not measured."""

import ctypes
import math
import time
import uuid
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from ddpjobs.store.schema import GPU_PROCESSES, GPUS, Row, Table

_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_CLOSE_LOOKS = 20


class Board(NamedTuple):
    uuid: str
    is_mig: bool


def find_boards(entries: Sequence[str], cudas_order: Sequence[str] = ()) -> dict[str, Board]:
    """The board behind each entry of CUDA_VISIBLE_DEVICES. It raises NVMLError if NVML cannot start.

    CUDA may number GPUs otherwise than NVML. `cudas_order` are the entries that CUDA has started with in this
    process, and for those it is asked.
    """
    pynvml.nvmlInit()
    try:
        uuids: list[str | None] = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            uuids.append(None)
            with suppress(pynvml.NVMLError):
                uuids[index] = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
        by_cuda = dict(zip(cudas_order, _cudas_uuids(len(cudas_order)), strict=False))
        boards = {entry: _board_of(entry, by_cuda.get(entry), uuids) for entry in entries}
        return {entry: board for entry, board in boards.items() if board}
    finally:
        pynvml.nvmlShutdown()


def _cudas_uuids(count: int) -> Iterator[str]:
    """These calls open no context, and fail unless CUDA has started."""
    with suppress(OSError, AttributeError):
        for ordinal in range(count):
            cuda, device, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
            if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid_v2(raw, device):
                return
            yield str(uuid.UUID(bytes=raw.raw))


def _board_of(entry: str, by_cuda: str | None, uuids: list[str | None]) -> Board | None:
    if by_cuda:
        entry = f"GPU-{by_cuda}" if f"GPU-{by_cuda}" in uuids else f"MIG-{by_cuda}"
    if entry.startswith("MIG-"):
        with suppress(pynvml.NVMLError):
            board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(pynvml.nvmlDeviceGetHandleByUUID(entry))
            return Board(pynvml.nvmlDeviceGetUUID(board), True)
    fits = uuids[int(entry) :][:1] if entry.isdecimal() else [one for one in uuids if one and one.startswith(entry)]
    return Board(fits[0], False) if len(fits) == 1 and fits[0] else None


class Energy:
    """Joules since the first reading: by the counter, and by the power where that is missing or has restarted."""

    def __init__(self) -> None:
        self._joules = 0.0
        self._counter = self._watts = self._when = math.nan

    def update(self, when: float, counter: float, watts: float) -> float:
        """NaN stands for a reading that failed, and is returned while nothing is known."""
        if math.isnan(counter) and math.isnan(watts):
            return math.nan
        if counter >= self._counter:
            self._joules += counter - self._counter
        elif not math.isnan(area := (watts + self._watts) / 2 * (when - self._when)):
            self._joules += area
        self._counter, self._watts, self._when = counter, watts, when
        return self._joules


class Gpu:
    """NVML must have been started."""

    def __init__(self, board: Board, rank: int, host: str, warn: Callable[[str], None]) -> None:
        self._board, self._rank, self._host, self._warn = board, rank, host, warn
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(board.uuid)
        self._absent: set[str] = set()
        self._energy = Energy()
        self._name = self._read("Name") or ""
        self._max_clock = _number(self._read("MaxClockInfo", pynvml.NVML_CLOCK_SM))

    @property
    def needs_power_readings(self) -> bool:
        return "TotalEnergyConsumption" in self._absent and "PowerUsage" not in self._absent

    def read_power(self) -> tuple[float, float, float]:
        """The time, the joules so far and the watts."""
        counter, now, when = _number(self._read("TotalEnergyConsumption")) / 1000, time.time(), time.monotonic()
        watts = _number(self._read("PowerUsage")) / 1000
        return now, self._energy.update(when, counter, watts), watts

    def sample(self, rank_of: Callable[[int], int]) -> Iterator[tuple[Table, Row]]:
        now, joules, watts = self.read_power()
        use, memory = self._read("UtilizationRates"), self._read("MemoryInfo")
        throttle = self._read("CurrentClocksEventReasons")
        if "CurrentClocksEventReasons" in self._absent:  # Its name before driver 535.
            throttle = self._read("CurrentClocksThrottleReasons")
        mode = self._read("ComputeMode")
        row = (
            *(now, self._rank, self._board.uuid, self._host, self._name, int(self._board.is_mig), joules, watts),
            _number(self._read("EnforcedPowerLimit")) / 1000,
            use.gpu if use else math.nan,
            *((memory.used, memory.total) if memory else (-1, -1)),
            _number(self._read("ClockInfo", pynvml.NVML_CLOCK_SM)),
            self._max_clock,
            _number(self._read("ClockInfo", pynvml.NVML_CLOCK_MEM)),
            _number(self._read("Temperature", pynvml.NVML_TEMPERATURE_GPU)),
            *(-1 if value is None else value for value in (throttle, mode)),
        )
        yield GPUS, row
        for process in self._read("ComputeRunningProcesses") or ():
            yield _sighting(now, rank_of(process.pid), self._board.uuid, process)

    def _read(self, field: str, *args: int) -> Any:
        if field in self._absent:
            return None
        try:
            return getattr(pynvml, f"nvmlDeviceGet{field}")(self._handle, *args)
        except AttributeError:
            self._absent.add(field)
        except pynvml.NVMLError as error:
            if error.value in _ABSENT:
                self._absent.add(field)
            else:
                self._warn(f"{self._board.uuid} on {self._host} cannot be read ({error})")
        return None


class OtherGpus:
    """Those of the node that are not the job's. Nothing is read of them but whether its processes are there."""

    def __init__(self, granted: Container[str]) -> None:
        self._handles, self._calls = {}, 0
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                if (name := pynvml.nvmlDeviceGetUUID(handle)) not in granted:
                    self._handles[name] = handle

    def sample(self, rank_of: Callable[[int], int]) -> Iterator[tuple[Table, Row]]:
        """After its first calls it looks seldom: a context stays, and each look takes the driver from its users."""
        self._calls += 1
        if self._calls > _CLOSE_LOOKS and self._calls % _CLOSE_LOOKS:
            return
        for name, handle in self._handles.items():
            with suppress(pynvml.NVMLError):
                for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
                    if (rank := rank_of(process.pid)) >= 0:
                        yield _sighting(time.time(), rank, name, process)


def _sighting(when: float, rank: int, uuid: str, process: Any) -> tuple[Table, Row]:
    held = -1 if process.usedGpuMemory is None else process.usedGpuMemory
    return GPU_PROCESSES, (when, rank, uuid, process.pid, held)


def _number(value: int | None) -> float:
    return math.nan if value is None else float(value)
