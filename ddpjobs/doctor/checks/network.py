"""Checks the transport and the bandwidth of an all-reduce."""

from collections.abc import Mapping

from ddpjobs.doctor.checks.interfaces import GLOO, NCCL, NO_IB, in_use, on_all_nodes
from ddpjobs.doctor.checks.result import ADMINS, Check, failed, not_checked, ok, rate, short_list, toml, warning
from ddpjobs.store.doctor_records import AllReduceSpeed, NodeInfo, ProbeLog, RankBinding, RdmaPort, TransportInfo

MIN_BITS_PER_SECOND = 5e8
"""Between nodes: half of gigabit Ethernet, the slowest network that clusters are built with."""
MIN_SHARE_OF_RATING = 0.2
MAX_TCP_BITS_PER_SECOND = 1e10
"""Above this speed a TCP stream is CPU-bound, so no more is expected of a faster link."""
MIN_LOCKED_BYTES = 1 << 30


def check_transport(records: ProbeLog, variables: Mapping[str, str]) -> Check:
    transports = records.all(TransportInfo)
    names = [name for transport in transports for name in transport.names]
    if transports[0].backend == "gloo":
        return ok("transport", "all-reduce works with gloo over TCP")
    if not names:
        return not_checked("transport", "all-reduce works with NCCL, but NCCL's log names no transport")
    detail = f"all-reduce works with NCCL over {short_list(names)}"
    ports = records.all(RdmaPort)
    if "NET/Socket" not in names or not ports or len(records.all(NodeInfo)) == 1:
        return ok("transport", detail)
    detail += f", but NCCL does not use the RDMA ports ({short_list(port.name for port in ports)})"
    if variables.get(NO_IB, "0") != "0":
        return warning("transport", detail, "Allow NCCL to use RDMA:", toml({NO_IB: "0"}, "env"))
    fix = f"NCCL needs libibverbs or your site's network plugin. Ask {ADMINS} which module to load in `setup`."
    return warning("transport", detail, fix)


def failed_all_reduce(name: str, records: ProbeLog, variables: Mapping[str, str], error: str) -> Check:
    """The result of the check `name` when all ranks started, and then an all-reduce failed or hung."""
    detail = f"an all-reduce failed: {error}"
    nodes = records.all(NodeInfo)
    on_gpus = all(binding.device != "cpu" and not binding.cuda_error for binding in records.all(RankBinding))
    limited = [node.node for node in nodes if node.locked_bytes is not None and node.locked_bytes < MIN_LOCKED_BYTES]
    if on_gpus and limited and records.all(RdmaPort):
        fix = (
            f"RDMA needs locked memory, but `ulimit -l` is low on {short_list(limited)}."
            " Stop Slurm from copying the login node's limits to the job:"
        )
        return failed(name, detail, fix, toml({"propagate": "NONE"}, "sbatch"))
    variable = NCCL if on_gpus else GLOO
    used = {interface.name for interface in in_use(variable, variables, records)}
    # Without NCCL_SOCKET_IFNAME, NCCL may have used any interface.
    untried = [other for other in on_all_nodes(records) if other not in used or (on_gpus and NCCL not in variables)]
    if untried and len(nodes) > 1:
        fix = f"A firewall may block the traffic. Ask {ADMINS}, or try another interface:"
        return failed(name, detail, fix, toml({variable: untried[0]}, "env"))
    return failed(name, detail, f"Ranks must be able to reach each other on any TCP port. Send the log to {ADMINS}.")


def check_bandwidth(measured: AllReduceSpeed, records: ProbeLog, variables: Mapping[str, str]) -> Check:
    speed = measured.bits_per_second
    nodes = records.all(NodeInfo)
    figures = {"bits_per_second": speed, "latency_seconds": measured.latency}
    where = "between nodes" if len(nodes) > 1 else "within the node"
    detail = f"all-reduce reaches {rate(speed)} {where}, with a latency of {measured.latency * 1000:.2g} ms"
    if len(nodes) == 1:
        return ok("bandwidth", detail, **figures)

    transports = records.all(TransportInfo)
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
    expected = MIN_SHARE_OF_RATING * (min(rated, MAX_TCP_BITS_PER_SECOND) if over_tcp else rated)
    good_enough = max(MIN_BITS_PER_SECOND, expected)

    ratings = on_all_nodes(records)
    faster = next((other for other in ratings if over_tcp and 0 < rated <= ratings[other] / 2), None)
    if speed >= good_enough and not faster:
        return ok("bandwidth", detail, **figures)
    result = warning
    if speed < MIN_BITS_PER_SECOND * (1 - measured.starved_share):  # Waiting for cores cannot explain this speed.
        result = failed
        detail += f". Any cluster should reach {rate(MIN_BITS_PER_SECOND)}, so the link is throttled, faulty or busy"
    elif not faster and speed >= good_enough * (1 - measured.starved_share):
        detail += ". That is slow, but the cause may be that the ranks were waiting for cores"
        fix = "Repeat the check on nodes that no other job uses:"
        return warning("bandwidth", detail, fix, toml({"exclusive": True}, "sbatch"), **figures)
    elif speed < expected:
        detail += f". This link should reach {rate(expected)}, so it may be throttled or busy"
    if faster:
        fix = f"Use {faster}, which is rated {rate(ratings[faster])}:"
        return result("bandwidth", detail, fix, toml({variable: faster}, "env"), **figures)
    hosts = short_list(node.node for node in nodes)
    fix = f"Report the slow link ({hosts}) to {ADMINS}. Until the link is fixed, train on one node:"
    return result("bandwidth", detail, fix, toml({"nodes": 1}), **figures)
