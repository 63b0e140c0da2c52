"""Finds the cores and the GPUs that a pack may use on this node."""

import errno
import fcntl
import os
import socket
import subprocess
import zlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ddpjobs.cluster.env import state_folder
from ddpjobs.cluster.gpu_binding import GpuFacts, granted_gpus
from ddpjobs.cluster.gpu_vendors import gpu_vendor
from ddpjobs.config.settings import Settings
from ddpjobs.launch.commands.command import python_module
from ddpjobs.launch.sweeps.slots import NodeResources
from ddpjobs.store.manifest import Slot
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.process import node_cpus

QUERY_TIMEOUT_SECONDS = 20


def find_node_resources(settings: Settings) -> NodeResources:
    cores = sorted(os.sched_getaffinity(0), key=_topology_order)
    gpus = query_gpus(granted_gpus(settings, os.environ, _installed_gpus))
    return NodeResources(socket.gethostname(), gpus, cores, min(len(cores), node_cpus() or len(cores)))


def lock_slots(slots: Sequence[Slot]) -> bool:
    """Locks their cores and GPUs until this process ends. False if another pack of this user has locked any."""
    cores = {core for slot in slots for core in slot.cores}
    gpus = {gpu for slot in slots for gpu in slot.gpus}
    try:
        state_folder().mkdir(parents=True, exist_ok=True)
        file = os.open(state_folder() / f"packs-{slots[0].host}", os.O_RDWR | os.O_CREAT, 0o600)
        for byte in (*cores, *(zlib.crc32(gpu.encode()) for gpu in gpus)):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        return error.errno != errno.EAGAIN  # A file system without locks cannot tell.
    return True


def query_gpus(entries: Sequence[str]) -> list[GpuFacts]:
    """The vendor's library is asked in a separate process, since a driver may hang or crash."""
    known: list[GpuFacts] = []
    if entries:
        with suppress_and_log(OSError, subprocess.SubprocessError, msgspec.DecodeError):
            command = python_module("observe.gpu.query", *entries)
            answer = subprocess.run(command, stdout=subprocess.PIPE, timeout=QUERY_TIMEOUT_SECONDS).stdout
            known = msgspec.json.decode(answer, type=list[GpuFacts])
    return [next((gpu for gpu in known if gpu.entry == entry), GpuFacts(entry)) for entry in entries]


def _installed_gpus() -> int:
    os.environ.update(gpu_vendor().library_order() | os.environ)  # So that a run's GPU 1 is the library's GPU 1.
    return gpu_vendor().count_installed()


def _topology_order(core: int) -> tuple[int, int, int]:
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        return int((topology / "physical_package_id").read_text()), int((topology / "core_id").read_text()), core
    except (OSError, ValueError):
        return 0, core, core
