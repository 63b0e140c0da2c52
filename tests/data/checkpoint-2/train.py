import enum
import random
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import ddpjobs


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


job = ddpjobs.init()
torch.manual_seed(0)
model = job.ddp(torch.nn.Linear(2, 1).double())
job.track(model=model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
table, own = torch.zeros(3), random.Random(job.rank)
scales = DataLoader(range(1, 6))
batches, phase, total = iter(scales), Phase.WARM, 0.0
for epoch in job.epochs(3):
    for i, x in enumerate(job.steps(torch.arange(8.0).double().reshape(4, 2))):
        if (scale := next(batches, None)) is None:
            scale = next(batches := iter(scales))
        (model(x * own.random()) * phase.value - scale).square().sum().backward()
        if i % 2:
            optimizer.step()
            optimizer.zero_grad()
        table[epoch] += job.rank + i
        total += model.module.bias.item()
    phase = Phase.MAIN
Path(f"end-{job.rank}.txt").write_text(repr([total, *table.tolist(), *model.module.weight[0].tolist()]))
