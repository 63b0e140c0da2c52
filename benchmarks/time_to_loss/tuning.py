"""Tunes each method's learning rate and the length of its schedule, and writes them to tuned.json.

The loss after a number of steps does not depend on the link, so one process plays both nodes, without rounding to 16
bits. Every method climbs the same ladder of rates until both neighbours are worse. Its schedule is then as long as it
needs to end at one node's loss, by the line through two lengths. Each loss is the mean over three seeds, and the timed
runs have other seeds.
"""

import copy
import functools
import json
import math
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.time_to_loss.tasks import PERIOD, TASKS, Task, make_optimizer, set_rate
from ddpjobs.training.ddp.local_sgd import OUTER_MOMENTUM, OUTER_RATE
from ddpjobs.util.comm_hooks import overlapped_steps

SEEDS = 10, 11, 12
RATES = [round(0.001 * 2 ** (power / 2), 4) for power in range(15)]
SECOND_LENGTH = 1.4
"""The second run is this many times longer or shorter than the first."""


class Recipe(NamedTuple):
    first_steps: float
    """As a share of one node's."""
    batches: int = 1
    """That one optimizer step averages."""
    outer: tuple[float, float] | None = None
    """For local SGD: the outer rate and momentum."""
    lag: int = 0
    """The steps until an exchange takes effect."""


RECIPES = {
    "post-local SGD": Recipe(0.64, outer=(1.0, 0.0)),
    "sync_every": Recipe(0.64, outer=(OUTER_RATE, OUTER_MOMENTUM), lag=overlapped_steps(PERIOD)),
    "accumulate": Recipe(0.2, batches=8),
    "DDP": Recipe(0.56, batches=2),
}


def final_loss(task: Task, recipe: Recipe, rate: float, steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    shared = task.network()
    replicas = [copy.deepcopy(shared) for _ in range(2 if recipe.outer else 1)]
    optimizers, batches = list(map(make_optimizer, replicas)), task.batches(seed, 0, 1)
    outer_rate, momentum = recipe.outer or (1.0, 0.0)
    outer = torch.optim.SGD(shared.parameters(), outer_rate, momentum, nesterov=momentum > 0)
    sent: list[list[torch.Tensor]] = []
    for step in range(steps):
        for replica, optimizer in zip(replicas, optimizers, strict=True):
            inputs, labels = map(torch.cat, zip(*(next(batches) for _ in range(recipe.batches)), strict=True))
            F.cross_entropy(replica(inputs), labels).backward()
            set_rate(optimizer, rate, step, steps)
            optimizer.step()
            optimizer.zero_grad()
        if recipe.outer and (step + 1) % PERIOD == 0:
            sent = [[weight.detach().clone() for weight in replica.parameters()] for replica in replicas]
            for weight, *own in zip(shared.parameters(), *sent, strict=True):
                weight.grad = weight.detach() - torch.stack(own).mean(0)
            outer.step()
        if sent and (step + 1) % PERIOD == recipe.lag:
            for replica, earlier in zip(replicas, sent, strict=True):
                for weight, new, old in zip(replica.parameters(), shared.parameters(), earlier, strict=True):
                    weight.data = new.data + (weight.data - old)
    return task.held_out_loss(shared if recipe.outer else replicas[0])


def tune(task: Task, name: str, recipe: Recipe, start: float, target: float | None) -> dict[str, float]:
    @functools.cache
    def loss_at(rate: float, steps: int) -> float:
        loss = statistics.mean(final_loss(task, recipe, rate, steps, seed) for seed in SEEDS)
        print(f"{name:<26} rate {rate:<6g} {steps:5} steps: {loss:.4f}", flush=True)
        return loss

    def whole_rounds(steps: float) -> int:
        unit = PERIOD if recipe.outer else 1
        return round(steps / unit) * unit

    steps, best = whole_rounds(recipe.first_steps * task.steps), RATES.index(start)
    for direction in (1, -1):
        while 0 <= best + direction < len(RATES):
            if not loss_at(RATES[best + direction], steps) < loss_at(RATES[best], steps):
                break
            best += direction
    loss = loss_at(rate := RATES[best], steps)
    if target is None:
        return {"rate": rate, "steps": steps, "loss": round(loss, 4)}
    second = whole_rounds(steps * SECOND_LENGTH ** math.copysign(1, loss - target))
    slope = (loss_at(rate, second) - loss) / math.log(second / steps)
    growth = min(max((target - loss) / min(slope, -1e-9), -math.log(2)), math.log(2))
    return {"rate": rate, "steps": whole_rounds(steps * math.exp(growth))}


def tune_all(task_name: str) -> dict[str, dict[str, float]]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    one_node = tune(task := TASKS[task_name](), f"{task_name}, one node", Recipe(1.0), 0.008, None)
    target, start = one_node.pop("loss"), one_node["rate"]
    others = {name: tune(task, f"{task_name}, {name}", recipe, start, target) for name, recipe in RECIPES.items()}
    return {"one node": one_node, **others}


def main() -> None:
    with ProcessPoolExecutor(len(TASKS)) as pool:
        tuned = dict(zip(TASKS, pool.map(tune_all, TASKS), strict=True))
    Path(__file__).with_name("tuned.json").write_text(json.dumps(tuned, indent=2) + "\n")


if __name__ == "__main__":
    main()
