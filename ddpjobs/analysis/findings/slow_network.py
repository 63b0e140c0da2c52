"""slow-network: the link between the ranks limits their exchange of gradients, or of FSDP's and ZeRO's weights."""

from ddpjobs.analysis.findings.fixes import fix_for
from ddpjobs.analysis.model import overlap
from ddpjobs.analysis.model.allreduce import AllReduceModel
from ddpjobs.analysis.model.local_sgd import uses_local_sgd
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.stragglers import has_uneven_shards
from ddpjobs.analysis.model.types import Figures, Finding, NotCheckable
from ddpjobs.analysis.what_if.fsdp import FsdpModel
from ddpjobs.analysis.what_if.simulate import speedup_if
from ddpjobs.util import units
from ddpjobs.util.log import suppress_and_log

MIN_SHARE = 0.2
"""Of a step."""
MIN_DOUBTFUL_SHARE = 0.35
"""On one node, or if the probe does not confirm a slow link, where the smallest `sync` may be a wait for a core."""
MIN_CONFIRMED = 0.5
"""The probe confirms a slow link if it accounts for this share of the all-reduce's time."""
ALL_GRADIENTS = 0.9
"""Above this share of the network time, the other collectives are not mentioned."""
MOSTLY_GRADIENTS = 0.5
MIN_SPEEDUP = 1.05
"""For a fix to be suggested."""
ACCUMULATE = 4
SYNC_EVERY = 32
LOCAL_SGD_MARGIN = 1.5
"""Local SGD changes the training, so it comes first only if it is this many times as fast as the other fixes."""
_LESS_OFTEN = (
    "Share the weights less often (changes the training): double sync_every, or the period of PyTorch's averager"
)
_EFFECTS = {
    "compress": "changes the training only by rounding",
    "one_node": "changes the training if the global batch shrinks",
    "accumulate": "changes the training, since the batch grows",
    "sync_every": "changes the training, so check the loss",
    "reshard": "does not change the training",
    "plain_optimizer": "does not change the training",
    "hybrid": "does not change the training",
    "larger_batch": "changes the training",
}


def slow_network(run: RunData) -> Finding | None:
    run.require_multiple_ranks()
    steps, strategy, link = run.steps, overlap.strategy(run), None
    if not steps.often_lose(steps.network, MIN_SHARE):
        return None
    with suppress_and_log(NotCheckable):
        link = run.once(AllReduceModel)
    exchange, nodes = float(steps.network.mean()), len(run.hosts)
    gradients = exchange * overlap.gradient_share(run)
    is_confirmed = not link or link.expected_seconds >= MIN_CONFIRMED * gradients
    if nodes == 1 and link and link.wire_bytes / link.probed < MIN_CONFIRMED * gradients:
        return None
    if (not is_confirmed or nodes == 1) and not steps.often_lose(steps.network, MIN_DOUBTFUL_SHARE):
        return None

    evidence = _describe_time(run, exchange, gradients) + _describe_link(run, link, is_confirmed=is_confirmed)
    figures: Figures = {"network_seconds": exchange, "transport": ", ".join(run.transports) or None}
    figures |= {"strategy": strategy, "borne_out": is_confirmed and nodes != 1}
    if link:
        figures |= {"gradient_bytes": int(link.gradient_bytes), "bandwidth": link.probed, "latency": link.latency}
    remedies = _remedies(run, link)
    if one_node := remedies["one_node"][1]:
        evidence += f" One node would train {units.times(one_node)} as fast."
        figures |= {"one_node_is_faster": one_node > 1}

    # `accumulate` usually gains most, but it changes the batch size, so it comes last.
    helpful = {name: (fix, gain) for name, (fix, gain) in remedies.items() if gain and gain >= MIN_SPEEDUP}
    margins = {"sync_every": LOCAL_SGD_MARGIN}
    if ranked := sorted(helpful, key=lambda name: (name == "accumulate", -helpful[name][1] / margins.get(name, 1))):
        (fix, speedup), *others = (helpful[name] for name in ranked)
        fix += "".join(f". Or ({units.times(gain)}) {units.clause(other)}" for other, gain in others)
    elif strategy in overlap.FSDP:
        fix, speedup = _fix(run, "larger_batch"), None
        if remedies["reshard"][1] is None:
            fix += f". Or {units.clause(remedies['reshard'][0])}"
    elif uses_local_sgd(run):
        fix, speedup = _LESS_OFTEN, None
    elif gradients < MOSTLY_GRADIENTS * exchange and strategy != "ZeRO":
        fix, speedup = "Put the ranks that share those other collectives on one node, or send less data in them", None
    else:
        fix, speedup = remedies["accumulate"]
    if strategy in overlap.FSDP and nodes > 1:
        fix += f". If the model fits on one node, {units.clause(_fix(run, 'hybrid'))}"
    if any("Socket" in name for name in run.transports):
        fix += (
            ". If the nodes have InfiniBand or EFA, NCCL is not using it: check NCCL_IB_HCA and NCCL's network plugin"
        )
    return Finding(
        ranks=list(range(steps.ranks)),
        lost_seconds=steps.run_total(exchange),
        evidence=evidence,
        fix=fix,
        figures=figures | {f"speedup_{name}": gain for name, (_, gain) in remedies.items() if gain},
        predicted_speedup=speedup,
    )


def _describe_time(run: RunData, exchange: float, gradients: float) -> str:
    strategy, part = overlap.strategy(run), units.part_of_step(exchange, run.steps.mean)
    if strategy in overlap.FSDP:
        text = f"Waiting for {strategy}'s all-gathers and reduce-scatters takes {part}."
        with suppress_and_log(NotCheckable):
            sent = run.once(FsdpModel)
            text += f" Each step gathers {units.size(sent.weight_bytes)} of weights, and scatters"
            text += f" {units.size(sent.gradient_bytes)} of gradients."
        return text
    if uses_local_sgd(run):
        return f"Communication, such as sharing the weights between nodes, takes {part}."
    if gradients >= ALL_GRADIENTS * exchange:
        return f"Averaging gradients takes {part}."
    rest = "ZeRO's broadcast of the updated weights" if strategy == "ZeRO" else "other collectives"
    return (
        f"Communication takes {part}: {units.seconds(gradients)} for averaging gradients, and"
        f" {units.seconds(exchange - gradients)} for {rest}."
    )


def _describe_link(run: RunData, link: AllReduceModel | None, *, is_confirmed: bool) -> str:
    if not link:
        return f" The transport is {units.listed(run.transports)}." if run.transports else ""
    text = f" The gradients are {units.size(link.gradient_bytes)} per step, and the link"
    text += f" ({units.listed(run.transports)})" if run.transports else ""
    text += f" was measured at {units.bit_rate(link.probed)}, with {units.seconds(link.latency)} latency."
    if not is_confirmed:
        text += f" That explains only {units.seconds(link.expected_seconds)}, so the link is shared or has"
        text += " slowed down, or the script runs other collectives."
    return text


def _fix(run: RunData, kind: str, value: object = "") -> str:
    goal, colon, how = fix_for(run, kind, value).partition(": ")
    return f"{goal} ({_EFFECTS[kind]}){colon}{how}"


def _remedies(run: RunData, link: AllReduceModel | None) -> dict[str, tuple[str, float | None]]:
    """Each fix with its speed-up, which is None if it cannot be predicted or does not apply."""
    passes, strategy = int(run.usual("passes") or 1), overlap.strategy(run)
    accumulate = passes if (run.usual("exchanges") or 1) >= passes > 1 else ACCUMULATE * passes
    # On fewer nodes, each GPU would have to hold a larger shard.
    may_shrink = len(run.hosts) > 1 and strategy == "DDP" and not has_uneven_shards(run)
    may_compress = not (link and link.is_compressed)
    may_accumulate = strategy in (*overlap.FSDP, "ZeRO") or overlap.gradient_share(run) > 1 - ALL_GRADIENTS
    remedies = {
        "compress": (_fix(run, "compress"), speedup_if(run, compress="fp16") if may_compress else None),
        "one_node": (
            f"Run on one node ({_EFFECTS['one_node']}): -N 1",
            speedup_if(run, nodes=1) if may_shrink else None,
        ),
        "accumulate": (
            _fix(run, "accumulate", accumulate),
            speedup_if(run, accumulate=accumulate) if may_accumulate else None,
        ),
    }
    if not run.framework and (gain := speedup_if(run, sync_every=SYNC_EVERY, compress="fp16")):
        remedies["sync_every"] = _fix(run, "sync_every", SYNC_EVERY), gain
    if strategy in overlap.FSDP:
        remedies["reshard"] = _fix(run, "reshard"), speedup_if(run, reshard="false")
    if strategy == "ZeRO" and (share := run.once(overlap.network_share, "optimizer_sync")):
        steps = run.steps  # Each rank would update all weights, and not only its share.
        gain = share * steps.network.mean() - steps["optimizer"].mean() * (steps.ranks - 1)
        remedies["plain_optimizer"] = _fix(run, "plain_optimizer"), run.speedup(float(gain))
    return remedies
