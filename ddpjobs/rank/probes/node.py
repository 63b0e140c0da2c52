"""What a node has, found without MPI or torch: its interfaces, its RDMA ports, and the folders that it sees."""

import json
import os
import resource
import socket
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from ddpjobs.rank.probes.records import tell
from ddpjobs.rank.runtime.addresses import is_loopback, own_address, resolve, routable_interfaces
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log

FOLDER_TIMEOUT_SECONDS = 20.0


def main() -> None:
    folders, peers = json.loads(sys.argv[1]), sys.argv[2:]
    for role, (path, marker, must_write) in folders.items():
        tell("Folder", role=role, fault=_folder_fault(path, marker, must_write))
    host = socket.gethostname()
    addresses = resolve(host)
    routable = routable_interfaces() | _interfaces_with(addresses)
    for name, address in routable.items():
        tell("Interface", name=name, address=address, bits_per_second=_speed(name))
    for port in Path("/sys/class/infiniband").glob("*/ports/*"):
        with suppress_and_log(OSError, ValueError):
            if "ACTIVE" in (port / "state").read_text():
                gigabits = float((port / "rate").read_text().partition(" ")[0])  # As "100 Gb/sec (4X EDR)".
                tell("RdmaPort", name=port.parents[1].name, bits_per_second=gigabits * 1e9)
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    tell(
        "Node",
        host=host,
        address=next(filter(is_loopback, addresses), addresses[0] if addresses else None),
        interface=_interface_in_use(host, peers, routable),
        locked_bytes=None if locked == resource.RLIM_INFINITY else locked,
    )


def _folder_fault(path: str, marker: str, must_write: bool) -> str:
    """`marker` is an entry that tells the folder from a local one of the same name. A dead mount never answers."""
    faults = ["gets no answer from"]

    def look() -> None:
        if not os.path.lexists(os.path.join(path, marker)):
            faults[0] = "cannot see"
            return
        try:
            if must_write:
                with tempfile.NamedTemporaryFile(dir=path, buffering=0) as file:
                    file.write(b"\n")
                    os.fsync(file.fileno())
            faults[0] = ""
        except OSError as error:
            faults[0] = f"cannot write ({error.strerror}) in"

    (looking := threading.Thread(target=look, daemon=True)).start()
    looking.join(FOLDER_TIMEOUT_SECONDS)
    return faults[0]


def _interfaces_with(addresses: list[str]) -> dict[str, str]:
    """The host's own name may lead to a bridge, or to an IPv6 address."""
    return {
        name: address
        for address in reversed(addresses)
        for name, entries in psutil.net_if_addrs().items()
        if not is_loopback(address) and any(entry.address == address for entry in entries)
    }


def _speed(interface: str) -> float | None:
    with suppress_and_log(OSError, ValueError):
        if (megabits := int(Path("/sys/class/net", interface, "speed").read_text())) > 0:
            return megabits * 1e6
    return None


def _interface_in_use(host: str, peers: list[str], routable: dict[str, str]) -> str | None:
    """The one that a job would take if no variable named any."""
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    others = [peer for peer in peers if peer not in (host, os.environ.get("SLURMD_NODENAME"))]
    with suppress_and_log(UsageError):
        address = own_address(host, [host, *others])[0]
        return next((name for name in routable if routable[name] == address), None)
    return None


if __name__ == "__main__":
    main()
