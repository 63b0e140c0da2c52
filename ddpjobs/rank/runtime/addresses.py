"""Finds the address and the network interface by which other nodes can reach this one."""

import ipaddress
import os
import socket
from collections.abc import Sequence

import psutil

from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log, suppress_and_log

_LOCAL_BRIDGES = ("docker", "virbr", "br-", "veth", "cni", "flannel")


def own_address(host: str, hosts: Sequence[str]) -> tuple[str, dict[str, str]]:
    """An address that other nodes can reach, and the variables that make gloo use it too."""
    if len(hosts) == 1:
        return "127.0.0.1", {}
    # systemd may resolve the host's own name to a link-local address, which other hosts cannot use.
    if (addresses := resolve(host)) and not any(map(is_loopback, addresses)) and not addresses[0].startswith("fe80:"):
        return addresses[0], {}

    # Debian maps a host's own name to 127.0.1.1. gloo would listen there, and the other nodes would never connect.
    interfaces = routable_interfaces()
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        chosen = [name for name in named.split(",") if name in interfaces]
    else:
        routed = _address_towards(next(other for other in hosts if other != host))
        chosen = [name for name, address in interfaces.items() if address == routed] or list(interfaces)
    if not chosen:
        raise UsageError(
            f"other nodes cannot reach {host}: its name resolves to no usable address, and "
            + (f"GLOO_SOCKET_IFNAME={named} names no interface" if named else "it has no network interface")
            + " with an IPv4 address. Set GLOO_SOCKET_IFNAME to the cluster's interface, under [env] in the template."
        )
    return interfaces[chosen[0]], {} if named else {"GLOO_SOCKET_IFNAME": chosen[0]}


def resolve(host: str) -> list[str]:
    """IPv4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        log.debug("could not resolve the host name %s: %s", host, error)
        return []
    return [str(address[0]) for *_, address in sorted(found, key=lambda entry: entry[0] != socket.AF_INET)]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def routable_interfaces() -> dict[str, str]:
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if name in up and not name.startswith(_LOCAL_BRIDGES)
        if entry.family == socket.AF_INET and not is_loopback(entry.address)
    }


def _address_towards(peer: str) -> str | None:
    """Connecting a UDP socket sends nothing, and makes the kernel choose a route."""
    with suppress_and_log(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 1))
        return str(probe.getsockname()[0])
    return None
