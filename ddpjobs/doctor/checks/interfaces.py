"""Judges the nodes' names and network interfaces."""

import ipaddress
from collections.abc import Mapping

from ddpjobs.doctor.checks.result import ASK, Check, CheckStatus, named, rate, toml
from ddpjobs.store.doctor_records import Interface, Node, Records

GLOO, NCCL, NO_IB = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE"
VARIABLES = GLOO, NCCL, NO_IB


def selected(variable: str, value: str, interfaces: list[Interface]) -> list[Interface]:
    """gloo takes whole names, and needs each. NCCL takes prefixes, or names after `=`, and `^` turns it round."""
    if variable == GLOO:
        by_name = {interface.name: interface for interface in interfaces}
        return [by_name[name] for name in value.split(",")] if set(value.split(",")) <= by_name.keys() else []
    exact, words = value.removeprefix("^").startswith("="), tuple(value.lstrip("^=").split(","))
    return [
        interface
        for interface in interfaces
        if (interface.name in words if exact else interface.name.startswith(words)) != value.startswith("^")
    ]


def misnamed(variables: Mapping[str, str], records: Records) -> dict[str, list[str]]:
    """Each variable that selects no usable interface on some nodes, with those nodes."""
    nodes = [node.node for node in records.all(Node)]
    loopback = [Interface("lo", "127.0.0.1", None)] if len(nodes) == 1 else []
    lacking = {
        name: [node for node in nodes if not selected(name, variables[name], records.all(Interface, node) + loopback)]
        for name in (GLOO, NCCL)
        if name in variables
    }
    return {name: nodes for name, nodes in lacking.items() if nodes}


def in_use(variable: str, variables: Mapping[str, str], records: Records) -> list[Interface]:
    """The interface of each node, where it is known."""
    obeyed = variable in variables and variable not in misnamed(variables, records)
    found = []
    for node in records.all(Node):
        own = records.all(Interface, node.node)
        usual = [interface for interface in own if interface.name == node.interface]
        found += (selected(variable, variables[variable], own) if obeyed else usual)[:1]
    return found


def common(records: Records) -> dict[str, float]:
    """The interfaces that every node has, each with its least speed, or 0 if that is unknown. The fastest is first."""
    by_name: dict[str, list[float]] = {}
    for interface in records.all(Interface):
        by_name.setdefault(interface.name, []).append(interface.bits_per_second or 0)
    shared = {name: min(speeds) for name, speeds in by_name.items() if len(speeds) >= len(records.all(Node))}
    return dict(sorted(shared.items(), key=lambda entry: -entry[1]))


def judge_interfaces(records: Records, variables: Mapping[str, str]) -> Check:
    nodes, used = records.all(Node), in_use(GLOO, variables, records)
    names = [interface.name for interface in used]
    # gloo takes no list of alternatives, so a line can only name what all nodes call alike.
    choice = next((name for name in (*names, *common(records)) if name in common(records)), None)

    if wrong := misnamed(variables, records):
        detail = "; ".join(
            f"{name} is {variables[name]!r}, which is no usable interface of {named(lacking)}"
            for name, lacking in wrong.items()
        )
        if not choice:
            return Check(
                "interfaces", CheckStatus.FAILED, detail, f"Unset {' and '.join(wrong)}: no name fits every node."
            )
        line = toml(dict.fromkeys(wrong, choice), "env")
        return Check("interfaces", CheckStatus.FAILED, detail, "Name one that every node has:", line)

    if len(nodes) == 1:
        return Check("interfaces", CheckStatus.NOT_CHECKED, "that needs two nodes")
    astray = [node for node in nodes if not node.address or ipaddress.ip_address(node.address).is_loopback]
    if astray and GLOO not in variables:
        detail = named(
            f"{node.host} resolves to " + (f"loopback ({node.address})" if node.address else "nothing")
            for node in astray
        )
        if stranded := [node.node for node in astray if not node.interface]:
            detail += f", and no interface of {named(stranded)} reaches other nodes"
            return Check("interfaces", CheckStatus.FAILED, detail, f"No line can mend that: {ASK}.")
        detail += f". ddpjobs works round it by taking {named(names)}; plain torchrun would fail"
        if not choice:
            return Check("interfaces", CheckStatus.WARNING, detail, f"To mend /etc/hosts, {ASK}.")
        fix = f"To mend /etc/hosts, {ASK}. Or name the interface:"
        return Check("interfaces", CheckStatus.WARNING, detail, fix, toml({GLOO: choice}, "env"))

    speeds = [interface.bits_per_second for interface in used if interface.bits_per_second]
    detail = named(f"{interface.node} {interface.name} {interface.address}" for interface in used)
    detail = detail or named(f"{node.node} {node.address}" for node in nodes)
    if not speeds:
        return Check("interfaces", CheckStatus.OK, detail)
    figures = {"nominal_bits_per_second": min(speeds)}
    return Check("interfaces", CheckStatus.OK, f"{detail}, rated {rate(min(speeds))}", figures=figures)
