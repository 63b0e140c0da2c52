"""Whether `explain` names a planted cause and its ranks, leaves healthy runs alone, and prices a waiting GPU.

planted_job.py trains for about 100 steps of 25 to 40 ms, on one node or two. A fault adds a half, one or two healthy
steps to each step; a pair of faults adds 2.5 and 1. The thresholds were set on other seeds and then frozen. The three
GPU causes are planted through the doubles of NVML and torch.cuda. In waiting-joules, the double draws one power while
rank 0 trains and another while it waits under Join.
"""

import os
import random
import time
from collections.abc import Callable
from pathlib import Path

import ddpjobs
from benchmarks.common import is_on_the_cluster, spread
from benchmarks.stage import MODELS, Case, Stage

SEED = int(os.environ.get("BENCHMARK_SEED", 1))
"""The thresholds were set on the seeds from 100 up."""
SINGLES, PAIRS, HEALTHY = 50, 10, 20
STRENGTHS = 0.5, 1.0, 2.0
"""What a fault adds to a step, in healthy steps."""
BALLAST = 400_000
SAVE_BYTES_A_SECOND = 5e8

Plant = Callable[[Case, random.Random, float, float], list[int]]
"""It changes a healthy case, given the strength and a healthy step's seconds, and returns the culprits."""


def _everyone(case: Case) -> list[int]:
    return list(range(case.ranks))


def _culprit(case: Case, draw: random.Random, first: int = 0) -> int:
    return int(case.plan.setdefault("culprit", draw.randrange(first, case.ranks)))


def slow_network(case: Case, draw: random.Random, strength: float, pace: float) -> list[int]:
    case.plan["ballast"] = BALLAST
    wire = (4 * BALLAST + 4e5) * 2 * (case.ranks - 1) / case.ranks
    case.nodes, case.gpus, case.megabits = 2, 0, round(wire * 8e-6 / (strength * pace))
    return _everyone(case)


def slow_input(case: Case, draw: random.Random, strength: float, pace: float) -> list[int]:
    workers = case.plan["workers"] = draw.choice([0, 1, 2])
    case.plan["load"] = (1 + strength) * pace * workers if workers else strength * pace
    return _everyone(case)


def straggler(case: Case, draw: random.Random, strength: float, pace: float) -> list[int]:
    phase = draw.choice(["forward", "backward", "other", *["data"] * ("load" not in case.plan)])
    case.plan |= {"delay": strength * pace, "phase": phase, "every": draw.choice([1, 1, 5])}
    case.plan |= {"workers": 0} if phase == "data" else {}
    return [_culprit(case, draw)]


def uneven_data(case: Case, draw: random.Random, strength: float, pace: float) -> list[int]:
    shares = [1.0] * case.ranks
    shares[culprit := _culprit(case, draw)] = 1 + 4 * strength
    case.plan |= {"shares": [share / sum(shares) for share in shares], "joins": draw.random() < 0.6}
    return [culprit]


def duplicated_data(case: Case, draw: random.Random, strength: float, pace: float) -> list[int]:
    case.plan["duplicate"] = draw.choice(["same", "shuffled"])
    return _everyone(case)


def replicas_diverged(case: Case, draw: random.Random, strength: float, pace: float) -> list[int]:
    """Of two ranks that differ, nothing can tell which has strayed, so there it is rank 1."""
    how = case.plan["diverge"] = draw.choice(["rate", "nudge", "bypass"])
    return _everyone(case)[1:] if how == "bypass" else [_culprit(case, draw, int(case.ranks == 2))]


def cpu_oversubscribed(case: Case, draw: random.Random, strength: float, pace: float) -> list[int]:
    cores = len(os.sched_getaffinity(0))
    case.plan |= {
        "culprit": -1,
        "epochs": 1,
        "steps": 80,
        draw.choice(["threads", "spinners"]): round(cores * (1 + strength) / 1.5),
    }
    return _everyone(case)


def host_sync(case: Case, draw: random.Random, strength: float, pace: float) -> list[int]:
    case.nodes, case.gpus = 1, case.ranks
    case.plan |= {"syncs": round(30 * strength**1.5), "culprit": (culprit := draw.randrange(-1, case.ranks))}
    return _everyone(case) if culprit < 0 else [culprit]


def shared_gpu(case: Case, draw: random.Random, strength: float, pace: float) -> list[int]:
    how, case.nodes = draw.choice(["ranks", "stranger", "idle"]), 1
    case.gpus = {"ranks": case.ranks // 2, "stranger": case.ranks, "idle": case.ranks + 2}[how]
    if how == "stranger":
        case.traits[f"pids-{_culprit(case, draw)}"] = str(os.getpid())
    return {"ranks": _everyone(case), "stranger": [_culprit(case, draw)], "idle": []}[how]


def gpu_throttled(case: Case, draw: random.Random, strength: float, pace: float) -> list[int]:
    """The double's clock falls, and the rank slows by as much."""
    case.nodes, case.gpus = 1, case.ranks
    case.traits[f"clock-{_culprit(case, draw)}"] = f"{draw.choice([0x4, 0x8, 0x20, 0x40])} {1410 / (1 + strength):.0f}"
    case.plan |= {"delay": strength * pace, "phase": "backward"}
    return [_culprit(case, draw)]


def slow_checkpoint(case: Case, draw: random.Random, strength: float, pace: float) -> list[int]:
    every = draw.choice([5, 10])
    case.plan |= {"save_every": every, "save_bytes": round(strength * pace * every * SAVE_BYTES_A_SECOND)}
    return [_culprit(case, draw)]


PLANTS: dict[str, Plant] = {
    plant.__name__.replace("_", "-"): plant
    for plant in (
        *(slow_network, slow_input, straggler, uneven_data, duplicated_data, replicas_diverged),
        *(cpu_oversubscribed, host_sync, shared_gpu, gpu_throttled, slow_checkpoint),
    )
}
PAIRED = "slow-network", "slow-input", "straggler", "slow-checkpoint"
"""Those whose cost can be dosed, so that it is known which of two should come first."""


def healthy_case(draw: random.Random, models: tuple[str, ...] = MODELS) -> Case:
    model, nodes = draw.choice(models), draw.choice([1, 2])
    ranks = draw.choice([2, 4]) if model == "offloaded" else 2
    plan = {"model": model, "seed": draw.randrange(10**6), "workers": draw.choice([0, 0, 1])}
    return Case(plan, ranks, nodes, gpus=ranks * (nodes == 1 and draw.random() < 0.5))


def causes(folder: Path, rounds: int) -> bool:
    print(f"explain on {SINGLES + PAIRS} runs with planted causes and {HEALTHY} healthy ones, from the seed {SEED}")
    if not is_on_the_cluster():
        return False
    stage, draw = Stage(folder), random.Random(SEED)
    wanted = [[list(PLANTS)[number % len(PLANTS)]] for number in range(SINGLES)]
    wanted += [draw.sample(PAIRED, 2) for _ in range(PAIRS)] + [[] for _ in range(HEALTHY)]
    right, seconds_found, extras, false_alarms = 0, 0, 0, 0
    for names in draw.sample(wanted, len(wanted)):
        case = healthy_case(draw, MODELS[:3] if "cpu-oversubscribed" in names else MODELS)
        strengths, pace = (
            [2.5, 1.0] if len(names) > 1 else [draw.choice(STRENGTHS)] * len(names),
            stage.pace(case.plan["model"]),
        )
        culprits = [PLANTS[name](case, draw, strength, pace) for name, strength in zip(names, strengths, strict=True)]
        if len(names) > 1 and case.plan.get("load"):  # Workers would load during the other fault's delay.
            case.plan |= {"workers": 0, "load": strengths[names.index("slow-input")] * pace}
        run = stage.run(case)
        found = [(finding.cause, finding.ranks) for finding in ddpjobs.explain(run).findings]
        is_right = found[:1] == list(zip(names, culprits, strict=True))[:1]
        right, false_alarms = right + (is_right and bool(names)), false_alarms + (not is_right and not names)
        seconds_found += len(names) > 1 and (names[1], culprits[1]) in found
        extras += bool(names and {cause for cause, _ in found} - set(names))
        print(
            f"  {'ok  ' if is_right else 'MISS'} {' + '.join(names) or 'healthy'} {strengths} {culprits}: {found}",
            flush=True,
        )
        if not is_right:
            print(f"       {case} {run.dir}")
    print(f"  the first finding names the cause and the ranks in {right} of {SINGLES + PAIRS}; the target is 95%")
    print(f"  the weaker of a pair is found in {seconds_found} of {PAIRS}, and {extras} runs get a finding too many")
    print(f"  {false_alarms} of {HEALTHY} healthy runs have a finding; the target is none")
    return right >= 0.95 * (SINGLES + PAIRS) and not false_alarms


def waiting_joules(folder: Path, rounds: int) -> bool:
    print("10/90 under Join, where a double of NVML draws one power while rank 0 trains and another while it waits")
    stage, draw, errors = Stage(folder), random.Random(SEED), []
    for _ in range(rounds):
        watts = [draw.uniform(250, 400), draw.uniform(80, 250)]
        plan = {
            "model": draw.choice(MODELS),
            "shares": [0.1, 0.9],
            "epochs": 4,
            "steps": draw.randrange(30, 70),
            "watts": watts,
        }
        run = stage.run(Case(plan, gpus=2, traits={"power-0": f"{time.time()} 0 {watts[0]}"}))
        truth = float((run.dir.with_name("driver") / "waited.txt").read_text())
        energy = ddpjobs.explain(run).energy
        assert energy
        (joined,) = (gpu for gpu in energy.by_gpu.values() if gpu.rank == 0)
        errors.append((joined.estimated_waiting_joules or 0) / truth - 1)
    print(f"  the joined rank's waiting joules are off by {spread(errors, '+.1%', '')}; the target is 5% at most")
    return max(map(abs, errors)) <= 0.05
