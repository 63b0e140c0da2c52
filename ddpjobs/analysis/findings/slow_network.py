"""slow-network: the link between the ranks limits the all-reduce of the gradients."""

from ddpjobs.analysis.findings.fixes import fix_for
from ddpjobs.analysis.model.allreduce import AllReduceModel
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.stragglers import has_uneven_shards
from ddpjobs.analysis.model.types import Figures, Finding, NotCheckable
from ddpjobs.analysis.what_if.simulate import speedup_if
from ddpjobs.util import units
from ddpjobs.util.log import suppress_and_log

MIN_SHARE = 0.2
"""Of a step."""
MIN_DOUBTFUL_SHARE = 0.35
"""On one node, or if the probe does not confirm a slow link, where the smallest `sync` may be a wait for a core."""
MIN_CONFIRMED = 0.5
"""The probe confirms a slow link if it accounts for this share of the all-reduce's time."""
MIN_SPEEDUP = 1.05
"""For a fix to be suggested."""
ACCUMULATE = 4


def slow_network(run: RunData) -> Finding | None:
    run.require_multiple_ranks()
    steps, link = run.steps, None
    with suppress_and_log(NotCheckable):
        link = run.once(AllReduceModel)
    exchange, nodes = float(steps.network.mean()), len(run.hosts)
    is_confirmed = not link or link.expected_seconds >= MIN_CONFIRMED * exchange
    if nodes == 1 and link and link.wire_bytes / link.probed < MIN_CONFIRMED * exchange:
        return None
    if not steps.often_lose(steps.network, MIN_SHARE if is_confirmed and nodes != 1 else MIN_DOUBTFUL_SHARE):
        return None

    evidence = f"Averaging gradients takes {units.part_of_step(exchange, steps.mean)}."
    if link:
        evidence += f" The gradients are {units.size(link.gradient_bytes)} per step, and the link"
        evidence += f" ({units.listed(run.transports)})" if run.transports else ""
        evidence += f" was measured at {units.bit_rate(link.probed)}, with {units.seconds(link.latency)} latency."
        if not is_confirmed:
            evidence += f" That explains only {units.seconds(link.expected_seconds)}, so the link is shared or has"
            evidence += " slowed down, or the script runs other collectives."
    elif run.transports:
        evidence += f" The transport is {units.listed(run.transports)}."
    passes = int(run.usual("passes") or 1)
    accumulate = passes if (run.usual("exchanges") or 1) >= passes > 1 else ACCUMULATE * passes
    gains = {
        "compress": None if link and link.is_compressed else speedup_if(run, compress="fp16"),
        "one_node": speedup_if(run, nodes=1) if nodes > 1 and not has_uneven_shards(run) else None,
        "accumulate": speedup_if(run, accumulate=accumulate),
    }
    figures: Figures = {"network_seconds": exchange, "transport": ", ".join(run.transports) or None}
    figures["borne_out"] = is_confirmed and nodes != 1
    if link:
        figures |= {"gradient_bytes": int(link.gradient_bytes), "bandwidth": link.probed, "latency": link.latency}
    if one_node := gains["one_node"]:
        evidence += f" One node would train {units.times(one_node)} as fast."
        figures |= {"one_node_is_faster": one_node > 1}
    fixes = {
        "compress": fix_for(run, "compress"),
        "one_node": "Run on one node: -N 1",
        "accumulate": fix_for(run, "accumulate", accumulate),
    }
    # `accumulate` usually gains most, but it changes the batch size, so it comes last.
    helpful = {name: gain for name, gain in gains.items() if gain and gain >= MIN_SPEEDUP}
    first, *others = sorted(helpful, key=lambda name: (name == "accumulate", -helpful[name])) or ["accumulate"]
    fix = fixes[first] + "".join(f". Or ({units.times(helpful[name])}) {units.clause(fixes[name])}" for name in others)
    if any("Socket" in name for name in run.transports):
        fix += (
            ". If the nodes have InfiniBand or EFA, NCCL is not using it: check NCCL_IB_HCA and NCCL's network plugin"
        )
    return Finding(
        ranks=list(range(steps.ranks)),
        lost_seconds=steps.run_total(exchange),
        evidence=evidence,
        fix=fix,
        figures=figures | {f"speedup_{name}": gain for name, gain in gains.items() if gain},
        predicted_speedup=gains[first],
    )
