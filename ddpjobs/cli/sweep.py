"""The command `sweep`, and the live view of one: a line when a run begins or ends, and at the end a table."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ddpjobs.cli.foreground import Attendance
from ddpjobs.cli.options import INTERRUPTED, Wait, keys_from, plain_words, script_from, with_request_flags
from ddpjobs.cli.output import note, pasteable, say, short_path
from ddpjobs.cli.status_table import status_table
from ddpjobs.config.states import State
from ddpjobs.launch.exit_reason import PACK_WARNS
from ddpjobs.launch.grid import parse_axis
from ddpjobs.launch.local import interrupt_pack
from ddpjobs.launch.start import is_queued
from ddpjobs.launch.start import start as launch
from ddpjobs.launch.status import describe, overall, refresh, watch_all
from ddpjobs.launch.sweep import Sweep
from ddpjobs.launch.sweeps.request import make_sweep
from ddpjobs.launch.sweeps.resume import Plan
from ddpjobs.store.manifest import Manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.text import counted


@with_request_flags()
def sweep(
    context: typer.Context,
    grid: Annotated[
        list[str] | None,
        typer.Option("--grid", metavar="NAME=A,B", help="An option of the script, and its values. Repeatable."),
    ] = None,
    pack: Annotated[bool, typer.Option("--pack", help="One job, in whose slots the runs take turns.")] = False,
    local: Annotated[bool, typer.Option("--local", help="Pack them here and now, with no queue.")] = False,
    wait: Wait = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would run, and write nothing.")] = False,
    **flags: Any,
) -> None:
    """Run a script once for each point of a grid.

    Each run has a folder of its own under --dir, and gets the ARGS and then --NAME VALUE. In ARGS, {NAME} takes the
    value instead, and {dir} is the run's folder. They are queued as a job array, unless --pack or --local gives each a
    GPU and cores of one allocation or machine. -n is the ranks of each.
    """
    given, words = context.params, plain_words(context)
    after_script = words[given["module"] is None :]
    more = [word for word in after_script if grid and "=" in word]  # As in --grid a=1,2 b=3,4.
    plan = make_sweep(
        script_from([word for word in words if word not in more], given["module"]),
        [parse_axis(text) for text in sorted((*(grid or ()), *more), key=_typed_at)],
        context.obj or [],
        pack=pack,
        local=local,
        ranks=given["ranks"],
        template=given["template"],
        dir=given["dir"],
        keys=keys_from(given),
    )
    if not dry_run:
        start(plan, wait)
    elif local:
        for name in plan.runs:
            say(name)
    else:
        from ddpjobs.launch.sweeps.submit import batch_script  # submitit is slow to import.

        print(batch_script(plan), end="")


def _typed_at(axis: str) -> int:
    """The parser keeps the options apart from the plain words."""
    return next((place for place, word in enumerate(sys.argv) if word in (axis, f"--grid={axis}")), 0)


def start(plan: Plan, wait: bool) -> None:
    if not (pack := plan.pack) or is_queued(plan):
        _queue(plan, wait)
        return
    attendance = Attendance()
    view = _View(plan, Sweep(launch(plan, attached=True)))
    attendance.obey(
        pause=lambda: interrupt_pack(view.sweep.folder.pack(pack.id)),
        cancel=lambda now: view.sweep.cancel(now, wait=False),
    )
    say(f"Running {view.what}")
    raise typer.Exit(view.follow(interrupts=lambda: attendance.interrupts))


def _queue(plan: Plan, wait: bool) -> None:
    view = _View(plan, Sweep(launch(plan, attached=False)))
    manifests, where = refresh(view.runs), pasteable(view.sweep.dir)
    jobs = list(dict.fromkeys(run.job_id.partition("_")[0] for run in manifests if run.job_id))
    say(f"Submitted job{'s' * (len(jobs) > 1)} {', '.join(jobs)}: {view.what}")
    if refused := [run for run in manifests if not run.job_id]:
        note(f"ddpjobs: {len(refused)} of the runs could not be queued: {refused[0].reason}")
    if not wait:
        say(f"Follow it with: ddpjobs status {where} --watch")
        raise typer.Exit(State.FAILED.exit_code if refused else 0)
    try:
        raise typer.Exit(view.follow())
    except KeyboardInterrupt:
        note(f"The sweep goes on. To end it: ddpjobs cancel {where}")
        raise typer.Exit(INTERRUPTED) from None


class _View:
    def __init__(self, plan: Plan, sweep: Sweep) -> None:
        self.sweep, self.runs = sweep, [RunFolder(sweep.dir / name) for name in plan.runs]
        packed = f", packed on {counted(plan.pack.nodes, 'node')}" if plan.pack else ""
        self.what = f"{counted(len(self.runs), 'run')} of {plan.record.name}{packed}, in {short_path(sweep.dir)}"
        self._log = sweep.folder.pack(plan.pack.id).launcher_log if plan.pack else None
        self._shown = {run: (State.PENDING, len(plan.runs[run.path.name].attempts)) for run in self.runs}
        self._warned: set[str] = set()

    def follow(self, interrupts: Callable[[], int] = lambda: 0) -> int:
        """Until the runs are over. It returns the exit code."""
        is_cancelling = False
        for manifests in watch_all(self.runs):
            self._pass_on_warnings()
            over = sum(not manifest.state.active for manifest in manifests)
            for run, manifest in zip(self.runs, manifests, strict=True):
                if self._shown[run] != (now := (manifest.state, len(manifest.attempts))) and now[1]:
                    self._shown[run] = now
                    say(f"[{over}/{len(self.runs)}] {run.path.name}: {_news(manifest)}")
            if interrupts() and not is_cancelling:
                is_cancelling = True
                note("Cancelling. Press Ctrl-C again to kill the runs.")
        return self._conclude(manifests)

    def _pass_on_warnings(self) -> None:
        with suppress_and_log(OSError):
            for line in self._log.read_text(errors="replace").splitlines() if self._log else ():
                if line.startswith(PACK_WARNS) and line not in self._warned:
                    self._warned.add(line)
                    note(f"ddpjobs: {line.removeprefix(PACK_WARNS)}")

    def _conclude(self, manifests: list[Manifest]) -> int:
        print("\n" + status_table(list(map(describe, self.runs, manifests))), flush=True)
        states, where = Counter(manifest.state for manifest in manifests), pasteable(self.sweep.dir)
        state = overall(states)
        say(", ".join(f"{count} {one}" for one, count in states.most_common()))
        if failed := [
            run for run, manifest in zip(self.runs, manifests, strict=True) if manifest.state is State.FAILED
        ]:
            say(f"Logs: ddpjobs logs {pasteable(failed[0].path) if failed[0].launcher_log.exists() else where}")
        if state.exit_code:
            say(f"Go on with what did not finish: ddpjobs resume {where}")
        if len(self.sweep.runs) > 1 and any(manifest.step for manifest in manifests):
            say(f"Side by side: ddpjobs compare {where}")
        return state.exit_code


def _news(manifest: Manifest) -> str:
    if manifest.state is State.RUNNING and (slot := manifest.attempts[-1].slot):
        return f"running on {slot}"
    return manifest.state + (f": {manifest.secrets.in_text(manifest.reason)}" if manifest.reason else "")
