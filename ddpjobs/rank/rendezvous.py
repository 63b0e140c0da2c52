"""Lets torch.distributed find the other ranks, through the variables that torchrun would set."""

import ipaddress
import os
import socket
from contextlib import suppress
from datetime import timedelta

import psutil
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from ddpjobs.config.errors import UsageError
from ddpjobs.rank.placement import Placement
from ddpjobs.rank.world import World

_LOCAL_BRIDGES = ("docker", "virbr", "br-", "veth", "cni", "flannel")


def meet(world: World, placement: Placement, run_id: str, attempt: int) -> tuple[TCPStore | None, dict[str, str]]:
    """The store, which rank 0 must keep, and the variables. The system chooses the port, so none is ever taken."""
    address, variables = world.agree(lambda: _own_address(placement))
    store = None
    if world.rank == 0:
        store = TCPStore(address, 0, is_master=True, wait_for_workers=False, timeout=timedelta(minutes=5))
    address, port = world.from_main(lambda: (address, store.port if store else 0))
    values = {
        "RANK": world.rank,
        "WORLD_SIZE": world.size,
        "LOCAL_RANK": placement.scripts_local_rank,
        "LOCAL_WORLD_SIZE": placement.local_size,
        "GROUP_RANK": placement.hosts.index(placement.host),
        "GROUP_WORLD_SIZE": len(placement.hosts),
        "ROLE_NAME": "default",
        "ROLE_RANK": world.rank,
        "ROLE_WORLD_SIZE": world.size,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    return store, variables | {name: str(value) for name, value in values.items()}


def _own_address(placement: Placement) -> tuple[str, dict[str, str]]:
    """An address at which the other nodes reach this one, and what gloo needs to use it too."""
    if len(placement.hosts) == 1:
        return "127.0.0.1", {}
    addresses = _resolve(placement.host)
    if addresses and not any(map(_is_loopback, addresses)):
        return addresses[0], {}

    # Debian maps a host's own name to 127.0.1.1. gloo would listen there, and the other nodes would never connect.
    interfaces = _routable_interfaces()
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        chosen = [name for name in named.split(",") if name in interfaces]
    else:
        routed = _address_towards(next(host for host in placement.hosts if host != placement.host))
        chosen = [name for name, address in interfaces.items() if address == routed] or list(interfaces)
    if not chosen:
        raise UsageError(
            f"the name {placement.host} resolves to no address that other nodes can reach, and no interface has one."
            " Name the right interface as GLOO_SOCKET_IFNAME, under [env] in the template."
        )
    return interfaces[chosen[0]], {} if named else {"GLOO_SOCKET_IFNAME": chosen[0]}


def _resolve(host: str) -> list[str]:
    """IPv4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return [str(address[0]) for *_, address in sorted(found, key=lambda entry: entry[0] != socket.AF_INET)]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _routable_interfaces() -> dict[str, str]:
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if name in up and not name.startswith(_LOCAL_BRIDGES)
        if entry.family == socket.AF_INET and not _is_loopback(entry.address)
    }


def _address_towards(peer: str) -> str | None:
    """Connecting a UDP socket sends nothing, and makes the kernel choose a route."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 1))
        return str(probe.getsockname()[0])
    return None
