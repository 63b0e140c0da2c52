"""slow-network: the exchange of gradients is bound by the link."""

from ddpjobs.analysis.findings.fixes import remedy
from ddpjobs.analysis.model.allreduce import AllReduceModel, find_link
from ddpjobs.analysis.model.run_data import NotCheckable, RunData
from ddpjobs.analysis.model.stragglers import has_uneven_shares
from ddpjobs.analysis.model.thresholds import recurs
from ddpjobs.analysis.model.types import Figures, Finding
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


def slow_network(record: RunData) -> Finding | None:
    record.needs_peers()
    steps, link = record.steps, None
    with suppress_and_log(NotCheckable):
        link = record.once(find_link)
    exchange, nodes = float(steps.network.mean()), len(record.hosts)
    is_borne_out = not link or link.promised >= BORNE_OUT * exchange
    if nodes == 1 and link and link.wire_bytes / link.probed < BORNE_OUT * exchange:
        return None
    if not recurs(steps.network, steps, MIN_SHARE if is_borne_out and nodes != 1 else MIN_DOUBTFUL_SHARE):
        return None

    transport = units.listed(record.transports) or "a transport that is not on record"
    evidence = (
        f"Exchanging gradients takes {units.seconds(exchange)} of each {units.seconds(steps.mean)} step"
        f" ({units.share(exchange / steps.mean)}), beyond what the backward pass hides."
        f" {_traffic(link, transport, is_borne_out)}"
    )
    passes = int(record.habit("passes") or 1)
    accumulate = passes if (record.habit("exchanges") or 1) >= passes > 1 else ACCUMULATE * passes
    gains = {
        "compress": None if link and link.is_compressed else speedup_if(record, Changes(compress="fp16")),
        "one_node": speedup_if(record, Changes(nodes=1)) if nodes > 1 and not has_uneven_shares(record) else None,
        "accumulate": speedup_if(record, Changes(accumulate=accumulate)),
    }
    figures: Figures = {"network_seconds": exchange, "transport": ", ".join(record.transports) or None}
    figures["borne_out"] = is_borne_out and nodes != 1
    if link:
        figures |= {"gradient_bytes": int(link.gradient_bytes), "bandwidth": link.probed, "latency": link.latency}
    if alone := gains["one_node"]:
        evidence += f" One node would be {'faster' if alone > 1 else 'slower'}: {units.times(alone)} the speed."
        figures |= {"one_node_is_faster": alone > 1}
    fixes = {
        "compress": remedy(record, "compress"),
        "one_node": "-N 1",
        "accumulate": remedy(record, "accumulate", accumulate),
    }
    # `accumulate` gains most as a rule, but it changes the batch, so it comes last.
    helpful = {name: gain for name, gain in gains.items() if gain and gain >= WORTH_IT}
    first, *others = sorted(helpful, key=lambda name: (name == "accumulate", -helpful[name])) or ["accumulate"]
    fix = fixes[first] + "".join(f". Or {fixes[name]} ({units.times(helpful[name])})" for name in others)
    if any("Socket" in name for name in record.transports):
        fix += ". If the nodes have InfiniBand or EFA, NCCL has not found it: check NCCL_IB_HCA and the site's plugin"
    return Finding(
        cause="slow-network",
        ranks=list(range(steps.ranks)),
        lost_seconds=steps.over_the_run(exchange),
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
        f"{text} That accounts for only {units.seconds(link.promised)}: the link has become slower or is shared,"
        " or the script has collectives of its own."
    )
