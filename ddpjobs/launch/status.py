"""The true state of runs. run.json has it, unless the run's supervisor was killed or has yet to start."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from ddpjobs.config import slurm
from ddpjobs.config.states import State, Verdict
from ddpjobs.launch.endings import PREEMPTED, SCANCEL, SLURMS_LIMIT, Evidence, judge_unseen
from ddpjobs.store.attempts import concluded, finalise, step_count
from ddpjobs.store.folder import RunFolder
from ddpjobs.store.manifest import Manifest, read_manifest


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


def describe(folder: RunFolder, manifest: Manifest) -> Status:
    now = time.time() if manifest.state is State.RUNNING else None
    ends = [attempt.end or (now if attempt.state is State.RUNNING else None) for attempt in manifest.attempts]
    lengths = [end - attempt.start for attempt, end in zip(manifest.attempts, ends, strict=True) if end]
    return Status(
        dir=str(folder.path),
        name=manifest.name,
        state=manifest.state,
        reason=manifest.reason,
        job_id=manifest.job_id,
        step=step_count(folder, manifest),
        attempts=len(manifest.attempts),
        ranks=manifest.ranks,
        seconds=round(sum(lengths), 3) if ends and all(ends) else None,
    )


def describe_file(path: str) -> Status:
    """The status that a results file tells by itself, away from its run."""
    from ddpjobs.store.results import Results  # pandas is slow to import.

    results = Results(Path(path))
    attempts = results.attempts
    seconds = (attempts["end"] - attempts["start"]).sum(skipna=False)
    return Status(
        dir=os.path.realpath(path),
        name=results.name,
        state=results.state,
        reason=results.reason,
        job_id=next(reversed(attempts["job_id"].tolist()), None) or None,
        step=max(results.steps["step"].tolist(), default=-1) + 1,
        attempts=len(attempts),
        ranks=next(reversed(attempts["world_size"].tolist()), 0),
        seconds=round(float(seconds), 3) if seconds > 0 else None,
    )


def refresh(folders: Sequence[RunFolder]) -> list[Manifest]:
    """Each run's manifest as it should read now. A run found dead is finalised. Slurm is asked once, if at all."""
    manifests = [read_manifest(folder) for folder in folders]
    queue = Queue([manifest for manifest in manifests if _needs_slurm(manifest)])
    return [
        _check(folder, manifest, queue) if manifest.state.active else manifest
        for folder, manifest in zip(folders, manifests, strict=True)
    ]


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
        if job and manifest.launcher == "sbatch" and job.command.endswith(folder.batch_script(manifest.id).name):
            return job
        if manifest.cluster and self._cluster != manifest.cluster:
            raise slurm.SlurmError(f"the job is on the cluster {manifest.cluster}")
        return None if manifest.launcher == "sbatch" else job


def _needs_slurm(manifest: Manifest) -> bool:
    held_here = manifest.launcher != "sbatch" and manifest.holder is not None and manifest.holder.is_here
    return manifest.state.active and manifest.job_id is not None and not held_here


def _check(folder: RunFolder, manifest: Manifest, queue: Queue) -> Manifest:
    if not _needs_slurm(manifest):
        return _check_holder(folder, manifest)
    try:
        job = queue.job_of(folder, manifest)
    except slurm.SlurmError as error:
        if manifest.launcher != "sbatch":
            return _check_holder(folder, manifest)
        if manifest.state is State.RUNNING and _holder_lives(folder, manifest):
            return manifest
        return msgspec.structs.replace(manifest, reason=f"last known state, since {error}")
    if job is None and manifest.state is State.RUNNING:  # A site may hide other people's jobs.
        return _check_holder(folder, manifest)
    if job is None and manifest.state is State.PENDING and folder.manifest.stat().st_uid != os.getuid():
        return msgspec.structs.replace(
            manifest, reason="last known state, since Slurm may show its job to its owner alone"
        )
    if job is None or job.is_over:
        return _conclude(folder, manifest, job.state if job else None)
    if manifest.launcher != "sbatch":
        return _check_holder(folder, manifest)
    if job.is_waiting:
        reason = "" if job.reason == "None" else f"waits in the queue: {job.reason}"
        return msgspec.structs.replace(manifest, state=State.PENDING, reason=reason)
    if job.state in ("SUSPENDED", "STOPPED"):
        return msgspec.structs.replace(manifest, reason="Slurm has suspended it")
    if job.state == "RUNNING" and manifest.state is State.PENDING:  # It is in its set-up lines.
        return msgspec.structs.replace(manifest, state=State.RUNNING, reason="")
    return manifest


def _holder_lives(folder: RunFolder, manifest: Manifest) -> bool:
    return manifest.holder is not None and manifest.holder.is_alive(folder)


def _check_holder(folder: RunFolder, manifest: Manifest) -> Manifest:
    """For a run of which Slurm cannot tell: it lives as long as its holder does."""
    return manifest if _holder_lives(folder, manifest) else _conclude(folder, manifest, None)


def _conclude(folder: RunFolder, seen: Manifest, slurm_state: str | None) -> Manifest:
    if (latest := read_manifest(folder)) != seen:  # It moved on between our two looks.
        return latest
    evidence = Evidence.gather(folder, len(seen.attempts) - 1)
    verdict = judge_unseen(evidence, started=seen.state is State.RUNNING, slurm_state=slurm_state)
    if verdict == SCANCEL and seen.settings.dependency and len(seen.attempts) == seen.resumed_at:
        verdict = Verdict(State.CANCELLED, "by scancel, or by Slurm for a dependency that failed")
    last = seen.attempts[-1] if len(seen.attempts) > seen.resumed_at else None
    if seen.state is State.PENDING and last and last.state is State.PAUSED and verdict in (PREEMPTED, SLURMS_LIMIT):
        verdict = Verdict(State.PAUSED, f"{last.reason}, and did not requeue it")
    if seen.state is State.RUNNING and seen.attempts[-1].end:  # It was killed while it finalised.
        verdict = Verdict(seen.attempts[-1].state, seen.attempts[-1].reason)
    with suppress(OSError):
        if os.access(folder.path, os.W_OK):
            return finalise(folder, seen, verdict)
    return msgspec.structs.replace(concluded(seen, verdict), step=step_count(folder, seen))
