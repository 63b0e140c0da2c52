"""What this machine has: torch, and the GPUs as the driver and as torch see them."""

import os

import pynvml

from ddpjobs.cluster.gpu_binding import parse_visible
from ddpjobs.rank.probes.records import gist, tell
from ddpjobs.util.log import suppress_and_log

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def main() -> None:
    import torch
    import torch.distributed as dist

    backends = [name for name in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(name)]
    tell("Torch", version=torch.__version__, cuda=torch.version.cuda, backends=backends)
    hidden = "CUDA_VISIBLE_DEVICES" in os.environ and not parse_visible(os.environ["CUDA_VISIBLE_DEVICES"])
    names, driver, nvml_fault = _ask_the_driver()
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cuda_fault = compute_fault("cuda:0") if usable else ""
    tell("Gpus", names=names, driver=driver, hidden=hidden, usable=usable, nvml_fault=nvml_fault, cuda_fault=cuda_fault)


def compute_fault(device: str) -> str:
    """A torch that counts a GPU may yet have no kernels for it, or find it taken."""
    import torch

    try:
        if device != "cpu":
            torch.cuda.set_device(device)
        return "" if torch.ones(2, device=device).sum().item() == 2 else "one and one did not make two"
    except RuntimeError as error:
        return gist(error)


def _ask_the_driver() -> tuple[list[str], str | None, str]:
    names, version, fault = [], None, ""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return [], None, "" if error.value in _NO_DRIVER else gist(error)
    with suppress_and_log(pynvml.NVMLError):
        version = pynvml.nvmlSystemGetDriverVersion()
    for index in range(count):
        try:
            names.append(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:  # That GPU is another job's.
                fault = f"GPU {index}: {gist(error)}"
    return names, version, fault


if __name__ == "__main__":
    main()
