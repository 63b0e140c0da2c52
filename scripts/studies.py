"""What the studies share: their options, a queue of runs, figures from a run's results, and the table."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

import ddpjobs

Plan = Mapping[tuple[object, ...], tuple[list[object], dict[str, Any]]]
"""For each row of the table, by its labels: the job's arguments, and template keys."""


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--template", help="a job template with your partition, account, GPUs and time limit")
    parser.add_argument("--dir", type=Path, help="the folder for the runs (default: a new one under ./runs)")
    parser.add_argument(
        "--at-once", action="store_true", help="submit all runs at once, which may disturb their timings"
    )
    parser.add_argument("args", nargs="*", metavar="-- ARGS", help="more arguments for each job")
    return parser


def run_study(
    job: str, plan: Plan, options: argparse.Namespace, figures: Callable[[ddpjobs.Results], dict[str, float]]
) -> tuple[pd.DataFrame, bool]:
    """Submits all the runs, and waits. Returns the figures of those that completed, and whether all did."""
    folder = options.dir or Path("runs", f"{job}-study-{time.strftime('%Y%m%d-%H%M%S')}")
    runs: dict[tuple[object, ...], ddpjobs.Run] = {}
    after: dict[str, Any] = {}
    try:
        for labels, (args, keys) in plan.items():
            where = folder / "-".join(map(str, labels)).replace("/", "-")
            run = ddpjobs.submit(job, [*options.args, *args], options.template, dir=where, **keys, **after)
            runs[labels], after = run, {} if options.at_once else {"dependency": f"afterany:{run.job_id}"}
    except ddpjobs.UsageError as error:
        for run in runs.values():
            run.cancel(now=True)
        print(error, file=sys.stderr)
        sys.exit(2)
    print(
        f"Submitted {len(runs)} runs. They keep running if you log out. See: ddpjobs status {folder}/*",
        flush=True,
    )
    for run in runs.values():
        print(f"{run.dir.name}: {run.wait()} {run.reason}".rstrip(), flush=True)
    rows = {labels: figures(run.results()) for labels, run in runs.items() if run.state == "completed"}
    return pd.DataFrame(rows).T, len(rows) == len(runs)


def show(table: pd.DataFrame, labels: list[str]) -> None:
    if len(table):
        table = table.dropna(axis="columns", how="all").rename_axis(labels)
        print("\n" + table.to_string(float_format=lambda value: f"{value:.4g}", na_rep="-"))


def last_metric(results: ddpjobs.Results, name: str, rank: int = 0) -> float:
    values = results.metrics.query("name == @name and rank == @rank")["value"]
    return float(values.iloc[-1]) if len(values) else math.nan


def seconds_since_split(results: ddpjobs.Results) -> float:
    """For uneven-mnist: from when each rank holds its part until the last step has ended, so with the move."""
    split, steps = results.spans.query("name == 'split'"), results.steps
    return float((steps["start"] + steps["seconds"]).max() - (split["start"] + split["seconds"]).min())


def _warm_steps(results: ddpjobs.Results) -> pd.DataFrame:
    steps = results.steps
    return steps[steps["step"] >= min(1, steps["step"].max())]


def samples_per_second(results: ddpjobs.Results) -> float:
    steps = _warm_steps(results)
    return float(steps["samples"].sum() / steps.groupby("step")["seconds"].mean().sum())


def exchange_share(results: ddpjobs.Results) -> float:
    """Of a step. The rank that comes last waits for no other, so the least `sync` is the exchange itself."""
    steps = _warm_steps(results).groupby("step")
    return float(steps["sync"].min().sum() / steps["seconds"].mean().sum())
