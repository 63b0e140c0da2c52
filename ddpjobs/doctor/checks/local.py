"""The checks of this machine."""

import os
import platform
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil

from ddpjobs.cluster import slurm
from ddpjobs.cluster.env import without_rank
from ddpjobs.config.settings import Settings
from ddpjobs.doctor.checks.result import Check, CheckStatus, toml
from ddpjobs.doctor.plan import manifest_for
from ddpjobs.doctor.run_probe import listen_to, module
from ddpjobs.doctor.scratch import Scratch
from ddpjobs.launch.commands.mpiexec import launch_command
from ddpjobs.store.doctor_records import Gpus, Mpi, Torch
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import locked, replacing
from ddpjobs.util.text import counted
from ddpjobs.util.version import __version__

TIMEOUT_SECONDS = 120.0
OLDEST_TORCH = (2, 4)
MIN_FREE_BYTES = 1e9
WRITTEN_BYTES = 1 << 23
_ON_THE_CPU = toml({"device": "cpu"})


def check_software(settings: Settings) -> Iterator[Check]:
    yield Check(
        "python", CheckStatus.OK, f"{platform.python_version()} with ddpjobs {__version__}, at {sys.executable}"
    )
    env = without_rank(os.environ) | settings.env
    records, trouble = listen_to(module("rank.probes.local"), env, TIMEOUT_SECONDS)
    torch = records.first(Torch)
    yield judge_torch(torch, trouble)
    yield judge_gpus(records.first(Gpus), torch, settings.device, trouble)
    yield _check_mpi(settings, env)


def judge_torch(torch: Torch | None, trouble: str) -> Check:
    install = "Install torch 2.4 or later in this environment: pip install --upgrade torch"
    if not torch:
        return Check("torch", CheckStatus.FAILED, f"it cannot be imported: {trouble}", install)
    built = f"{torch.version}, " + (f"built for CUDA {torch.cuda}" if torch.cuda else "built without CUDA")
    if tuple(map(int, re.findall(r"\d+", torch.version)[:2])) < OLDEST_TORCH:
        return Check("torch", CheckStatus.FAILED, f"{built}, is too old", install)
    if "gloo" not in torch.backends:
        return Check("torch", CheckStatus.FAILED, f"{built}, lacks torch.distributed's gloo", install)
    return Check("torch", CheckStatus.OK, f"{built}, with {' and '.join(torch.backends)}")


def judge_gpus(gpus: Gpus | None, torch: Torch | None, device: str, trouble: str) -> Check:
    repair = "See what nvidia-smi says, and show it to the machine's administrators."
    if not torch:
        return Check("gpus", CheckStatus.NOT_CHECKED, "that needs torch")
    if not gpus:
        return Check("gpus", CheckStatus.FAILED, f"asking for them failed: {trouble}", repair)
    if gpus.hidden or not (gpus.names or gpus.usable or gpus.nvml_fault):
        absent = "CUDA_VISIBLE_DEVICES names none" if gpus.hidden else "this machine has none"
        if device == "cuda":
            return Check("gpus", CheckStatus.FAILED, f"device is cuda, and {absent}", "Train on the CPU:", _ON_THE_CPU)
        return Check("gpus", CheckStatus.NOT_CHECKED, absent)
    found = ", ".join(f"{count} x {name}" for name, count in Counter(gpus.names).items()) or "the driver shows none"
    found += f", driver {gpus.driver}" * bool(gpus.driver)
    if (gpus.cuda_fault or (gpus.names and not gpus.usable)) and device != "cpu":
        why = gpus.cuda_fault or ("CUDA does not start" if torch.cuda else "it is built without CUDA")
        fix = "Install a torch that fits the driver and the GPUs, or train on the CPU:"
        return Check("gpus", CheckStatus.FAILED, f"{found}; torch cannot use them: {why}", fix, _ON_THE_CPU)
    if gpus.nvml_fault:
        return Check("gpus", CheckStatus.WARNING, f"{found}; NVML reports: {gpus.nvml_fault}", repair)
    return Check("gpus", CheckStatus.OK, f"{found}; torch sees {gpus.usable}", figures={"gpus": gpus.usable})


def _check_mpi(settings: Settings, env: dict[str, str]) -> Check:
    try:
        launcher, env = launcher_prefix(manifest_for(settings), env)
        records, trouble = listen_to([*launcher, *module("rank.probes.ranks")], env, TIMEOUT_SECONDS)
    except UsageError as error:
        trouble = str(error)
    else:
        if (mpi := records.first(Mpi)) and not trouble:
            return Check("mpi", CheckStatus.OK, f"{mpi.library} starts {counted(mpi.ranks, 'rank')} under mpiexec")
    if settings.mpi == "openmpi":
        return Check("mpi", CheckStatus.FAILED, trouble, "Use the library of the mpich wheel:", toml({"mpi": "auto"}))
    if "MPI4PY_LIBMPI" in env:
        return Check("mpi", CheckStatus.FAILED, trouble, "Unset MPI4PY_LIBMPI, to use the library of the mpich wheel.")
    return Check("mpi", CheckStatus.FAILED, trouble, "Install it again: pip install --force-reinstall mpich mpi4py")


def check_slurm() -> Check:
    if not shutil.which("sbatch"):
        return Check("slurm", CheckStatus.NOT_CHECKED, "there is no sbatch here, so `run` works and `submit` does not")
    if name := slurm.cluster_name():
        return Check("slurm", CheckStatus.OK, f"the cluster {name} answers")
    fix = "If `scontrol ping` fails too, ask the cluster's administrators."
    return Check("slurm", CheckStatus.WARNING, "sbatch is here, and scontrol does not answer", fix)


def check_folder(folder: Path) -> Check:
    """Does what a run does there: it locks, writes, syncs and renames."""
    another = "Keep your runs in another folder, with --dir."
    try:
        scratch = Scratch(folder)
        try:
            free, data, start = shutil.disk_usage(scratch.path).free, os.urandom(WRITTEN_BYTES), time.monotonic()
            with locked(scratch.path / "lock"), replacing(scratch.path / "file") as temporary:
                temporary.write_bytes(data)
            speed = WRITTEN_BYTES / (time.monotonic() - start)
        finally:
            scratch.remove()
    except OSError as error:
        return Check("folder", CheckStatus.FAILED, f"cannot write in {folder}: {error.strerror}", another)
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "a file system"
    detail = f"{folder} is on {kind}, has {free / 1e9:,.1f} GB free, and wrote {speed / 1e6:,.0f} MB/s"
    figures = {"free_bytes": free, "written_bytes_per_second": speed}
    if kind in ("tmpfs", "ramfs"):
        return Check(
            "folder", CheckStatus.WARNING, f"{detail}. That is this machine's memory", another, figures=figures
        )
    if free < MIN_FREE_BYTES:
        return Check("folder", CheckStatus.WARNING, f"{detail}. Checkpoints may not fit", another, figures=figures)
    return Check("folder", CheckStatus.OK, detail, figures=figures)
