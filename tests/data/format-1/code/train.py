"""Fits a line in float64, so that every CPU and every torch ends on the same weights, to rounding."""

import math
import random
import signal
import sys
import time

import torch

import ddpjobs

job = ddpjobs.init()
pause_at = int(sys.argv[1])
random.seed(job.rank)
torch.manual_seed(job.rank)

inputs = torch.tensor([[math.sin(row * column) for column in (1, 2, 3)] for row in range(61)], dtype=torch.float64)
dataset = torch.utils.data.TensorDataset(inputs, inputs.cumsum(1).sum(1, keepdim=True) + 1)
line = torch.nn.Linear(3, 1, dtype=torch.float64)
for parameter in line.parameters():
    torch.nn.init.zeros_(parameter)

model = job.ddp(line)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
loader = job.loader(dataset, global_batch_size=6)
job.track(model=model, optimizer=optimizer)
losses = job.state.setdefault("losses", [])

for _ in job.epochs(4):
    for x, y in job.steps(loader):
        if job.step == pause_at:
            signal.raise_signal(signal.SIGTERM)
        with job.span("noise"):
            noise = random.random() - torch.rand((), dtype=torch.float64)
            time.sleep(0.02)
        loss = (model(x) - y + noise).square().mean()
        job.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        job.log(loss=loss)
        losses.append(loss.item())
    job.barrier("epoch")
    job.log(mean_loss=job.mean(sum(losses) / len(losses)))
job.save("final")
