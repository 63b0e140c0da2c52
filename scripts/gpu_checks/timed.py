"""Kernels of known lengths in three phases. The host only queues them, and loads while they run."""

import time

import torch
from kit import own_gpu, tell

CYCLES = {"forward": 60_000_000, "backward": 90_000_000, "optimizer": 30_000_000}
LOADING_MS, STEPS = 10, 16


def milliseconds_of(cycles: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    torch.cuda._sleep(cycles)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000


def load(_: object) -> torch.Tensor:
    time.sleep(LOADING_MS / 1000)
    return batch


device = own_gpu()
batch, model = torch.ones(4, 8, device=device), torch.nn.Linear(8, 1, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model.register_forward_pre_hook(lambda *_: torch.cuda._sleep(CYCLES["forward"]))
model.weight.register_hook(lambda _: torch.cuda._sleep(CYCLES["backward"]))
optimizer.register_step_pre_hook(lambda *_: torch.cuda._sleep(CYCLES["optimizer"]))
kernels = {phase: min(milliseconds_of(cycles) for _ in range(5)) for phase, cycles in CYCLES.items()}

dataset = torch.utils.data.TensorDataset(torch.arange(STEPS))
for step, inputs in enumerate(torch.utils.data.DataLoader(dataset, collate_fn=load)):
    if step == 2:  # The first steps load kernels, which waits for the GPU.
        torch.cuda.synchronize()
        start = time.perf_counter()
    model(inputs).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
host = time.perf_counter() - start
torch.cuda.synchronize()
tell(kernels=kernels, loading=LOADING_MS, host=host, gpu=time.perf_counter() - start, end=time.time())
