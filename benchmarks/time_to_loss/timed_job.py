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
from benchmarks.time_to_loss.tasks import ALONE, PERIOD, TASKS, Task, make_optimizer, set_rate
from ddpjobs.util.comm_hooks import overlapped_steps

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
    is_alone, options = method in ALONE, OPTIONS.get(method, {})
    task = task._replace(batch=task.batch * ALONE.get(method, 1))
    torch.manual_seed(run["seed"])
    network = task.network()
    model: Any = network if is_alone else job.ddp(network, **options)
    optimizer = make_optimizer(model)
    if method == "torch's fp16 hook":
        model.register_comm_hook(None, fp16_compress_hook)
    elif method == "torch's post-local SGD":
        state = PostLocalSGDState(None, None, 0, post_local_gradient_allreduce=False)  # A node has only one rank.
        model.register_comm_hook(state, post_localSGD_hook)
        optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(PERIOD, warmup_steps=PERIOD - 1))

    batches = task.batches(run["seed"], *((0, 1) if is_alone else (job.rank, job.world_size)))
    lag = overlapped_steps(options.get("sync_every", 0))
    curve, seconds = [], 0.0
    dist.barrier()
    start = time.perf_counter()
    for done in job.steps(range(sys.maxsize), accumulate=passes):
        step = done // passes
        if done >= PERIOD and done % PERIOD == lag:  # No exchange is under way, so none gains from the pause.
            own = torch.tensor(time.perf_counter() - start)
            dist.all_reduce(own, dist.ReduceOp.SUM if is_alone else dist.ReduceOp.MAX)
            seconds += own.item() / (job.world_size if is_alone else 1)
            is_over = seconds > run["max_seconds"] if "target" in run else step >= run["steps"]
            if is_over or step >= FIRST_EVALUATION * run["steps"]:
                (held_out,) = [task.held_out_loss(network) for _ in job.evaluate([0])]
                curve.append((done, seconds, held_out))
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
    goal: dict[str, float] = {}
    for run in plan["runs"]:
        curves.append(train(task, run if run["method"] == "one node" else run | goal))
        if run["method"] == "one node":  # Its final loss is the target of the runs that follow.
            goal = {"target": curves[-1][-1][2], "max_seconds": plan["max_time"] * curves[-1][-1][1]}
    size = sum(weight.nbytes for weight in task.network().parameters())
    if job.is_main:
        (job.dir / "curves.json").write_text(json.dumps({"gradient_bytes": size, "curves": curves}))


if __name__ == "__main__":
    main()
