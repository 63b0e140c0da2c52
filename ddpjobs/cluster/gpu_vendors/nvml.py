"""Reads NVIDIA's GPUs through NVML, by whichever calls the driver and pynvml both have."""

import ctypes
import functools
import math
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pynvml

from ddpjobs.cluster.gpu_vendors.interface import DriverInfo, GpuError, GpuSample, PhysicalGpu
from ddpjobs.util.log import log, suppress_and_log

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_ABSENT = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_DEPRECATED,
)
_PROCESSES = "ComputeRunningProcesses_v3"
_BITS = 64

_Call = tuple[str, *tuple[int, ...]]
"""What follows `nvmlDeviceGet` in a function's name, and its arguments after the handle."""
_OLDER: dict[_Call, _Call] = {
    ("CurrentClocksEventReasons",): ("CurrentClocksThrottleReasons",),
    ("TemperatureV", pynvml.NVML_TEMPERATURE_GPU): ("Temperature", pynvml.NVML_TEMPERATURE_GPU),
    ("MemoryInfo", pynvml.nvmlMemory_v2): ("MemoryInfo",),  # This counts what the driver reserves as used.
    (_PROCESSES,): ("ComputeRunningProcesses_v2",),
}
"""Old drivers lack the first of each pair, and NVIDIA is withdrawing some of the second."""


class Nvml:
    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            self._count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise GpuError(error) from error

    def close(self) -> None:
        pynvml.nvmlShutdown()

    def uuids(self) -> list[str | None]:
        found: list[str | None] = [None] * self._count
        for index in range(self._count):
            try:
                found[index] = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
            except pynvml.NVMLError as error:
                log.debug(f"NVML cannot read GPU {index}: {error}")
        return found

    def find(self, entries: Sequence[str], in_use: Sequence[str] = ()) -> dict[str, PhysicalGpu]:
        """CUDA may number GPUs differently from NVML, so CUDA itself is asked about the entries in use."""
        uuids = self.uuids()
        by_cuda = dict(zip(in_use, _cuda_uuids(len(in_use)), strict=False))
        gpus = {entry: _gpu_of(entry, by_cuda.get(entry), uuids) for entry in entries}
        return {entry: gpu for entry, gpu in gpus.items() if gpu}

    def open(self, gpu: PhysicalGpu, on_fault: Callable[[Exception], None] = log.debug) -> "NvmlDevice":
        """NVML's search by UUID may fail when any GPU of the node is lost, so the index is tried next."""
        try:
            return NvmlDevice(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid), gpu, on_fault)
        except pynvml.NVMLError as error:
            with suppress_and_log(pynvml.NVMLError, ValueError):
                return NvmlDevice(pynvml.nvmlDeviceGetHandleByIndex(self.uuids().index(gpu.uuid)), gpu, on_fault)
            raise GpuError(error) from error


class NvmlDevice:
    def __init__(self, handle: Any, gpu: PhysicalGpu, on_fault: Callable[[Exception], None]) -> None:
        self._handle = handle
        self._gpu = gpu
        self._on_fault = on_fault
        self._absent: set[_Call] = set()

    def model_name(self) -> str:
        return self._read("Name") or ""

    def energy_joules(self) -> float:
        return self._number("TotalEnergyConsumption") / 1000

    def power_watts(self) -> float:
        return self._number("PowerUsage") / 1000

    def needs_power_readings(self) -> bool:
        return ("TotalEnergyConsumption",) in self._absent and ("PowerUsage",) not in self._absent

    def sample(self) -> GpuSample:
        use = self._read("UtilizationRates")
        memory = self._read("MemoryInfo", pynvml.nvmlMemory_v2)
        throttle = self._read("CurrentClocksEventReasons")
        mode = None if self._gpu.is_mig else self._read("ComputeMode")  # Under MIG, each slice has its own.
        return GpuSample(
            power_limit=self._number("EnforcedPowerLimit") / 1000,
            utilization=use.gpu if use else math.nan,
            memory=memory.used if memory else -1,
            memory_total=memory.total if memory else -1,
            sm_clock=self._number("ClockInfo", pynvml.NVML_CLOCK_SM),
            max_sm_clock=self._max_clock,
            memory_clock=self._number("ClockInfo", pynvml.NVML_CLOCK_MEM),
            temperature=self._number("TemperatureV", pynvml.NVML_TEMPERATURE_GPU),
            throttle=-1 if throttle is None else throttle,
            compute_mode=-1 if mode is None else mode,
        )

    def processes(self) -> list[tuple[int, int]]:
        """Under MIG only root may list the whole GPU's. Other users get those of the slices that they may use."""
        if (listed := self._read(_PROCESSES)) is None:
            listed = []
            for index in range(self._read("MaxMigDeviceCount") or 0):
                with suppress_and_log(pynvml.NVMLError):  # The indices of slices have gaps.
                    handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self._handle, index)
                    listed += NvmlDevice(handle, self._gpu, log.debug)._read(_PROCESSES) or ()
        return [(one.pid, -1 if one.usedGpuMemory is None else one.usedGpuMemory) for one in listed]

    def near_cores(self) -> tuple[int, ...]:
        words = self._read("CpuAffinity", max(os.sched_getaffinity(0)) // _BITS + 1) or ()
        mask = sum(word << _BITS * place for place, word in enumerate(words))
        return tuple(core for core in range(mask.bit_length()) if mask >> core & 1)

    def sharing_mode(self) -> int:
        """An MPS server is the one process of an exclusive GPU, and any number may work through the server."""
        mode = self._read("ComputeMode") or 0
        has_mps = os.path.exists(os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control"))
        return 0 if has_mps and mode != pynvml.NVML_COMPUTEMODE_PROHIBITED else mode

    @functools.cached_property
    def _max_clock(self) -> float:
        return self._number("MaxClockInfo", pynvml.NVML_CLOCK_SM)

    def _number(self, field: str, *args: int) -> float:
        return math.nan if (value := self._read(field, *args)) is None else float(value)

    def _read(self, field: str, *args: int) -> Any:
        """None if it fails. A field that the GPU, the driver or this user lacks is no fault, and is asked only once."""
        call: _Call = (field, *args)
        if call not in self._absent:
            try:
                return getattr(pynvml, f"nvmlDeviceGet{field}")(self._handle, *args)
            except (pynvml.NVMLError, AttributeError, UnicodeDecodeError) as error:  # Some names are not text.
                if isinstance(error, pynvml.NVMLError) and error.value not in _ABSENT:
                    self._on_fault(error)
                    return None
                self._absent.add(call)
                result = "Trying an older call." if call in _OLDER else "This value is not recorded."
                log.debug(f"NVML does not report {field} for {self._gpu.uuid}: {error}. {result}")
        return self._read(*_OLDER[call]) if call in _OLDER else None


def driver_info() -> DriverInfo:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        log.debug(f"NVML cannot start: {error}")
        return DriverInfo([], None, "" if error.value in _NO_DRIVER else str(error))
    names, version, fault = [], None, ""
    with suppress_and_log(pynvml.NVMLError):
        version = pynvml.nvmlSystemGetDriverVersion()
    for index in range(count):
        try:
            names.append(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:  # That GPU is another job's.
                fault = f"GPU {index}: {error}"
    return DriverInfo(names, version, fault)


def _cuda_uuids(count: int) -> Iterator[str]:
    """These calls open no context, and fail unless CUDA has started."""
    with suppress_and_log(OSError, AttributeError):
        for ordinal in range(count):
            cuda, device, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
            if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid_v2(raw, device):
                return
            yield str(uuid.UUID(bytes=raw.raw))


def _gpu_of(entry: str, by_cuda: str | None, uuids: list[str | None]) -> PhysicalGpu | None:
    if by_cuda:
        entry = f"GPU-{by_cuda}" if f"GPU-{by_cuda}" in uuids else f"MIG-{by_cuda}"
    if entry.startswith("MIG-"):
        with suppress_and_log(pynvml.NVMLError):
            parent = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(pynvml.nvmlDeviceGetHandleByUUID(entry))
            return PhysicalGpu(pynvml.nvmlDeviceGetUUID(parent), True)
    fits = uuids[int(entry) :][:1] if entry.isdecimal() else [one for one in uuids if one and one.startswith(entry)]
    return PhysicalGpu(fits[0], False) if len(fits) == 1 and fits[0] else None
