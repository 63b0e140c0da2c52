"""What the jobs of scripts/gpu-check share."""

import ctypes
import hashlib
import json
import os
import uuid

import torch


def own_gpu() -> torch.device:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def let_nccl_share_a_gpu() -> None:
    """It does so only if it takes the two ranks to be on two hosts."""
    if torch.cuda.device_count() == 1:
        os.environ.update(NCCL_HOSTID=f"host-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def own_uuid() -> str:
    ordinal = torch.cuda.current_device()
    if known := getattr(torch.cuda.get_device_properties(ordinal), "uuid", None):
        return f"GPU-{known}"
    cuda, device, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid_v2(raw, device):
        raise RuntimeError("neither torch nor the driver tells the GPU's UUID. torch does from 2.5 on.")
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"


def fingerprint(model: torch.nn.Module) -> str:
    return hashlib.sha256(b"".join(w.detach().cpu().numpy().tobytes() for w in model.parameters())).hexdigest()


def tell(**facts: object) -> None:
    print("TOLD", json.dumps(facts))
