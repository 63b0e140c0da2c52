"""Multiplies matrices, and meanwhile integrates the power by itself."""

import time

import pynvml
import torch
from kit import own_gpu, own_uuid, tell

WARM_UP_SECONDS, SECONDS = 2, 6

matrix = torch.randn(4096, 4096, device=own_gpu(), dtype=torch.float16)
pynvml.nvmlInit()
gpu = pynvml.nvmlDeviceGetHandleByUUID(own_uuid())
first = last = time.time() + WARM_UP_SECONDS
joules = 0.0
while last < first + SECONDS:
    for _ in range(50):
        torch.mm(matrix, matrix)
    watts = pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000
    torch.cuda.synchronize()
    if (now := time.time()) > last:
        joules, last = joules + watts * (now - last), now
tell(times=[first, last], joules=joules)
