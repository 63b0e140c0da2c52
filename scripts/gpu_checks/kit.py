"""What the jobs of scripts/gpu-check share."""

import hashlib
import json
import os

import torch


def own_gpu() -> torch.device:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def let_nccl_share_a_gpu() -> None:
    """It does so only if it takes the two ranks to be on two hosts."""
    if torch.cuda.device_count() == 1:
        os.environ.update(NCCL_HOSTID=f"host-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def own_uuid() -> str:
    return f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"


def fingerprint(model: torch.nn.Module) -> str:
    return hashlib.sha256(b"".join(w.detach().cpu().numpy().tobytes() for w in model.parameters())).hexdigest()


def tell(**facts: object) -> None:
    print("TOLD", json.dumps(facts))
