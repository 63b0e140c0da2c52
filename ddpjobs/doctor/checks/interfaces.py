"""Checks the nodes' hostnames and network interfaces."""

import ipaddress
from collections.abc import Mapping

from ddpjobs.doctor.checks.result import ADMINS, Check, failed, not_checked, ok, rate, short_list, toml, warning
from ddpjobs.store.doctor_records import NetworkInterface, NodeInfo, ProbeLog

GLOO = "GLOO_SOCKET_IFNAME"
NCCL = "NCCL_SOCKET_IFNAME"
NO_IB = "NCCL_IB_DISABLE"


def selected(variable: str, value: str, interfaces: list[NetworkInterface]) -> list[NetworkInterface]:
    """gloo takes whole names, and needs all of them. NCCL takes prefixes, or whole names after `=`; `^` negates."""
    if variable == GLOO:
        by_name = {interface.name: interface for interface in interfaces}
        return [by_name[name] for name in value.split(",")] if set(value.split(",")) <= by_name.keys() else []
    exact = value.removeprefix("^").startswith("=")
    words = tuple(value.lstrip("^=").split(","))
    return [
        interface
        for interface in interfaces
        if (interface.name in words if exact else interface.name.startswith(words)) != value.startswith("^")
    ]


def invalid_variables(variables: Mapping[str, str], records: ProbeLog) -> dict[str, list[str]]:
    """Each variable that selects no usable interface on some nodes, with those nodes."""
    nodes = [node.node for node in records.all(NodeInfo)]
    loopback = [NetworkInterface("lo", "127.0.0.1", None)] if len(nodes) == 1 else []
    usable = {node: records.all(NetworkInterface, node) + loopback for node in nodes}
    lacking = {
        name: [node for node in nodes if not selected(name, variables[name], usable[node])]
        for name in (GLOO, NCCL)
        if name in variables
    }
    return {name: nodes for name, nodes in lacking.items() if nodes}


def in_use(variable: str, variables: Mapping[str, str], records: ProbeLog) -> list[NetworkInterface]:
    """The interface that each node uses, where that is known."""
    applies = variable in variables and variable not in invalid_variables(variables, records)
    found = []
    for node in records.all(NodeInfo):
        own = records.all(NetworkInterface, node.node)
        default = [interface for interface in own if interface.name == node.interface]
        found += (selected(variable, variables[variable], own) if applies else default)[:1]
    return found


def on_all_nodes(records: ProbeLog) -> dict[str, float]:
    """The interfaces that every node has, fastest first, each with its lowest rated speed or 0 if that is unknown."""
    by_name: dict[str, list[float]] = {}
    for interface in records.all(NetworkInterface):
        by_name.setdefault(interface.name, []).append(interface.bits_per_second or 0)
    shared = {name: min(speeds) for name, speeds in by_name.items() if len(speeds) >= len(records.all(NodeInfo))}
    return dict(sorted(shared.items(), key=lambda entry: -entry[1]))


def check_interfaces(records: ProbeLog, variables: Mapping[str, str]) -> Check:
    nodes = records.all(NodeInfo)
    used = in_use(GLOO, variables, records)
    names = [interface.name for interface in used]
    # gloo takes no list of alternatives, so the fix must be a name that all nodes have.
    choice = next((name for name in (*names, *on_all_nodes(records)) if name in on_all_nodes(records)), None)

    if invalid := invalid_variables(variables, records):
        detail = "; ".join(
            f"{name}={variables[name]!r} matches no usable interface on {short_list(lacking)}"
            for name, lacking in invalid.items()
        )
        if not choice:
            return failed("interfaces", detail, f"Unset {' and '.join(invalid)}: the nodes share no interface name.")
        line = toml(dict.fromkeys(invalid, choice), "env")
        return failed("interfaces", detail, "Use an interface that every node has:", line)

    if len(nodes) == 1:
        return not_checked("interfaces", "the job has only one node")
    unresolved = [node for node in nodes if not node.address or ipaddress.ip_address(node.address).is_loopback]
    if unresolved and GLOO not in variables:
        detail = short_list(
            f"{node.host} resolves to loopback ({node.address})" if node.address else f"{node.host} does not resolve"
            for node in unresolved
        )
        fix = f"Ask {ADMINS} to fix /etc/hosts"
        if isolated := [node.node for node in unresolved if not node.interface]:
            detail += f", and no interface on {short_list(isolated)} reaches the other nodes"
            return failed("interfaces", detail, f"{fix} and the nodes' network. No template key can fix this.")
        detail += f". ddpjobs works around that by using {short_list(names)}, but plain torchrun would fail"
        if not choice:
            return warning("interfaces", detail, f"{fix}.")
        return warning("interfaces", detail, f"{fix}, or set the interface yourself:", toml({GLOO: choice}, "env"))

    detail = short_list(f"{interface.node} uses {interface.name} ({interface.address})" for interface in used)
    detail = detail or short_list(f"{node.node} uses {node.address}" for node in nodes)
    if speeds := [interface.bits_per_second for interface in used if interface.bits_per_second]:
        return ok("interfaces", f"{detail}; rated {rate(min(speeds))}", nominal_bits_per_second=min(speeds))
    return ok("interfaces", detail)
