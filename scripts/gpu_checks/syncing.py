"""Makes the host wait for the GPU, so often at each line as its comment says, with all warnings as errors."""

import re
import warnings
from pathlib import Path

import torch
from kit import own_gpu, tell

device = own_gpu()
model = torch.nn.Linear(8, 4, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(15):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        outputs = model(torch.ones(3, 8).to(device))  # waits 1
        sums = [row.sum().item() for row in outputs]  # waits 3
        outputs.sum().backward()
        torch.cuda.synchronize()  # waits 1
        optimizer.step()
lines = enumerate(Path(__file__).read_text().splitlines(), 1)
tell(waits={number: int(mark[1]) for number, line in lines if (mark := re.search(r"# waits (\d)$", line))})
