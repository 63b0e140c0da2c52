"""Run this on a login node. It trains uneven-mnist on two nodes, with three splits by three strategies.

python scripts/study_uneven.py --template my-site.toml -- --epochs 5
"""

import sys

import ddpjobs
from studies import Plan, last_metric, parser_for, run_study, seconds_since_split, show

SPLITS = ["50/50", "20/80", "10/90"]
STRATEGIES = ["join", "proportional", "rebalance"]


def figures(results: ddpjobs.Results) -> dict[str, float]:
    """With the first rank of each node."""
    row = {"seconds": seconds_since_split(results), "accuracy": last_metric(results, "accuracy")}
    for node, rank in enumerate(sorted(results.ranks.groupby("host")["rank"].min()), 1):
        for title, name in (("working", "working_seconds"), ("waiting", "waiting_seconds"), ("watts", "watts")):
            row[f"{title} {node}"] = last_metric(results, name, rank)
    return row


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--splits", nargs="+", default=SPLITS)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    options = parser.parse_args()
    plan: Plan = {
        (split, strategy): (["--split", split, "--strategy", strategy], {"nodes": 2})
        for split in options.splits
        for strategy in options.strategies
    }
    table, is_whole = run_study("uneven-mnist", plan, options, figures)
    show(table, ["split", "strategy"])
    return 0 if is_whole else 1


if __name__ == "__main__":
    sys.exit(main())
