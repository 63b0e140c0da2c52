"""Judges the transport and the bandwidth of an all-reduce."""

from collections.abc import Mapping

from ddpjobs.doctor.checks.interfaces import GLOO, NCCL, NO_IB, common, in_use
from ddpjobs.doctor.checks.result import ASK, Check, CheckStatus, named, rate, toml
from ddpjobs.store.doctor_records import Link, Node, RdmaPort, Records, Seat, Transport

FLOOR = 5e8
"""Bits a second between nodes: half of gigabit Ethernet, the slowest that clusters are built with."""
MIN_SHARE = 0.2
"""Of the rated speed."""
FASTEST_TCP = 1e10
"""Beyond this, a core and not the link bounds a TCP stream, so no more is expected of a faster one."""
MIN_LOCKED_BYTES = 1 << 30


def judge_transport(records: Records, variables: Mapping[str, str]) -> Check:
    transports, ports = records.all(Transport), records.all(RdmaPort)
    names = [name for transport in transports for name in transport.names]
    if transports[0].backend == "gloo":
        return Check("transport", CheckStatus.OK, "gloo over TCP sums correctly")
    if not names:
        return Check("transport", CheckStatus.NOT_CHECKED, "NCCL sums correctly, and its log names no transport")
    detail = f"NCCL over {named(names)} sums correctly"
    if "NET/Socket" not in names or not ports or len(records.all(Node)) == 1:
        return Check("transport", CheckStatus.OK, detail)
    detail += f", but leaves the RDMA ports unused: {named(port.name for port in ports)}"
    if variables.get(NO_IB, "0") != "0":
        return Check("transport", CheckStatus.WARNING, detail, "Let NCCL use them:", toml({NO_IB: "0"}, "env"))
    fix = f"NCCL needs libibverbs or the site's plugin. For the module to load in setup, {ASK}."
    return Check("transport", CheckStatus.WARNING, detail, fix)


def judge_broken_exchange(records: Records, variables: Mapping[str, str], trouble: str, name: str) -> Check:
    """The ranks had their places, and an all-reduce failed or hung."""
    detail, nodes = f"an all-reduce did not finish: {trouble}", records.all(Node)
    on_gpus = all(seat.device != "cpu" and not seat.fault for seat in records.all(Seat))
    limited = [node.node for node in nodes if node.locked_bytes is not None and node.locked_bytes < MIN_LOCKED_BYTES]
    if on_gpus and limited and records.all(RdmaPort):
        fix = f"RDMA needs locked memory, which is limited on {named(limited)}. Keep the login node's limit from them:"
        return Check(name, CheckStatus.FAILED, detail, fix, toml({"propagate": "NONE"}, "sbatch"))
    variable = NCCL if on_gpus else GLOO
    used = {interface.name for interface in in_use(variable, variables, records)}
    # Left to itself, NCCL may have taken any.
    untried = [name for name in common(records) if name not in used or (on_gpus and NCCL not in variables)]
    if untried and len(nodes) > 1:
        fix = f"A firewall may be in the way: {ASK}. Or try this interface:"
        return Check(name, CheckStatus.FAILED, detail, fix, toml({variable: untried[0]}, "env"))
    return Check(name, CheckStatus.FAILED, detail, f"Ranks must reach each other on any TCP port. With the log, {ASK}.")


def judge_bandwidth(link: Link, records: Records, variables: Mapping[str, str]) -> Check:
    speed, nodes = link.bits_per_second, records.all(Node)
    figures = {"bits_per_second": speed, "latency_seconds": link.latency}
    where = "between nodes" if len(nodes) > 1 else "inside the node"
    detail = f"an all-reduce carries {rate(speed)} {where}, with a latency of {link.latency * 1000:.2g} ms"
    if len(nodes) == 1:
        return Check("bandwidth", CheckStatus.OK, detail, figures=figures)

    transports = records.all(Transport)
    variable = NCCL if transports[0].backend == "nccl" else GLOO
    names = [name for transport in transports for name in transport.names]
    over_tcp = variable == GLOO or "NET/Socket" in names
    links: list[tuple[float, str]] = []
    if not over_tcp:
        links = [(port.bits_per_second, port.name) for port in records.all(RdmaPort) if names]
    elif variable == GLOO or NCCL in variables:  # Otherwise NCCL's choice is not known.
        links = [(one.bits_per_second, one.name) for one in in_use(variable, variables, records) if one.bits_per_second]
    rated, name = min(links, default=(0.0, ""))
    if rated:
        detail += f"; {name} is rated {rate(rated)}"
        figures["nominal_bits_per_second"] = rated
    expected = MIN_SHARE * (min(rated, FASTEST_TCP) if over_tcp else rated)

    faster = next((other for other, its in common(records).items() if over_tcp and 0 < rated <= its / 2), None)
    if speed >= max(FLOOR, expected) and not faster:
        return Check("bandwidth", CheckStatus.OK, detail, figures=figures)
    status = CheckStatus.WARNING
    if speed < FLOOR * (1 - link.starved_share):  # Even if every wait for a core had held it up.
        status = CheckStatus.FAILED
        detail += f". The link is throttled, faulty or congested: any cluster should pass {rate(FLOOR)}"
    elif not faster and speed >= max(FLOOR, expected) * (1 - link.starved_share):
        detail += ". That is slow, but the ranks were waiting for cores"
        fix = "Check again on nodes that no other job uses:"
        return Check("bandwidth", status, detail, fix, toml({"exclusive": True}, "sbatch"), figures)
    elif speed < expected:
        detail += f". The link may be throttled or congested: it should pass {rate(expected)}"
    if faster:
        fix = f"Use {faster}, which is rated {rate(common(records)[faster])}:"
        return Check("bandwidth", status, detail, fix, toml({variable: faster}, "env"), figures)
    fix = f"About the link between {named(node.node for node in nodes)}, {ASK}. Until then, keep off it:"
    return Check("bandwidth", status, detail, fix, toml({"nodes": 1}), figures)
