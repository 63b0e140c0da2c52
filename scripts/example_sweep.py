"""Sweeps a job from the login node, and lists the best runs. Copy it, and put in your own script, grid and metric.

    python scripts/example_sweep.py --template my-site.toml           # a Slurm job array
    python scripts/example_sweep.py --template my-site.toml --pack    # one allocation, with a run on each GPU
    python scripts/example_sweep.py --local -- --epochs 1             # on this machine

It exits with 1 if a run did not finish.
"""

import argparse
import math
import sys

import pandas as pd

import ddpjobs

SCRIPT = "gpu-neighbours"
GRID = {"lr": ["0.001", "0.003", "0.01"], "hidden": ["64", "256"]}
METRIC, LOWER_IS_BETTER, SHOWN = "held_out_loss", True, 10


def figures(run: ddpjobs.Run) -> dict[str, object]:
    results = run.results()
    values = results.metrics.query("name == @METRIC and rank == 0")["value"]
    last = values.iloc[-1] if len(values) else math.nan
    return {**run.grid, METRIC: last, "ms a step": 1000 * results.steps["seconds"].mean(), "run": run.dir.name}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, values in GRID.items():
        parser.add_argument(f"--{name}", dest=name, nargs="+", default=values, help=f"default: {' '.join(values)}")
    parser.add_argument("--template", help="a job template with your partition, account, GPUs and time limit")
    parser.add_argument("--dir", help="the sweep's folder (default: a new one under ./runs)")
    parser.add_argument("--pack", action="store_true", help="share one allocation")
    parser.add_argument("--local", action="store_true", help="share this machine")
    parser.add_argument("args", nargs="*", metavar="-- ARGS", help="more arguments for each run")
    options = parser.parse_args()

    grid = {name: getattr(options, name) for name in GRID}
    where = {"pack": options.pack, "local": options.local, "dir": options.dir}
    try:
        sweep = ddpjobs.sweep(SCRIPT, grid, options.args, options.template, wait=False, **where)
    except ddpjobs.UsageError as error:
        parser.exit(2, f"{error}\n")
    print(
        f"Started {len(sweep.runs)} runs. They keep running if you log out. See: ddpjobs status {sweep.dir}",
        flush=True,
    )
    sweep.wait()

    done = [run for run in sweep.runs if run.state in ("completed", "stopped")]
    if done:
        table = pd.DataFrame(map(figures, done)).sort_values(METRIC, ascending=LOWER_IS_BETTER)  # NaN comes last.
        print(table.head(SHOWN).to_string(index=False, float_format="{:.4g}".format))
    if others := [run for run in sweep.runs if run not in done]:
        for run in others:
            print(f"{run.dir.name}: {run.state}, {run.reason}")
        print(f"To run these again: ddpjobs resume {sweep.dir}")
    return 1 if others else 0


if __name__ == "__main__":
    sys.exit(main())
