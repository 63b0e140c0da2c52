"""Judges the nodes and the ranks on them: Python, folders, the MPI plugin, placement, pinning and clocks."""

import functools
import math
import operator
import os
import statistics
import sys
from collections import Counter
from collections.abc import Iterable, Mapping

from ddpjobs.config.settings import Settings
from ddpjobs.doctor.checks.result import ASK, Check, CheckStatus, named, toml
from ddpjobs.doctor.plan import SharedFolder
from ddpjobs.store.doctor_records import Clock, Folder, Lost, Mpi, Node, Records, Refusal, Seat, Trial
from ddpjobs.store.manifest import Manifest
from ddpjobs.util.text import counted

ODD_CLOCK_SECONDS = 1.0
BAD_CLOCK_SECONDS = 60.0
"""Beyond this, a run's heartbeat may look stale from another host."""
CORES_FOR_A_GPU = 4


def judge_python(records: Records, manifest: Manifest) -> Check:
    nodes, lost = [node.node for node in records.all(Node)], records.all(Lost)
    if len(nodes) == manifest.nodes:
        return Check("python", CheckStatus.OK, f"it starts on {named(nodes)}")
    why = f": {lost[0].text}" if lost else ""
    if names := [node.node for node in lost if node.node]:
        fix = f"Keep the environment {sys.prefix}, and the Python that it was made from, where all nodes see them"
        return _or_exclude("python", f"it does not start on {named(names)}{why}", fix, names, manifest)
    detail = f"{len(nodes)} of {counted(manifest.nodes, 'node')} answered{why}"
    return Check("python", CheckStatus.FAILED, detail, f"With the log, {ASK}.")


def judge_folders(records: Records, places: Mapping[str, SharedFolder], manifest: Manifest) -> Check:
    faults = [folder for folder in records.all(Folder) if folder.fault]
    if not faults:
        nodes = named(node.node for node in records.all(Node))
        return Check(
            "folders", CheckStatus.OK, f"the {' and the '.join(places)} {'are' if len(places) > 1 else 'is'} on {nodes}"
        )
    grouped: dict[tuple[str, str], list[str]] = {}
    for folder in faults:
        grouped.setdefault((folder.role, folder.fault), []).append(folder.node)
    paths = {role: os.path.dirname(place.path) if place.must_write else place.path for role, place in places.items()}
    detail = "; ".join(f"{named(nodes)} {fault} the {role} {paths[role]}" for (role, fault), nodes in grouped.items())
    only_runs = all(places[folder.role].must_write for folder in faults)
    fix = "Give --dir a folder that all nodes share" if only_runs else "Work in a folder that all nodes share"
    return _or_exclude("folders", detail, fix, (folder.node for folder in faults), manifest)


def judge_plugin(records: Records, plugins: list[str], manifest: Manifest) -> Check:
    trials = records.all(Trial)
    asked, last = trials[0], trials[-1]
    how = f"srun --mpi={asked.plugin}" if asked.plugin else "mpiexec"
    if asked.started and (mpi := records.first(Mpi)):
        if mpi.ranks != manifest.ranks:
            detail = f"{manifest.ranks} ranks were asked for, and {how} started {mpi.ranks}"
            return Check("mpi", CheckStatus.FAILED, detail, "Remove what else sets the number of tasks, in [sbatch].")
        if mpi.ranks == 1:
            return Check("mpi", CheckStatus.NOT_CHECKED, f"{mpi.library} starts, and one rank needs no plugin")
        return Check("mpi", CheckStatus.OK, f"{mpi.library} joins {mpi.ranks} ranks under {how}")
    detail = asked.trouble
    if asked.plugin and plugins and asked.plugin not in plugins:
        detail = f"this Slurm has no MPI plugin {asked.plugin}"
    elif asked.plugin:
        # A rank's own advice names a plugin without knowing whether this Slurm has it.
        detail = f"the ranks do not join with the MPI plugin {asked.plugin}: {asked.trouble.partition('. ')[0]}"
    if last.started:
        fix = f"srun offers {', '.join(plugins)}. The ranks joined with:"
        return Check("mpi", CheckStatus.FAILED, detail, fix, toml({"mpi": last.mpi}))
    if not plugins:
        return Check("mpi", CheckStatus.FAILED, detail, "Use the library of the mpich wheel:", toml({"mpi": "auto"}))
    fix = f"srun offers {', '.join(plugins)}, and no value of mpi worked ({named(trial.mpi for trial in trials)})."
    if "pmix" in plugins:
        fix += " Load the site's Open MPI, under the name that `module avail` gives:"
        return Check("mpi", CheckStatus.FAILED, detail, fix, toml({"mpi": "openmpi", "setup": ["module load openmpi"]}))
    return Check("mpi", CheckStatus.FAILED, detail, f"{fix} For pmi2 or pmix, {ASK}.")


def judge_placement(seats: list[Seat], manifest: Manifest) -> Check:
    counts, each = Counter(seat.node for seat in seats), manifest.ranks // manifest.nodes
    if list(counts.values()) != [each] * manifest.nodes:
        detail = f"{each} on each node were asked for, and " + named(f"{node} has {n}" for node, n in counts.items())
        fix = "Remove what else places tasks from [sbatch] and the environment, and set:"
        return Check("placement", CheckStatus.FAILED, detail, fix, toml({"ntasks_per_node": each}))
    masks = {node: [int(seat.cores, 16) for seat in seats if seat.node == node] for node in counts}
    cores, node = min((functools.reduce(operator.or_, own).bit_count(), node) for node, own in masks.items())
    threads = min(seat.threads for seat in seats)
    detail = f"{counted(each, 'rank')} on {'each of ' * (len(counts) > 1)}{named(counts)}"
    detail += f", with {counted(threads, 'thread')} a rank"
    figures: dict[str, float] = {"ranks": len(seats), "nodes": len(counts), "threads": threads, "cores": cores}
    if cores < (busy := sum(seat.threads for seat in seats if seat.node == node)):
        detail += f". On {node}, {busy} threads share {counted(cores, 'core')}"
        fix, keys = "Unset OMP_NUM_THREADS, or ask for a core for each thread:", {"cpus_per_task": threads}
        if threads <= (manifest.settings.cpus_per_task or 1):
            fix = f"Slurm granted more cores than the ranks may use: {ASK}. Until then:"
            if manifest.launcher != "sbatch":
                fix = "Ask for no more cores than this machine has:"
            keys = {"cpus_per_task": cores // each} if cores >= each else {"ntasks_per_node": cores, "cpus_per_task": 1}
        return Check("placement", CheckStatus.WARNING, detail, fix, toml(keys), figures)
    if cores <= each and any(seat.device != "cpu" for seat in seats):
        detail += ". A rank and its loader's workers would share one core"
        return Check(
            "placement", CheckStatus.WARNING, detail, "Ask for more:", toml({"cpus_per_task": CORES_FOR_A_GPU}), figures
        )
    return Check("placement", CheckStatus.OK, detail, figures=figures)


def judge_pinning(seats: list[Seat], refusal: Refusal | None, manifest: Manifest) -> Check:
    if refusal:
        way_out = {key: 0 if key == "gpus_per_node" else value for key, value in refusal.way_out.items()}
        fix = "Start one rank for each GPU, or let them share:"
        if "device" in way_out:
            repair = (
                "Check how this cluster grants GPUs" if len(way_out) > 1 else "Install a torch that fits the driver"
            )
            fix = f"{repair}, or train on the CPU:"
        return Check("pinning", CheckStatus.FAILED, refusal.text.partition(". ")[0], fix, toml(way_out))
    if faulty := [seat for seat in seats if seat.fault]:
        where = named(f"GPU {seat.gpu} of {seat.node}" for seat in faulty)
        fix = "Install a torch that fits these GPUs"
        detail = f"torch cannot compute on {where}: {faulty[0].fault}"
        return _or_exclude("pinning", detail, fix, (seat.node for seat in faulty), manifest)
    if not any(seat.gpu for seat in seats):
        return Check("pinning", CheckStatus.NOT_CHECKED, "the job has no GPUs. To check some, give --gpus-per-node")
    # MIG slices have their board's UUID. Where Slurm hides the other GPUs, each rank's is number 0.
    taken = Counter((seat.node, seat.gpu if "MIG" in str(seat.gpu) else seat.uuid or seat.gpu) for seat in seats)
    detail = named(f"rank {seat.rank} has GPU {seat.gpu} of {seat.node}" for seat in seats)
    if doubled := [node for (node, _), count in taken.items() if count > 1]:
        if not manifest.settings.share_gpus:
            fix = "Remove gpus-per-task and gpu-bind from [sbatch], and ask for GPUs by the node:"
            line = toml({"gpus_per_node": manifest.ranks // manifest.nodes})
            return Check("pinning", CheckStatus.WARNING, f"ranks share a GPU on {named(doubled)}: {detail}", fix, line)
        detail += ", shared as asked"
    if all(seat.device == "cpu" for seat in seats):
        return Check("pinning", CheckStatus.OK, f"{detail}; they train on the CPU, as asked")
    if unread := [seat.node for seat in seats if not seat.uuid]:
        detail += f". NVML cannot read the GPUs of {named(unread)}, so their energy will be absent"
        return Check("pinning", CheckStatus.WARNING, detail, f"If nvidia-smi fails there too, {ASK}.")
    return Check("pinning", CheckStatus.OK, f"{detail}; each computes on it")


def judge_clocks(clocks: list[Clock], manifest: Manifest) -> Check:
    """The offsets are from rank 0, whose own clock may be the odd one. So they are taken from the middle one."""
    middle = min(statistics.median_low(offsets := [c.offset for c in clocks]), statistics.median_high(offsets), key=abs)
    worst, error = max(clocks, key=lambda clock: abs(clock.offset - middle)), max(clock.error for clock in clocks)
    spread = max(offsets) - min(offsets)
    figures = {"spread_seconds": spread, "error_seconds": error}
    if spread - 2 * error < ODD_CLOCK_SECONDS:
        bound = math.ceil((spread + error) * 1000)
        return Check("clocks", CheckStatus.OK, f"they agree within {bound:,} ms", figures=figures)
    lag = worst.offset - middle
    detail = f"{worst.node} is {abs(lag):,.1f} s {'behind' if lag > 0 else 'ahead of'} the rest"
    if spread < BAD_CLOCK_SECONDS:
        detail += ". Results are corrected for that, and the times in logs are not"
        return Check("clocks", CheckStatus.WARNING, detail, f"About NTP on the nodes, {ASK}.", figures=figures)
    line = _excluding([worst.node], manifest.settings)
    return Check("clocks", CheckStatus.FAILED, detail, f"About NTP on the nodes, {ASK}. Until then:", line, figures)


def _or_exclude(name: str, detail: str, fix: str, faulty: Iterable[str], manifest: Manifest) -> Check:
    """What fails on every node is not the fault of any."""
    nodes = list(dict.fromkeys(faulty))
    if len(nodes) == manifest.nodes:
        return Check(name, CheckStatus.FAILED, detail, f"{fix}.")
    fix += f". If {named(nodes)} should be like the rest, {ASK}, and until then:"
    return Check(name, CheckStatus.FAILED, detail, fix, _excluding(nodes, manifest.settings))


def _excluding(nodes: list[str], settings: Settings) -> str:
    already = settings.sbatch.get("exclude")
    return toml({"exclude": ",".join([already, *nodes] if isinstance(already, str) else nodes)}, "sbatch")
