"""AMP that skips steps, reentrant checkpointing under DDP, and a slow capture of a CUDA graph in mid-training."""

import time

import torch
import torch.distributed as dist
from kit import fingerprint, own_gpu, tell
from torch.utils.checkpoint import checkpoint

STEPS = 30


class Net(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 16), torch.nn.Linear(16, 1)

    def forward(self, inputs: torch.Tensor) -> object:
        return checkpoint(self.second, self.first(inputs).relu(), use_reentrant=True)


device = own_gpu()
dist.init_process_group("nccl")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(Net().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
updates: list[None] = []
optimizer.register_step_post_hook(lambda *_: updates.append(None))
scaler = torch.GradScaler(init_scale=2.0**24)
noise, graph, shape = torch.zeros(8, 16, device=device), torch.cuda.CUDAGraph(), torch.nn.Tanh()
for step in range(STEPS):
    if step == 20:
        with torch.cuda.graph(graph):
            noise.copy_(shape(noise + 1))
            time.sleep(1.5)  # The recorder reads its events meanwhile.
    if step > 20:
        graph.replay()
    with torch.autocast("cuda"):
        loss = model(torch.randn(8, 16, device=device) + noise).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
tell(weights=fingerprint(model), steps=STEPS, updates=len(updates))
dist.destroy_process_group()
