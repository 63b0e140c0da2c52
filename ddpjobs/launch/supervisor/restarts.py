"""Keeps track of the attempts inside one allocation: the fault that ended each, and whether any got further."""

from ddpjobs.launch.restart_policy import FaultFacts
from ddpjobs.launch.supervisor.failing_nodes import can_run_without, failing_nodes
from ddpjobs.store.control_files import Failures, read_progress
from ddpjobs.store.manifest import Fault, Manifest
from ddpjobs.store.own_checkpoints.script_resume import ScriptResume
from ddpjobs.store.restarts import OUT_OF_MEMORY, fault_kind, read_last_step
from ddpjobs.store.run_dir import RunFolder


def find_fault(
    folder: RunFolder, manifest: Manifest, *, hung: bool, has_connected: bool, lost_monitor: bool
) -> Fault | None:
    """For an attempt that has failed by itself. None if the script is to blame, or if the ranks never started."""
    attempt = len(manifest.attempts) - 1
    first, finished = Failures(folder, attempt).first, folder.marked_ranks(attempt, "finished")
    if hung:
        progress = read_progress(folder, attempt)
        return Fault(kind="hang", step=progress.step + 1 if progress else None)
    if len(finished) >= manifest.ranks or (finished and first and first.kind == "disconnected"):
        return None
    if first is None or lost_monitor:  # A monitor or the launcher was killed.
        return Fault(kind="killed") if has_connected or manifest.attempts[-1].is_restart else None
    kind = fault_kind(first)
    if not kind and first.kind == "own" and manifest.attempts[-1].is_restart and not has_connected:
        kind = "network"  # The script has not run. MPI may do better under a new launcher.
    if not kind:
        return None
    may_be_the_node = first.kind == "own" and kind != "hang" and OUT_OF_MEMORY not in first.summary
    step = read_last_step(folder, attempt, first.rank)
    return Fault(kind=kind, host=first.host if may_be_the_node else None, step=step)


class Restarts:
    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        self._folder = folder
        self.first_attempt = len(manifest.attempts) - 1
        self._saved_step = ScriptResume(folder, manifest).step or 0
        self._without_progress = 0
        self._steps_to_fault: tuple[int, ...] = ()

    def facts(self, manifest: Manifest, fault: Fault, own: ScriptResume) -> FaultFacts:
        last = manifest.attempts[-1]
        has_said_so = last.is_restart or bool(self._folder.marked_ranks(len(manifest.attempts) - 1, "resumable"))
        restarts = 0 if (own.step or 0) > self._saved_step else self._without_progress
        steps = (fault.step or 0) - self._saved_step
        return FaultFacts(
            fault=fault,
            previous=manifest.attempts[-2].fault if last.is_restart else None,
            can_resume=has_said_so or own.is_managed or manifest.settings.resumes_script,
            restarts=restarts,
            saved_step=own.step or 0,
            steps_to_fault=(*self._steps_to_fault, steps) if manifest.settings.resumes_script else (),
            max_restarts=manifest.settings.max_restarts,
            spans_nodes=manifest.nodes > 1,
            can_leave_node=restarts >= manifest.settings.max_restarts > 0 and self._can_leave(manifest, fault),
        )

    def _can_leave(self, manifest: Manifest, fault: Fault) -> bool:
        """A packed run's job belongs to its pack."""
        if manifest.launcher != "sbatch" or manifest.pack or not fault.host:
            return False
        manifest.attempts[-1].fault = fault  # It is not on record yet.
        nodes = failing_nodes([manifest])
        return fault.host.partition(".")[0] in nodes and can_run_without(self._folder, nodes)

    def count(self, facts: FaultFacts) -> None:
        self._without_progress = facts.restarts + 1
        self._steps_to_fault = facts.steps_to_fault
        self._saved_step = max(self._saved_step, facts.saved_step)
