"""Holds its GPU for long enough to be seen there."""

import time

import torch
from kit import own_gpu, own_uuid, tell

torch.ones(1, device=own_gpu()).item()
time.sleep(2)
tell(uuid=own_uuid())
