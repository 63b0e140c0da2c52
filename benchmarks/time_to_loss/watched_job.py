"""Trains a task for `explain` to look at: watched_job.py TASK STEPS SYNC_EVERY [COMPRESS]. 0 stands for plain DDP.

The batches are eight times the task's, so that a step computes for about as long as in the other what-ifs' benchmarks.
"""

import itertools
import sys

import torch.nn.functional as F

import ddpjobs
from benchmarks.time_to_loss.tasks import TASKS, make_optimizer

job = ddpjobs.init()
task, steps, period = TASKS[sys.argv[1]](), int(sys.argv[2]), int(sys.argv[3])
task = task._replace(batch=8 * task.batch)
model = job.ddp(task.network(), *sys.argv[4:], sync_every=period or None)
optimizer = make_optimizer(model)
for inputs, labels in job.steps(list(itertools.islice(task.batches(0, job.rank, job.world_size), steps))):
    F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
