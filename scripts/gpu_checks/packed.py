"""Holds its GPU for long enough to be seen there and to meet its neighbours, and tells where and when that was."""

import os
import time

import torch
from kit import own_gpu, own_uuid, tell

SECONDS = 5

start = time.time()
torch.ones(1, device=own_gpu()).item()
time.sleep(SECONDS)
cores = sorted(os.sched_getaffinity(0))
tell(uuid=own_uuid(), visible=torch.cuda.device_count(), cores=cores, start=start, end=time.time())
