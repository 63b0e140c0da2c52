"""The live view of a sweep: a line when a run starts or ends, and at the end the table of its runs."""

from collections import Counter
from pathlib import Path

from ddpjobs.cli.foreground import SignalGuard
from ddpjobs.cli.live_view import LiveView
from ddpjobs.cli.output import echo, quoted_path
from ddpjobs.cli.status_table import status_table
from ddpjobs.config.states import State
from ddpjobs.launch import local
from ddpjobs.launch.exit_reason import PACK_WARNS
from ddpjobs.launch.locate import runs_in
from ddpjobs.launch.status import describe, overall
from ddpjobs.launch.sweeps.resume import Plan
from ddpjobs.store.manifest import Manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import SweepFolder
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.text import counted


class SweepView(LiveView):
    follow_command = "ddpjobs status {} --watch"

    def __init__(self, path: Path, plan: Plan, guard: SignalGuard | None) -> None:
        runs = [RunFolder(path / name) for name in plan.runs]
        packed = f", packed on {counted(plan.pack.nodes, 'node')}" if plan.pack else ""
        super().__init__(path, runs, f"{counted(len(runs), 'run')} of {plan.record.name}{packed}", guard)
        self._pack = SweepFolder(path).pack(plan.pack.id) if plan.pack else None
        self._shown = {run: (State.PENDING, len(plan.runs[run.path.name].attempts)) for run in runs}
        self._shown_warnings: set[str] = set()

    def _pause(self) -> bool:
        return self._pack is not None and local.interrupt_pack(self._pack)

    def _update(self, manifests: list[Manifest]) -> None:
        self._show_pack_warnings()
        ended = sum(not manifest.state.active for manifest in manifests)
        for run, manifest in zip(self._runs, manifests, strict=True):
            if manifest.attempts and self._shown[run] != (current := (manifest.state, len(manifest.attempts))):
                self._shown[run] = current
                echo(f"[{ended}/{len(self._runs)}] {run.path.name}: {_state_text(manifest)}")

    def _show_pack_warnings(self) -> None:
        with suppress_and_log(OSError):
            for line in self._pack.launcher_log.read_text(errors="replace").splitlines() if self._pack else ():
                if line.startswith(PACK_WARNS) and line not in self._shown_warnings:
                    self._shown_warnings.add(line)
                    log.warning(line.removeprefix(PACK_WARNS))

    def _summarize(self, manifests: list[Manifest]) -> None:
        print("\n" + status_table(list(map(describe, self._runs, manifests))), flush=True)
        states = Counter(manifest.state for manifest in manifests)
        sweep = quoted_path(self._path)
        echo(", ".join(f"{count} {state}" for state, count in states.most_common()))
        failed = [run for run, manifest in zip(self._runs, manifests, strict=True) if manifest.state is State.FAILED]
        if failed:
            echo(f"Logs: ddpjobs logs {quoted_path(failed[0].path) if failed[0].launcher_log.exists() else sweep}")
        if overall(states).exit_code:
            echo(f"To resume the unfinished runs: ddpjobs resume {sweep}")
        if len(runs_in(self._path)) > 1 and any(manifest.step for manifest in manifests):
            echo(f"To compare the runs: ddpjobs compare {sweep}")


def _state_text(manifest: Manifest) -> str:
    if manifest.state is State.RUNNING and (slot := manifest.attempts[-1].slot):
        return f"running on {slot}"
    return manifest.state + (f": {manifest.secrets.in_text(manifest.reason)}" if manifest.reason else "")
