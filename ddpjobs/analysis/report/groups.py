"""Groups ranks into lanes when there are too many for a lane each."""

from itertools import pairwise

import numpy as np

from ddpjobs.analysis.report.charts import Lane
from ddpjobs.store.results import Results

MAX_SINGLE = 16
GROUPS = 8


def grouped(count: int, singled_out: list[int], most_single: int = MAX_SINGLE, groups: int = GROUPS) -> list[range]:
    if count <= most_single:
        return [range(number, number + 1) for number in range(count)]
    cuts = set(np.linspace(0, count, groups + 1).round().astype(int).tolist())
    cuts |= {cut for number in singled_out if 0 <= number < count for cut in (number, number + 1)}
    return [range(*ends) for ends in pairwise(sorted(cuts))]


def named(ranks: range) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]}\N{EN DASH}{ranks[-1]}"


def rank_lanes(results: Results, groups: list[range]) -> list[Lane]:
    """Labels the groups. If the job had several hosts, adds those of each rank's last attempt."""
    places = results.ranks[results.ranks["host"] != ""]
    host_of = dict(zip(places["rank"], places["host"], strict=True))
    if len(set(host_of.values())) < 2:
        return [Lane(named(ranks)) for ranks in groups]
    hosts = ({host_of[rank] for rank in ranks if rank in host_of} for ranks in groups)
    return [
        Lane(named(ranks), f"{len(own)} hosts" if len(own) > 1 else "".join(own))
        for ranks, own in zip(groups, hosts, strict=True)
    ]
