"""Runs the benchmarks, or those that are named. It exits with 1 if a target is missed.

Run it alone, on an idle machine, through scripts/benchmark, which sets up what they need.
"""

import argparse
import os
import platform
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks import (
    causes,
    crowd,
    exactness,
    exporting,
    goodput,
    instructions,
    launching,
    limits,
    long_log,
    loops,
    neighbours,
    packing,
    reactions,
    remedies,
    saving,
    scale,
    traces,
    unchanged_limits,
    watching,
    what_ifs,
)
from benchmarks.time_to_loss import timing

BENCHMARKS = {
    "start-up": launching.start_up,
    "status": launching.status,
    "kill": launching.loss_at_a_kill,
    "limit": limits.use_of_the_limit,
    "long-save": limits.long_save,
    "unchanged-limit": unchanged_limits.unchanged_scripts,
    "crash": reactions.crash,
    "stop": reactions.stop_request,
    "vote": reactions.vote,
    "exact": exactness.exact_resume,
    "save": saving.save,
    "goodput": goodput.goodput,
    "tracked-step": saving.tracked_step,
    "overhead": watching.overhead,
    "empty-step": watching.empty_step,
    "instructions": instructions.instructions,
    "memory": watching.memory,
    "rebalance": remedies.rebalance,
    "slow-link": remedies.slow_link,
    "time-to-loss": timing.time_to_loss,
    "sync-every-what-if": timing.sync_every_what_if,
    "job-loop": loops.job_loop,
    "job-and-watching": loops.job_and_watching,
    "causes": causes.causes,
    "packing": packing.packing,
    "neighbours": neighbours.neighbours,
    "waiting-joules": causes.waiting_joules,
    "what-ifs": what_ifs.what_ifs,
    "fewer-nodes": what_ifs.fewer_nodes,
    "graphsage": what_ifs.graphsage,
    "one-node": what_ifs.one_node,
    "scale": scale.scale,
    "crowd": crowd.crowd,
    "export": exporting.export,
    "traces": traces.traces,
    "log": long_log.long_log,
}


def is_met(name: str, folder: Path, rounds: int) -> bool:
    """One that breaks must not cost the hours of the others."""
    try:
        return BENCHMARKS[name](folder, rounds)
    except Exception:
        traceback.print_exc()
        return False


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the runs there, to look into a miss")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}. Choose from: {', '.join(BENCHMARKS)}")
    print(f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}; medians, with the range")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.keep or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        missed = [name for name in options.names or BENCHMARKS if not is_met(name, folder, options.rounds)]
    print(f"Missed or not run: {', '.join(missed)}" if missed else "Every target is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
