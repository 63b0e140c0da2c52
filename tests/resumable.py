"""A job with all that makes an exact resume hard, which meets a mishap of the caller's choice in each attempt.

Its arguments are those mishaps in turn, each as KIND@STEP. It takes 4 epochs of 6 steps.
"""

import hashlib
import json
import os
import random
import signal
import sys
import time

import numpy as np
import psutil
import torch
from torch import nn

import ddpjobs

job = ddpjobs.init()
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
mishap, _, when = [*sys.argv[1:], *["none@0"] * (attempt + 1)][attempt].partition("@")
is_last = job.rank == job.world_size - 1


class Augmented:
    points = torch.randn(68, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + torch.randn(8) * random.random() + np.random.rand(), point.sum(0, keepdim=True)


def torn_save(contents, file, save=torch.save):
    if hasattr(file, "name") and job.step >= int(when):
        file.write(b"PK\3\4 half a checkpoint")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    save(contents, file)


def meet_mishap():
    if mishap == "sigterm" and is_last:  # As Slurm sends it: twice, and to the workers too.
        for process in [psutil.Process(), *psutil.Process().children()] * 2:
            process.terminate()
    elif mishap == "warning" and is_last:  # As from sbatch's --signal, before the limit.
        signal.raise_signal(signal.SIGUSR1)
    elif mishap == "sigkill" and is_last:
        os.kill(os.getpid(), signal.SIGKILL)
    elif mishap == "limit":
        while job.time_left > 1.5:
            time.sleep(0.05)
    elif mishap == "wait" and is_last:  # For a signal from outside.
        ours = signal.getsignal(signal.SIGTERM)
        came = []
        signal.signal(signal.SIGTERM, lambda *args: came.append(ours(*args)))
        (job.dir / f"waiting-{attempt}").touch()
        while not came:
            time.sleep(0.05)
        signal.signal(signal.SIGTERM, ours)
        time.sleep(2)  # A save must outlast whatever follows the signal.


if mishap == "torn":
    torch.save = torn_save
for seed in (torch.manual_seed, random.seed, np.random.seed):
    seed(job.rank)
layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 32), nn.Linear(32, 1)
model = job.ddp(nn.Sequential(*layers))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
job.track(model=model, optimizer=optimizer)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
job.track(scheduler=scheduler)
loader = job.loader(Augmented(), global_batch_size=12, num_workers=1)
history = job.state.setdefault("history", [])

for epoch in job.epochs(4):
    scheduler.step() if epoch else None  # A run that resumes in mid-epoch comes through these lines again.
    history.append(random.random())
    job.log(rate=scheduler.get_last_lr()[0])
    for x, y in job.steps(loader):
        if job.step == int(when):
            meet_mishap()
        loss = (model(x + np.random.rand() * random.random()) - y).square().mean()
        job.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        job.log(loss=loss)
    history.append(loss.item() + torch.rand(()).item())
    job.log(epoch=epoch)

job.save("final")
weights = hashlib.sha256(b"".join(t.numpy().tobytes() for t in model.state_dict().values())).hexdigest()
(job.dir / f"end-{job.rank}.json").write_text(json.dumps([weights, history, job.step, job.epoch]))
