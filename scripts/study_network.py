"""Run this on a login node. It runs lm-finetune on one node and on two, with and without each remedy for a slow link.

python scripts/study_network.py --template my-site.toml -- --text corpus.txt
"""

import sys

import ddpjobs
from studies import Plan, exchange_share, last_metric, parser_for, run_study, samples_per_second, show

COMPRESS, ACCUMULATE = ["--compress", "fp16"], ["--accumulate", "4"]
REMEDIES = {"none": [], "compress": COMPRESS, "accumulate": ACCUMULATE, "both": COMPRESS + ACCUMULATE}


def figures(results: ddpjobs.Results) -> dict[str, float]:
    """More nodes and `accumulate` both grow the batch, so the loss belongs beside the speed."""
    batches = results.steps.groupby("step")["samples"].sum()
    return {
        "batch": batches.max(),
        "steps": len(batches),
        "samples/s": samples_per_second(results),
        "exchange %": round(100 * exchange_share(results)),
        "held-out loss": last_metric(results, "held_out_loss"),
    }


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--nodes", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--remedies", nargs="+", choices=list(REMEDIES), default=list(REMEDIES))
    options = parser.parse_args()
    plan: Plan = {
        (nodes, remedy): ([*REMEDIES[remedy]], {"nodes": nodes, "checkpoint_every": "never"})
        for nodes in options.nodes
        for remedy in options.remedies
    }
    table, is_whole = run_study("lm-finetune", plan, options, figures)
    if len(table):
        table["speed-up"] = table["samples/s"] / table["samples/s"].iloc[0]
    show(table, ["nodes", "remedy"])
    return 0 if is_whole else 1


if __name__ == "__main__":
    sys.exit(main())
