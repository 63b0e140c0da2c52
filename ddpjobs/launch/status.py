"""Finds and polls the state of runs. run.json has it, unless the supervisor was killed or has yet to start."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ddpjobs.cluster import slurm
from ddpjobs.config.states import Outcome, State
from ddpjobs.launch.exit_reason import PREEMPTED, SCANCEL, SLURM_TIME_LIMIT, Evidence, judge_unseen
from ddpjobs.launch.outlook import Outlook, read_outlook
from ddpjobs.launch.restart_policy import not_requeued
from ddpjobs.store.attempts import concluded, finalise, step_count
from ddpjobs.store.control_files import cancel_requested, latest_progress, read_long_work
from ddpjobs.store.live_warnings import read_live_warnings
from ddpjobs.store.manifest import Manifest, Restart, Slot, read_manifest
from ddpjobs.store.owner import HEARTBEAT_SECONDS
from ddpjobs.store.run_dir import RunFolder, batch_script_name
from ddpjobs.store.sweep_dir import pack_of
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.process import sleep_unless_it_ends

if TYPE_CHECKING:
    from ddpjobs.store.results import Results

ASK_SLURM_SECONDS = (2.0, 60.0)
"""The first and the longest pause between two questions about a job. Each pause is twice the last."""
_WORST_FIRST = (
    *(State.RUNNING, State.PENDING, State.FAILED, State.TIMEOUT),
    *(State.CANCELLED, State.PAUSED, State.STOPPED, State.COMPLETED, State.UNKNOWN),
)


class Placed(msgspec.Struct, frozen=True, kw_only=True):
    """The GPU that a rank was assigned, and the GPUs on which NVML saw its processes."""

    rank: int
    host: str
    gpu: str
    """Its entry of CUDA_VISIBLE_DEVICES."""
    gpu_uuid: str | None
    """None if NVML could not be asked."""
    seen_on: list[str]
    ok: bool | None
    """Whether the rank was seen on its own GPU and on no other. None if that is unknown."""


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """One object of `status --json`."""

    dir: str
    name: str
    state: State
    reason: str
    job_id: str | None
    step: int
    attempts: int
    ranks: int
    seconds: float | None
    """The time that its attempts have run. None if there was none, or if nothing saw one end."""
    goodput: float | None = None
    """The share of that time that went into steps which were kept. While the run is running, it is an estimate."""
    outlook: Outlook | None = None
    """For a run that has begun to train and has not finished."""
    restarts: list[Restart] = []
    grid: dict[str, str] = {}
    slot: Slot | None = None
    """That of a packed run's last attempt."""
    placement: list[Placed] = []
    """For a run of a sweep, once it is over."""
    warnings: dict[str, str] = {}
    """What the ranks of the last attempt warned of, by cause."""


def overall(states: Iterable[State]) -> State:
    """The state of several runs together."""
    return min(states, key=_WORST_FIRST.index)


def describe(folder: RunFolder, manifest: Manifest) -> Status:
    now = time.time() if manifest.state is State.RUNNING else None
    ends = [attempt.end or (now if attempt.state is State.RUNNING else None) for attempt in manifest.attempts]
    lengths = [end - attempt.start for attempt, end in zip(manifest.attempts, ends, strict=True) if end]
    work = read_long_work(folder, len(manifest.attempts) - 1) if manifest.state is State.RUNNING else None
    warnings = read_live_warnings(folder, len(manifest.attempts) - 1)
    secrets = manifest.secrets
    return Status(
        dir=str(folder.path),
        name=secrets.in_text(manifest.name),
        state=manifest.state,
        reason=secrets.in_text(manifest.reason) or str(work or ""),
        job_id=manifest.job_id,
        step=step_count(folder, manifest),
        attempts=len(manifest.attempts),
        ranks=manifest.ranks,
        seconds=round(sum(lengths), 3) if ends and all(ends) else None,
        goodput=_goodput_so_far(folder, sum(lengths)) if manifest.state is State.RUNNING else manifest.goodput,
        outlook=read_outlook(folder, manifest, time.time()),
        restarts=[
            Restart(attempt=number, time=new.start, cause=old.fault_kind, reason=secrets.in_text(old.reason))
            for number, (old, new) in enumerate(pairwise(manifest.attempts), 1)
            if new.is_restart
        ],
        grid=secrets.in_table(manifest.grid),
        slot=manifest.attempts[-1].slot if manifest.attempts else None,
        placement=_placement(folder) if manifest.sweep and manifest.attempts and not manifest.state.active else [],
        warnings={warning.cause: secrets.in_output(warning.message) for warning in warnings},
    )


def _goodput_so_far(folder: RunFolder, seconds: float) -> float | None:
    progress = latest_progress(folder)
    if not (progress and progress.mean_step_seconds and seconds > 0):
        return None
    return min(1.0, progress.step * progress.mean_step_seconds / seconds)


def _placement(folder: RunFolder) -> list[Placed]:
    with suppress_and_log(OSError, UsageError):
        return _placement_in(folder.results, folder.results.stat().st_mtime_ns)
    return []


@cache
def _placement_in(results: Path, _written: int) -> list[Placed]:
    from ddpjobs.store.results import Results  # h5py is slow to import.

    return _placement_of(Results(results, only=("ranks", "gpu_processes")))


def _placement_of(results: "Results") -> list[Placed]:
    """For each rank that had a GPU, in the last attempt in which any had."""
    ranks = results.arrays("ranks")
    sightings = results.arrays("gpu_processes")
    attempts, _ = (ranks["gpu"] != "").nonzero()
    if not len(attempts):
        return []
    attempt = attempts.max()
    placed = []
    for rank in (ranks["gpu"][attempt] != "").nonzero()[0].tolist():
        host, gpu, uuid = (ranks[column][attempt, rank] for column in ("host", "gpu", "gpu_uuid"))
        seen_on = sorted(set(sightings["uuid"][(sightings["attempt"] == attempt) & (sightings["rank"] == rank)]))
        ok = seen_on == [uuid] if seen_on and uuid else None
        placed.append(Placed(rank=rank, host=host, gpu=gpu, gpu_uuid=uuid or None, seen_on=seen_on, ok=ok))
    return placed


def describe_file(path: str) -> Status:
    """The status of a results file that has no run folder."""
    from ddpjobs.store.hdf5.goodput import restarts
    from ddpjobs.store.results import Results  # pandas is slow to import.

    results = Results(Path(path), sparing=True)
    attempts = results.attempts
    seconds = (attempts["end"] - attempts["start"]).sum(skipna=False)
    return Status(
        dir=os.path.realpath(path),
        name=results.name,
        state=results.state,
        reason=results.reason,
        job_id=next(reversed(attempts["job_id"].tolist()), None) or None,
        step=int(results.dense_steps["step"].max(initial=-1)) + 1,
        attempts=len(attempts),
        ranks=next(reversed(attempts["world_size"].tolist()), 0),
        seconds=round(float(seconds), 3) if seconds > 0 else None,
        goodput=results.goodput,
        restarts=restarts(results.arrays("attempts")),
        grid=results.grid,
        placement=_placement_of(results) if results.grid else [],
    )


def refresh(folders: Sequence[RunFolder]) -> list[Manifest]:
    """Each run's manifest as it should read now. A run found dead is finalised. Slurm is asked once, if at all."""
    manifests = [read_manifest(folder) for folder in folders]
    queue = Queue([manifest for manifest in manifests if _needs_slurm(manifest)])
    return [
        _check(folder, manifest, queue) if manifest.state.active else manifest
        for folder, manifest in zip(folders, manifests, strict=True)
    ]


class _Watcher:
    """`refresh` for a loop. Sites forbid polling, so it asks Slurm seldom, and never while a run has a heartbeat."""

    def __init__(self) -> None:
        self._answers: dict[RunFolder, tuple[Manifest, Manifest]] = {}
        """What run.json held when Slurm was last asked, and what followed from the answer."""
        self._touched: dict[RunFolder, tuple[float, float]] = {}
        """The modification time of each run.json, and when that was first seen."""
        self._pause = ASK_SLURM_SECONDS[0]
        self._next_question = 0.0

    def refresh(self, folders: Sequence[RunFolder]) -> list[Manifest]:
        written, now = {folder: read_manifest(folder) for folder in folders}, time.monotonic()
        in_slurm = {folder: manifest for folder, manifest in written.items() if _needs_slurm(manifest)}
        latest = {folder: answer for folder, (asked, answer) in self._answers.items() if asked == in_slurm.get(folder)}
        to_check = [folder for folder in written if folder not in in_slurm and written[folder].state.active]
        is_first, has_silent = not self._next_question, self._has_silent(in_slurm, now)
        if in_slurm and (is_first or (has_silent and now >= self._next_question)):
            to_check += in_slurm
            self._next_question, self._pause = now + self._pause, min(2 * self._pause, ASK_SLURM_SECONDS[1])
        for folder, checked in zip(to_check, refresh(to_check), strict=True):
            self._answers[folder], latest[folder] = (written[folder], checked), checked
        return [latest.get(folder, written[folder]) for folder in folders]

    def _has_silent(self, runs: dict[RunFolder, Manifest], now: float) -> bool:
        """A running job's supervisor touches run.json. One such run speaks for the others of its pack."""
        alive = set()
        for folder, manifest in runs.items():
            if manifest.state is State.RUNNING:
                touched = folder.manifest.stat().st_mtime
                if self._touched.get(folder, (None,))[0] != touched:
                    self._touched[folder] = touched, now
                if now - self._touched[folder][1] < HEARTBEAT_SECONDS + 2:
                    alive.add(manifest.job_id)
        return any(manifest.job_id not in alive for manifest in runs.values())


def watch_all(folders: Sequence[RunFolder]) -> Iterator[list[Manifest]]:
    """Yields the manifests until every run has ended. It polls less often the longer nothing changes."""
    watcher = _Watcher()
    latest, since = dict(zip(folders, watcher.refresh(folders), strict=True)), time.monotonic()
    while True:
        yield list(latest.values())
        if not (active := [folder for folder, manifest in latest.items() if manifest.state.active]):
            break
        _pause([latest[folder] for folder in active], time.monotonic() - since)
        if (news := latest | dict(zip(active, watcher.refresh(active), strict=True))) != latest:
            latest, since = news, time.monotonic()
    # A run's end is written under its lock. A caller that copies or deletes the folder must not meet that lock.
    end = time.monotonic() + 1
    while any(folder.lock.exists() for folder in folders) and time.monotonic() < end:
        time.sleep(0.005)


def _pause(active: Sequence[Manifest], unchanged_seconds: float) -> None:
    owner = active[0].owner
    if len(active) == 1 and owner and owner.is_here:  # Each poll takes a rank's core for a moment.
        time.sleep(0.02)  # The owner may have ended some time ago.
        sleep_unless_it_ends(owner.pid, min(max(0.03, unchanged_seconds / 10), 0.98))
    else:
        longest = min(0.25 * len(active), 10.0 if any(map(_needs_slurm, active)) else 1.0)
        time.sleep(min(max(0.05, len(active) / 100, unchanged_seconds / 20), longest))


class Queue:
    """What Slurm knows of some runs."""

    def __init__(self, manifests: Sequence[Manifest]) -> None:
        self._ids = {manifest.job_id for manifest in manifests if manifest.job_id}

    @cached_property
    def _answer(self) -> dict[str, slurm.QueuedJob] | slurm.SlurmError:
        try:
            return slurm.jobs(self._ids)
        except slurm.SlurmError as error:
            return error

    @cached_property
    def _cluster(self) -> str | None:
        return slurm.cluster_name()

    def job_of(self, folder: RunFolder, manifest: Manifest) -> slurm.QueuedJob | None:
        """The run's job, or None if Slurm has forgotten it. Raises SlurmError if that cannot be told from here."""
        if isinstance(self._answer, slurm.SlurmError):
            raise self._answer
        job = self._answer.get(manifest.job_id or "")
        # Job ids come round again, and each cluster has its own.
        scripts = tuple(batch_script_name(owner) for owner in (manifest.id, manifest.sweep) if owner)
        if job and manifest.launcher == "sbatch" and job.command.endswith(scripts):
            return job
        if manifest.cluster and self._cluster != manifest.cluster:
            raise slurm.SlurmError(f"the job is on another cluster, {manifest.cluster}")
        return None if manifest.launcher == "sbatch" else job


def _needs_slurm(manifest: Manifest) -> bool:
    owner_reports = manifest.launcher != "sbatch" and (manifest.pack or (manifest.owner and manifest.owner.is_here))
    return manifest.state.active and manifest.job_id is not None and not owner_reports


def _check(folder: RunFolder, manifest: Manifest, queue: Queue) -> Manifest:
    if not _needs_slurm(manifest):
        return _check_owner(folder, manifest)
    try:
        job = queue.job_of(folder, manifest)
    except slurm.SlurmError as error:
        if manifest.launcher != "sbatch":
            return _check_owner(folder, manifest)
        if manifest.state is State.RUNNING and _owner_is_alive(folder, manifest):
            return manifest
        return msgspec.structs.replace(
            manifest, reason=f"this is the last known state; Slurm could not be asked: {error}"
        )
    if job is None and manifest.state is State.RUNNING:  # A site may hide other people's jobs.
        return _check_owner(folder, manifest)
    if job is None and manifest.state is State.PENDING and folder.manifest.stat().st_uid != os.getuid():
        return msgspec.structs.replace(
            manifest, reason="this is the last known state; the job is another user's, and Slurm does not list it"
        )
    if job is None or job.is_over:
        return _conclude(folder, manifest, job.state if job else None)
    if manifest.launcher != "sbatch":
        return _check_owner(folder, manifest)
    if job.is_waiting:
        reason = "" if job.reason == "None" else f"waiting in the queue: {job.reason}"
        return msgspec.structs.replace(manifest, state=State.PENDING, reason=reason)
    if job.state in ("SUSPENDED", "STOPPED"):
        return msgspec.structs.replace(manifest, reason="Slurm has suspended the job")
    if job.is_running and manifest.state is State.PENDING and not manifest.pack:  # It is in its setup lines.
        return msgspec.structs.replace(manifest, state=State.RUNNING, reason="")
    return manifest


def _owner_is_alive(folder: RunFolder, manifest: Manifest) -> bool:
    if pack := pack_of(folder, manifest):
        with suppress_and_log(UsageError):  # The run has been moved out of its sweep.
            if (head := pack.read().owner) and head.is_alive(pack):
                return True
        if manifest.state is State.PENDING:
            return False
    return manifest.owner is not None and manifest.owner.is_alive(folder)


def _check_owner(folder: RunFolder, manifest: Manifest) -> Manifest:
    """If Slurm cannot tell, a run is alive as long as its owner is."""
    return manifest if _owner_is_alive(folder, manifest) else _conclude(folder, manifest, None)


def _conclude(folder: RunFolder, seen: Manifest, slurm_state: str | None) -> Manifest:
    if (latest := read_manifest(folder)) != seen:  # It changed while Slurm was being asked.
        return latest
    if (pack := pack_of(folder, seen)) and seen.state is State.PENDING:
        evidence = Evidence.of_pack(pack, cancel_requested=cancel_requested(folder) is not None)
    else:
        evidence = Evidence.gather(folder, len(seen.attempts) - 1, pack)
    outcome = judge_unseen(evidence, started=seen.state is State.RUNNING, slurm_state=slurm_state)
    if outcome == SCANCEL and seen.settings.dependency and len(seen.attempts) == seen.resumed_at:
        outcome = Outcome(State.CANCELLED, "either by scancel, or by Slurm because a dependency failed")
    last = seen.attempts[-1] if len(seen.attempts) > seen.resumed_at else None
    if seen.state is State.PENDING and last and last.state is State.PAUSED and outcome in (PREEMPTED, SLURM_TIME_LIMIT):
        outcome = not_requeued(Outcome(State.PAUSED, last.reason), "Slurm ended the job first")
    if seen.state is State.RUNNING and seen.attempts[-1].end:  # It was killed while it finalised.
        outcome = Outcome(seen.attempts[-1].state, seen.attempts[-1].reason)
    with suppress_and_log(OSError):
        if os.access(folder.path, os.W_OK):
            return finalise(folder, seen, outcome)
    return msgspec.structs.replace(concluded(seen, outcome), step=step_count(folder, seen))
