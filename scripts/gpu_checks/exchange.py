"""Two ranks over NCCL. In every other step, rank 1 is late."""

import os
import time

import torch
import torch.distributed as dist
from kit import let_nccl_share_a_gpu, own_gpu, tell

DELAY_MS = 200
rank, is_late = int(os.environ["RANK"]), False
let_nccl_share_a_gpu()
device = own_gpu()
dist.init_process_group("nccl")
layer = torch.nn.Linear(256, 256, device=device)
layer.register_forward_pre_hook(lambda *_: time.sleep(DELAY_MS / 1000 * is_late))
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(20):
    is_late = rank == step % 2 == 1
    loss = model(torch.randn(8, 256, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
tell(delay=DELAY_MS, gpus=min(torch.cuda.device_count(), 2))
dist.destroy_process_group()
