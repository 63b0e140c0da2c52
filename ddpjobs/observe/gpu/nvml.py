"""GPUs through NVML: which ones a job has, and their samples. A field that cannot be read is not measured."""

import ctypes
import math
import time
import uuid
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import pynvml

from ddpjobs.observe.gpu import nvml_calls
from ddpjobs.store.schema import GPU_PROCESSES, GPUS, Row, Table
from ddpjobs.util.log import suppress_and_log

_CLOSE_LOOKS = 20


class PhysicalGpu(NamedTuple):
    uuid: str
    is_mig: bool


def find_boards(entries: Sequence[str], cudas_order: Sequence[str] = ()) -> dict[str, PhysicalGpu]:
    """The board behind each entry of CUDA_VISIBLE_DEVICES. It raises NVMLError if NVML cannot start.

    CUDA may number GPUs otherwise than NVML. `cudas_order` are the entries that CUDA has started with in this
    process, and for those it is asked.
    """
    pynvml.nvmlInit()
    try:
        uuids = nvml_calls.uuids()
        by_cuda = dict(zip(cudas_order, _cudas_uuids(len(cudas_order)), strict=False))
        boards = {entry: _board_of(entry, by_cuda.get(entry), uuids) for entry in entries}
        return {entry: board for entry, board in boards.items() if board}
    finally:
        pynvml.nvmlShutdown()


def _cudas_uuids(count: int) -> Iterator[str]:
    """These calls open no context, and fail unless CUDA has started."""
    with suppress_and_log(OSError, AttributeError):
        for ordinal in range(count):
            cuda, device, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
            if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid_v2(raw, device):
                return
            yield str(uuid.UUID(bytes=raw.raw))


def _board_of(entry: str, by_cuda: str | None, uuids: list[str | None]) -> PhysicalGpu | None:
    if by_cuda:
        entry = f"GPU-{by_cuda}" if f"GPU-{by_cuda}" in uuids else f"MIG-{by_cuda}"
    if entry.startswith("MIG-"):
        with suppress_and_log(pynvml.NVMLError):
            board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(pynvml.nvmlDeviceGetHandleByUUID(entry))
            return PhysicalGpu(pynvml.nvmlDeviceGetUUID(board), True)
    fits = uuids[int(entry) :][:1] if entry.isdecimal() else [one for one in uuids if one and one.startswith(entry)]
    return PhysicalGpu(fits[0], False) if len(fits) == 1 and fits[0] else None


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

    def __init__(self, board: PhysicalGpu, rank: int, host: str, warn: Callable[[str], None]) -> None:
        self._board, self._rank, self._host = board, rank, host
        self._device = nvml_calls.Device(
            nvml_calls.handle_of(board.uuid), lambda error: warn(f"{board.uuid} on {host} cannot be read ({error})")
        )
        self._read = self._device.read
        self._energy = Energy()
        self._name = self._read("Name") or ""
        self._max_clock = _number(self._read("MaxClockInfo", pynvml.NVML_CLOCK_SM))

    @property
    def needs_power_readings(self) -> bool:
        return self._device.lacks("TotalEnergyConsumption") and not self._device.lacks("PowerUsage")

    def read_power(self) -> tuple[float, float, float]:
        """The time, the joules so far and the watts."""
        counter, now, when = _number(self._read("TotalEnergyConsumption")) / 1000, time.time(), time.monotonic()
        watts = _number(self._read("PowerUsage")) / 1000
        return now, self._energy.update(when, counter, watts), watts

    def sample(self, rank_of: Callable[[int], int]) -> Iterator[tuple[Table, Row]]:
        now, joules, watts = self.read_power()
        use, memory = self._read("UtilizationRates"), self._read("MemoryInfo", pynvml.nvmlMemory_v2)
        throttle = self._read("CurrentClocksEventReasons")
        mode = None if self._board.is_mig else self._read("ComputeMode")  # Under MIG, each slice has its own.
        row = (
            *(now, self._rank, self._board.uuid, self._host, self._name, int(self._board.is_mig), joules, watts),
            _number(self._read("EnforcedPowerLimit")) / 1000,
            use.gpu if use else math.nan,
            *((memory.used, memory.total) if memory else (-1, -1)),
            _number(self._read("ClockInfo", pynvml.NVML_CLOCK_SM)),
            self._max_clock,
            _number(self._read("ClockInfo", pynvml.NVML_CLOCK_MEM)),
            _number(self._read("TemperatureV", pynvml.NVML_TEMPERATURE_GPU)),
            *(-1 if value is None else value for value in (throttle, mode)),
        )
        yield GPUS, row
        for process in self._device.processes():
            yield _sighting(now, rank_of(process.pid), self._board.uuid, process)


class OtherGpus:
    """Those of the node that are not the job's. Nothing is read of them but whether its processes are there."""

    def __init__(self, granted: Container[str]) -> None:
        self._devices, self._calls = {}, 0
        for index, name in enumerate(nvml_calls.uuids()):
            if name and name not in granted:
                with suppress_and_log(pynvml.NVMLError):
                    self._devices[name] = nvml_calls.Device(pynvml.nvmlDeviceGetHandleByIndex(index))

    def sample(self, rank_of: Callable[[int], int]) -> Iterator[tuple[Table, Row]]:
        """After its first calls it looks seldom: a context stays, and each look takes the driver from its users."""
        self._calls += 1
        if self._calls > _CLOSE_LOOKS and self._calls % _CLOSE_LOOKS:
            return
        for name, device in self._devices.items():
            for process in device.processes():
                if (rank := rank_of(process.pid)) >= 0:
                    yield _sighting(time.time(), rank, name, process)


def _sighting(when: float, rank: int, uuid: str, process: Any) -> tuple[Table, Row]:
    held = -1 if process.usedGpuMemory is None else process.usedGpuMemory
    return GPU_PROCESSES, (when, rank, uuid, process.pid, held)


def _number(value: int | None) -> float:
    return math.nan if value is None else float(value)
