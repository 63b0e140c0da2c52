"""What follows an attempt: the run is over, or waits to be resumed, or goes back in the queue."""

from typing import Literal, NamedTuple

from ddpjobs.cluster import slurm
from ddpjobs.config.states import Outcome, State
from ddpjobs.store.manifest import Manifest
from ddpjobs.util.text import counted

Interruption = Literal["limit", "signal", "lost", "slurm"]
"""`lost`: a node or the network went down. `slurm`: Slurm took the job away, and requeues it by itself."""

_TOO_LATE = Outcome(State.PAUSED, "it began too late in its pack to finish or to save, so its next attempt begins anew")


class AttemptEnd(NamedTuple):
    verdict: Outcome
    interruption: Interruption | None = None
    """Set where another attempt could go on."""


class RestartDecision(NamedTuple):
    verdict: Outcome
    requeue: Literal["by us", "by slurm"] | None = None


def attempts_used_up(manifest: Manifest) -> str | None:
    """The reason, if the run may not start again by itself."""
    if len(manifest.attempts) - manifest.resumed_at < (most := manifest.settings.max_attempts):
        return None
    return f"it has had its {counted(most, 'attempt')} (max_attempts)"


def decide_restart(
    ending: AttemptEnd, manifest: Manifest, *, has_checkpoint: bool, advanced: bool, cut_short: bool = False
) -> RestartDecision:
    """`advanced`: this attempt wrote a checkpoint. `cut_short`: it began late in its pack, and met the limit."""
    (verdict, interruption), queued = ending, manifest.launcher == "sbatch"
    if cut_short and manifest.settings.on_limit != "stop" and not (verdict.state is State.PAUSED and advanced):
        verdict, interruption = _TOO_LATE, "signal"  # With a whole allocation before it, it may do better.
    if interruption is None or interruption == "slurm":
        return RestartDecision(verdict, "by slurm" if interruption and queued else None)
    if interruption == "limit":
        asked = manifest.settings.on_limit
        if verdict.state is not State.PAUSED and not (asked == "requeue" if asked else has_checkpoint):
            return RestartDecision(verdict)
        if not advanced:
            tracks = has_checkpoint or verdict.state is State.PAUSED
            return RestartDecision(
                Outcome(
                    State.TIMEOUT,
                    f"{verdict.reason}, and made no progress that it could save, so another attempt would do no better."
                    " Raise time, or shorten the start" + ", and save with job.track" * (not tracks) + ".",
                )
            )
    if interruption == "lost":
        failed_before = len(manifest.attempts) > 1 and manifest.attempts[-2].state is State.FAILED
        if not has_checkpoint or (failed_before and not advanced):
            return RestartDecision(verdict)
    if queued and (used_up := attempts_used_up(manifest)):
        return RestartDecision(Outcome(verdict.state, f"{verdict.reason.rstrip('.')}, and {used_up}"))
    return RestartDecision(verdict, "by us" if queued else None)


def requeue(job_id: str, *, timed_out: bool) -> str | None:
    """Returns why not, if it was not done. Slurm ends this process a moment later."""
    try:
        job = slurm.jobs([job_id]).get(job_id)
        if job and job.is_waiting:
            return None
        if not (job and (job.is_running or timed_out)):  # A requeue would bring a cancelled job back.
            return "Slurm is ending the job"
        slurm.requeue_job(job_id)
    except slurm.SlurmError as error:
        return f"Slurm would not requeue it ({error})"
    return None
