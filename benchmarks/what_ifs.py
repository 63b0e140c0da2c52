"""Each what-if beside a real rerun with that change.

The runs have two ranks and planted_job.py's four models, with 2 to 6 MB of gradients on links of 280 to 700 Mbit/s,
2 to 8 accumulated batches, and 2 to 6 workers. The predictions were tuned on other seeds. Two cores cannot show
CPU-bound workers scaling, so `workers` and `samplers` use loading that waits. `nodes` is the least certain, because
both nodes share one machine.
"""

import random
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import ddpjobs
from benchmarks.causes import SEED
from benchmarks.common import is_on_the_cluster, spread
from benchmarks.remedies import LANGUAGE_MODEL, on_two_nodes, throttled
from benchmarks.stage import MODELS, Case, Stage
from studies import samples_per_second

RERUNS = 10
SERVICE_MS = 11
LATENCY_MS = {2: 9, 4: 31}
"""For graphsage, by the plateau that it plants: a batch then takes so many times what its server does."""


class Trial(NamedTuple):
    predicted: float
    low: float
    high: float
    real: float


class Trials:
    def __init__(self) -> None:
        self.by_name: dict[str, list[Trial]] = defaultdict(list)

    def add(self, name: str, before: ddpjobs.Results, change: str, after: ddpjobs.Results) -> None:
        answer = ddpjobs.explain(before, change.split()).what_if
        assert answer
        real = samples_per_second(after) / samples_per_second(before)
        self.by_name[name].append(Trial(answer.speedup, answer.low, answer.high, real))
        miss = "" if answer.low <= real <= answer.high else f" MISS {before.path}"
        print(
            f"  {change:<18} {answer.speedup:.2f} ({answer.low:.2f} to {answer.high:.2f}), rerun {real:.2f}{miss}",
            flush=True,
        )

    def judge(self) -> bool:
        print("  what-if: median error, worst error, reruns inside the interval, median half-width, real speed-ups")
        met = []
        for name, trials in self.by_name.items():
            errors = [abs(trial.predicted / trial.real - 1) for trial in trials]
            covered = sum(trial.low <= trial.real <= trial.high for trial in trials)
            width = statistics.median((trial.high - trial.low) / 2 / trial.predicted for trial in trials)
            print(
                f"  {name:<11} {statistics.median(errors):5.1%} {max(errors):6.1%} {covered:3} of {len(trials)}"
                f" {width:6.1%}  {spread([trial.real for trial in trials], unit='')}"
            )
            met.append(statistics.median(errors) <= 0.1 and covered >= 0.8 * len(trials) and width < 0.2)
        return all(met)


def what_ifs(folder: Path, rounds: int) -> bool:
    print(f"each what-if but nodes beside {RERUNS} reruns, from the seed {SEED}")
    if not is_on_the_cluster():
        return False
    stage, draw, trials = Stage(folder), random.Random(SEED), Trials()
    plateaus = []
    for number in range(RERUNS):
        model, plateau = MODELS[number % len(MODELS)], (2, 4)[number // 2 % 2]
        _on_a_slow_link(stage, draw, trials, model, number)
        _without_stragglers(stage, draw, trials, model)
        plateaus.append(_with_workers(stage, draw, trials, model, plateau) == plateau)
        plateaus.append(_with_samplers(stage, draw, trials, plateau) == plateau)
    print(
        f"  the plateau is named right in {sum(plateaus[::2])} and {sum(plateaus[1::2])} of {RERUNS}: workers, samplers"
    )
    return trials.judge()


def _changed(stage: Stage, case: Case, **plan: object) -> ddpjobs.Results:
    return stage.run(replace(case, plan=case.plan | plan)).results()


def _slow_case(draw: random.Random, model: str) -> Case:
    plan = {"model": model, "seed": draw.randrange(10**6), "ballast": draw.randrange(500_000, 1_500_000), "epochs": 1}
    return Case(plan | {"steps": 32}, nodes=2, megabits=draw.choice([280, 400, 560]))


def fewer_nodes(folder: Path, rounds: int) -> bool:
    """The model of a rank that is left alone was set on the seed 1."""
    print(f"nodes=1 beside {RERUNS} reruns, from the seed {SEED + 1}")
    if not is_on_the_cluster():
        return False
    stage, draw, trials = Stage(folder), random.Random(SEED + 1), Trials()
    for number in range(RERUNS):
        slow = stage.run(case := _slow_case(draw, MODELS[number % len(MODELS)])).results()
        trials.add("nodes", slow, "nodes=1", _changed(stage, replace(case, nodes=1, ranks=1), steps=96))
    return trials.judge()


def _on_a_slow_link(stage: Stage, draw: random.Random, trials: Trials, model: str, number: int) -> None:
    case = _slow_case(draw, model)
    slow = stage.run(case).results()
    if number % 2:  # From the free link to the slow one, and from the slow one to another.
        free = stage.run(replace(case, megabits=0, plan=case.plan | {"steps": 80})).results()
        trials.add("bandwidth", free, f"bandwidth={case.megabits}Mbit", slow)
    else:
        rate = round(case.megabits * draw.choice([0.5, 1.75]))
        trials.add("bandwidth", slow, f"bandwidth={rate}Mbit", stage.run(replace(case, megabits=rate)).results())
    trials.add("compress", slow, "compress=fp16", _changed(stage, case, compress=True))
    passes = draw.choice([2, 4, 8])
    trials.add("accumulate", slow, f"accumulate={passes}", _changed(stage, case, accumulate=passes, steps=96))


def _without_stragglers(stage: Stage, draw: random.Random, trials: Trials, model: str) -> None:
    plan = {"model": model, "culprit": draw.randrange(2), "every": draw.choice([1, 5]), "epochs": 1, "steps": 80}
    case = Case(plan | {"phase": draw.choice(["forward", "backward", "other"])}, nodes=draw.choice([1, 2]))
    late = _changed(stage, case, delay=stage.pace(model) * draw.uniform(0.5, 2))
    trials.add("stragglers", late, "stragglers=none", _changed(stage, case))


def _plateau(results: ddpjobs.Results) -> int | None:
    return next((f.figures.get("plateau") for f in ddpjobs.explain(results).findings if f.cause == "slow-input"), None)


def _with_workers(stage: Stage, draw: random.Random, trials: Trials, model: str, plateau: int) -> int | None:
    """A batch takes a little less than `plateau` steps to arrive."""
    case = Case({"model": model, "epochs": 1, "load": stage.pace(model) * (plateau - 0.3)})
    before, workers = _changed(stage, case, workers=draw.choice([0, 1]), steps=40), draw.choice([2, 3, 4, 6])
    trials.add("workers", before, f"workers={workers}", _changed(stage, case, workers=workers, steps=100))
    return _plateau(before)


def _with_samplers(stage: Stage, draw: random.Random, trials: Trials, plateau: int) -> int | None:
    args = ["--batch", 20, "--epochs", 1, "--service", SERVICE_MS, "--latency", LATENCY_MS[plateau]]
    before, samplers = (
        on_two_nodes(stage.folder, "graphsage", [*args, "--samplers", 1, "--max-steps", 40]),
        draw.choice([2, 3, 4, 6]),
    )
    after = on_two_nodes(stage.folder, "graphsage", [*args, "--samplers", samplers])
    trials.add("samplers", before, f"samplers={samplers}", after)
    return _plateau(before)


def graphsage(folder: Path, rounds: int) -> bool:
    print("graphsage on two nodes: the share of the run that the accounts leave to `other`")
    if not is_on_the_cluster():
        return False
    far = ["--batch", 20, "--epochs", 1, "--service", SERVICE_MS, "--latency", LATENCY_MS[2]]
    shares = []
    for name, args in (("the defaults", []), ("a far store", far)):
        runs = [ddpjobs.explain(on_two_nodes(folder, "graphsage", args)) for _ in range(min(rounds, 3))]
        shares += (own := [run.time.other / run.wall_seconds for run in runs])
        later = [run.time.other / (run.wall_seconds - run.time.startup) for run in runs]
        print(f"  {name}: {spread(own, '.1%', '')}, and without the start-up {spread(later, '.1%', '')}")
    return max(shares) < 0.05


def one_node(folder: Path, rounds: int) -> bool:
    print("lm-finetune --small on two nodes at 200 Mbit/s: what explain says of one node and of its remedies")
    if not is_on_the_cluster():
        return False
    trials, said = Trials(), []
    with throttled(200):
        for seed in range(min(rounds, 3)):
            args = [*LANGUAGE_MODEL, "--seed", seed, "--max-steps", 12]
            slow = on_two_nodes(folder, "lm-finetune", args)
            said.append(any(f.figures.get("one_node_is_faster") for f in ddpjobs.explain(slow).findings[:1]))
            trials.add("nodes", slow, "nodes=1", on_two_nodes(folder, "lm-finetune", args, nodes=1))
            trials.add(
                "compress", slow, "compress=fp16", on_two_nodes(folder, "lm-finetune", [*args, "--compress", "fp16"])
            )
    trials.judge()
    agreed = [trial.real > 1 for trial in trials.by_name["nodes"]]
    print(f"  it says that one node would be faster in {sum(said)} of {len(said)}, and {sum(agreed)} reruns agree")
    return all(said) and all(agreed)
