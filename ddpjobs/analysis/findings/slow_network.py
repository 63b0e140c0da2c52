"""slow-network: the exchange of gradients is bound by the link."""

from ddpjobs.analysis.findings.fixes import fix_for
from ddpjobs.analysis.model.allreduce import AllReduceModel, fit_allreduce
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.stragglers import has_uneven_shards
from ddpjobs.analysis.model.thresholds import recurs
from ddpjobs.analysis.model.types import Figures, Finding, NotCheckable
from ddpjobs.analysis.what_if.parse import Changes
from ddpjobs.analysis.what_if.simulate import speedup_if
from ddpjobs.util import units
from ddpjobs.util.log import suppress_and_log

MIN_SHARE = 0.2
MIN_DOUBTFUL_SHARE = 0.35
"""On one node, or where the probe promised a much shorter exchange: the least `sync` may be a wait for a core."""
BORNE_OUT = 0.5
WORTH_IT = 1.05
ACCUMULATE = 4


def slow_network(run: RunData) -> Finding | None:
    run.require_multiple_ranks()
    steps, link = run.steps, None
    with suppress_and_log(NotCheckable):
        link = run.once(fit_allreduce)
    exchange, nodes = float(steps.network.mean()), len(run.hosts)
    is_borne_out = not link or link.expected_seconds >= BORNE_OUT * exchange
    if nodes == 1 and link and link.wire_bytes / link.probed < BORNE_OUT * exchange:
        return None
    if not recurs(steps.network, steps, MIN_SHARE if is_borne_out and nodes != 1 else MIN_DOUBTFUL_SHARE):
        return None

    transport = units.listed(run.transports) or "a transport that is not on record"
    evidence = (
        f"Exchanging gradients takes {units.seconds(exchange)} of each {units.seconds(steps.mean)} step"
        f" ({units.share(exchange / steps.mean)}), beyond what the backward pass hides."
        f" {_traffic(link, transport, is_borne_out)}"
    )
    passes = int(run.usual("passes") or 1)
    accumulate = passes if (run.usual("exchanges") or 1) >= passes > 1 else ACCUMULATE * passes
    gains = {
        "compress": None if link and link.is_compressed else speedup_if(run, Changes(compress="fp16")),
        "one_node": speedup_if(run, Changes(nodes=1)) if nodes > 1 and not has_uneven_shards(run) else None,
        "accumulate": speedup_if(run, Changes(accumulate=accumulate)),
    }
    figures: Figures = {"network_seconds": exchange, "transport": ", ".join(run.transports) or None}
    figures["borne_out"] = is_borne_out and nodes != 1
    if link:
        figures |= {"gradient_bytes": int(link.gradient_bytes), "bandwidth": link.probed, "latency": link.latency}
    if alone := gains["one_node"]:
        evidence += f" One node would be {'faster' if alone > 1 else 'slower'}: {units.times(alone)} the speed."
        figures |= {"one_node_is_faster": alone > 1}
    fixes = {
        "compress": fix_for(run, "compress"),
        "one_node": "-N 1",
        "accumulate": fix_for(run, "accumulate", accumulate),
    }
    # `accumulate` gains most as a rule, but it changes the batch, so it comes last.
    helpful = {name: gain for name, gain in gains.items() if gain and gain >= WORTH_IT}
    first, *others = sorted(helpful, key=lambda name: (name == "accumulate", -helpful[name])) or ["accumulate"]
    fix = fixes[first] + "".join(f". Or {fixes[name]} ({units.times(helpful[name])})" for name in others)
    if any("Socket" in name for name in run.transports):
        fix += ". If the nodes have InfiniBand or EFA, NCCL has not found it: check NCCL_IB_HCA and the site's plugin"
    return Finding(
        cause="slow-network",
        ranks=list(range(steps.ranks)),
        lost_seconds=steps.run_total(exchange),
        evidence=evidence,
        fix=fix,
        figures=figures | {f"speedup_{name}": gain for name, gain in gains.items() if gain},
        predicted_speedup=gains[first],
    )


def _traffic(link: AllReduceModel | None, transport: str, is_borne_out: bool) -> str:
    if not link:
        return f"They travel over {transport}."
    text = f"{units.size(link.gradient_bytes)} travel over {transport}, which the probe measured at"
    text += f" {units.bit_rate(link.probed)} and {units.seconds(link.latency)} a message."
    if is_borne_out:
        return text
    return (
        f"{text} That accounts for only {units.seconds(link.expected_seconds)}: the link has become slower or is shared,"
        " or the script has collectives of its own."
    )
