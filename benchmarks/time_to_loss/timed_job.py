"""Trains one task with each method and seed of a plan, and writes the losses and their times to curves.json."""

import json
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer

import ddpjobs
from benchmarks.time_to_loss.tasks import PERIOD, TASKS, Task, make_optimizer, set_rate

OPTIONS: dict[str, dict[str, Any]] = {
    "compress and accumulate": {"compress": "fp16"},
    "sync_every": {"sync_every": PERIOD},
    "sync_every and compress": {"compress": "fp16", "sync_every": PERIOD},
}
FIRST_EVALUATION = 0.7
"""As a share of the schedule. The loss falls to its target as the rate decays."""

job = ddpjobs.init()


def train(task: Task, run: dict[str, Any]) -> list[tuple[int, float, float]]:
    """The batches per node, the seconds of training and the held-out loss at each evaluation."""
    method, passes = run["method"], run["accumulate"]
    torch.manual_seed(run["seed"])
    network = task.network()
    model: Any = job.ddp(network, **OPTIONS.get(method, {})) if job.world_size > 1 else network
    optimizer = make_optimizer(model)
    if method == "torch's fp16 hook":
        model.register_comm_hook(None, fp16_compress_hook)
    elif method == "torch's post-local SGD":
        state = PostLocalSGDState(None, None, 0, post_local_gradient_allreduce=False)  # A node has only one rank.
        model.register_comm_hook(state, post_localSGD_hook)
        optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(PERIOD, warmup_steps=PERIOD - 1))

    batches = task.batches(run["seed"], job.rank, job.world_size)
    curve, seconds = [], 0.0
    dist.barrier()
    start = time.perf_counter()
    for done in job.steps(range(sys.maxsize), accumulate=passes):
        step = done // passes
        if done and not done % PERIOD:  # Every method has just given all nodes the same weights.
            dist.all_reduce(longest := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
            seconds += longest.item()
            is_over = seconds > run["max_seconds"] if "target" in run else step >= run["steps"]
            if is_over or step >= FIRST_EVALUATION * run["steps"]:
                curve.append((done, seconds, held_out := task.held_out_loss(network)))
                if is_over or held_out <= run.get("target", 0):
                    break
                dist.barrier()
            start = time.perf_counter()
        inputs, labels = next(batches)
        (F.cross_entropy(model(inputs), labels) / passes).backward()
        if job.sync_gradients:
            set_rate(optimizer, run["rate"], step, run["steps"])
            optimizer.step()
            optimizer.zero_grad()
    return curve


def main() -> None:
    torch.set_flush_denormal(True)
    plan = json.loads(sys.argv[1])
    task = TASKS[plan["task"]]()
    warm_up = {"method": "plain DDP", "accumulate": 8, "seed": 0, "rate": 0.001, "steps": 1}
    train(task, warm_up)
    curves: list[list[tuple[int, float, float]]] = []
    for run in plan["runs"]:
        if run["method"] == "twice the batch":  # It follows the run whose final loss is its target.
            _, seconds, loss = curves[-1][-1]
            curves.append(train(task._replace(batch=2 * task.batch), run | {"target": loss, "max_seconds": seconds}))
        else:
            curves.append(train(task, run))
    size = sum(weight.nbytes for weight in task.network().parameters())
    if job.is_main:
        (job.dir / "curves.json").write_text(json.dumps({"gradient_bytes": size, "curves": curves}))


if __name__ == "__main__":
    main()
