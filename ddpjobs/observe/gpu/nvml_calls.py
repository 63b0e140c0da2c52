"""Asks NVML about a GPU, by whichever calls its driver and pynvml both have."""

from collections.abc import Callable
from typing import Any

import pynvml

from ddpjobs.util.log import suppress_and_log

_ABSENT = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_DEPRECATED,
)
_PROCESSES = "ComputeRunningProcesses_v3"

_Call = tuple[str, *tuple[int, ...]]
"""What follows `nvmlDeviceGet` in a function's name, and its arguments after the handle."""
_OLDER: dict[_Call, _Call] = {
    ("CurrentClocksEventReasons",): ("CurrentClocksThrottleReasons",),
    ("TemperatureV", pynvml.NVML_TEMPERATURE_GPU): ("Temperature", pynvml.NVML_TEMPERATURE_GPU),
    ("MemoryInfo", pynvml.nvmlMemory_v2): ("MemoryInfo",),  # This counts what the driver reserves as used.
    (_PROCESSES,): ("ComputeRunningProcesses_v2",),
}
"""Old drivers lack the first of each pair, and NVIDIA is withdrawing some of the second."""


class Device:
    def __init__(self, handle: Any, on_fault: Callable[[Exception], None] = lambda _: None) -> None:
        self._handle, self._on_fault = handle, on_fault
        self._absent: set[_Call] = set()

    def read(self, field: str, *args: int) -> Any:
        """None if it fails. What the GPU, the driver or this user cannot have is no fault, and is not asked again."""
        call: _Call = (field, *args)
        if call not in self._absent:
            try:
                return getattr(pynvml, f"nvmlDeviceGet{field}")(self._handle, *args)
            except (AttributeError, UnicodeDecodeError):  # Some drivers give a name that is no text.
                self._absent.add(call)
            except pynvml.NVMLError as error:
                if error.value not in _ABSENT:
                    self._on_fault(error)
                    return None
                self._absent.add(call)
        return self.read(*_OLDER[call]) if call in _OLDER else None

    def lacks(self, field: str) -> bool:
        return (field,) in self._absent

    def processes(self) -> list[Any]:
        """Under MIG only root may list the whole board's. Others get those of the slices that they may use."""
        if (listed := self.read(_PROCESSES)) is not None:
            return list(listed)
        found: list[Any] = []
        for index in range(self.read("MaxMigDeviceCount") or 0):
            with suppress_and_log(pynvml.NVMLError):  # The indices of slices have gaps.
                found += Device(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self._handle, index)).read(_PROCESSES) or ()
        return found


def uuids() -> list[str | None]:
    """By NVML's index. It is None for a GPU that is lost or forbidden."""
    found: list[str | None] = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        found.append(None)
        with suppress_and_log(pynvml.NVMLError):
            found[index] = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
    return found


def handle_of(uuid: str) -> Any:
    """NVML's own search by UUID may fail when any GPU of the node is lost, so the index is tried then."""
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        if uuid not in (known := uuids()):
            raise
        return pynvml.nvmlDeviceGetHandleByIndex(known.index(uuid))
