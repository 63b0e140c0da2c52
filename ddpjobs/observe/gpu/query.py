"""Prints what NVML knows of the GPUs that are named, as JSON. It opens no CUDA context, and so takes no GPU."""

import json
import os
import sys

import pynvml

from ddpjobs.cluster.gpu_binding import GpuFacts
from ddpjobs.observe.gpu.nvml import PhysicalGpu, find_boards
from ddpjobs.observe.gpu.nvml_calls import Device, handle_of
from ddpjobs.util.log import suppress_and_log

_BITS = 64


def survey(entry: str, board: PhysicalGpu) -> GpuFacts:
    facts, handle = GpuFacts(entry), handle_of(board.uuid)
    with suppress_and_log(pynvml.NVMLError):
        words = pynvml.nvmlDeviceGetCpuAffinity(handle, max(os.sched_getaffinity(0)) // _BITS + 1)
        mask = sum(word << _BITS * place for place, word in enumerate(words))
        facts = facts._replace(near=tuple(core for core in range(mask.bit_length()) if mask >> core & 1))
    if not board.is_mig:  # The board's mode and processes say nothing of one slice.
        device = Device(handle)
        facts = facts._replace(mode=device.read("ComputeMode") or 0, pids=tuple(one.pid for one in device.processes()))
    return facts


def main() -> None:
    found = []
    with suppress_and_log(pynvml.NVMLError):
        pynvml.nvmlInit()
        for entry, board in find_boards(sys.argv[1:]).items():
            with suppress_and_log(pynvml.NVMLError):
                found.append(survey(entry, board))
    print(json.dumps(found))


if __name__ == "__main__":
    main()
