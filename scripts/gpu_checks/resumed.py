"""A `Job` with dropout and forked workers. Given `crash`, it kills itself in its first attempt."""

import os
import signal
import sys

import torch
from kit import fingerprint, tell
from torch import nn

import ddpjobs

job = ddpjobs.init()
torch.manual_seed(0)
points = torch.randn(1000, 8)
model = job.ddp(nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.3), nn.Linear(32, 1)))
optimizer = torch.optim.Adam(model.parameters())
loader = job.loader(
    torch.utils.data.TensorDataset(points, points.sum(1, keepdim=True)), global_batch_size=100, num_workers=2
)
job.track(model=model, optimizer=optimizer)
for _ in job.epochs(5):
    for x, y in job.steps(loader):
        loss = (model(x.to(job.device)) - y.to(job.device)).square().mean()
        job.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        job.log(loss=loss)
        if job.step == 25 and "crash" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
tell(weights=fingerprint(model))
