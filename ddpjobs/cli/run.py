"""The commands that start or make something: run, submit, resume and new."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ddpjobs.cli.foreground import Attendance
from ddpjobs.cli.new import copy_starter
from ddpjobs.cli.options import INTERRUPTED, Wait, keys_from, plain_words, script_from, with_request_flags
from ddpjobs.cli.output import note, pasteable, say, short_path
from ddpjobs.cli.sweep import start as start_sweep
from ddpjobs.launch import local
from ddpjobs.launch.locate import find_run, find_runs, sweep_named
from ddpjobs.launch.request import Request, make_request
from ddpjobs.launch.resume import Changes, Resumption, make_resumption
from ddpjobs.launch.run import Run
from ddpjobs.launch.start import start
from ddpjobs.launch.sweeps.resume import resume_together, resume_unfinished
from ddpjobs.util.errors import UsageError
from ddpjobs.util.text import counted


@with_request_flags()
def run(context: typer.Context, **flags: Any) -> None:
    """Run a script here and now.

    It runs under mpiexec, or under srun inside an allocation. SCRIPT is a Python file, -m MODULE, or a shipped job
    such as uneven-mnist. It gets the ARGS.
    """
    _run_here(_request(context, queue=False))


@with_request_flags()
def submit(
    context: typer.Context,
    wait: Wait = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the sbatch script, and write nothing.")] = False,
    **flags: Any,
) -> None:
    """Put a script in Slurm's queue.

    SCRIPT is a Python file, -m MODULE, or a shipped job such as uneven-mnist. It gets the ARGS.
    """
    from ddpjobs.launch import sbatch  # submitit is slow to import.

    request = _request(context, queue=True)
    if dry_run:
        print(sbatch.batch_script(request), end="")
    else:
        _queue(request, wait)


@with_request_flags(without=("module", "dir"))
def resume(
    context: typer.Context,
    wait: Wait = False,
    refresh_code: Annotated[bool, typer.Option("--refresh-code", help="Run the code as it is now.")] = False,
    **flags: Any,
) -> None:
    """Go on with a run, from its last checkpoint.

    It is queued if it was submitted, and otherwise runs here. RUN is its folder or its job id. What is not given
    stays as it was; ARGS replace the script's arguments. Of a sweep, it reruns what did not finish.
    """
    words, given = plain_words(context), context.params
    if len(words) != 1:
        raise UsageError("name one run, by its folder or its job id. The script's own arguments go after --.")
    changes = Changes(context.obj, given["ranks"], given["template"], refresh_code, keys_from(given))
    if sweep := sweep_named(words[0], folders := find_runs(words[0])):
        if plan := resume_unfinished(folders, changes):
            start_sweep(plan, wait)
        else:
            say(f"{short_path(sweep.path)}: nothing to resume, since each run has finished or is still under way.")
        return
    folder = find_run(words[0])
    request = make_resumption(folder, changes)
    if request is None:
        say(f"{short_path(folder.path)}: already completed. To train further, give new arguments or --refresh-code.")
        return
    if request.before.attempts and not folder.list_checkpoints():
        note("It has no checkpoint of ddpjobs, so the script starts from its beginning.")
    if request.before.pack:
        start_sweep(resume_together([request]), wait)
    elif request.manifest.launcher == "sbatch":
        _queue(request, wait)
    else:
        _run_here(request)


def _run_here(request: Request | Resumption) -> None:
    attendance = Attendance()
    started = Run(start(request, attached=True))
    say(f"Running {request.manifest.name} on {_size(request)}, in {short_path(started.dir)}")

    from ddpjobs.cli.live_view import Viewer

    attendance.obey(pause=lambda: local.interrupt(started.folder), cancel=lambda now: started.cancel(now, wait=False))
    with Viewer(started, interrupts=lambda: attendance.interrupts) as viewer:
        for manifest in started.watch():
            viewer.update(manifest)
    raise typer.Exit(viewer.conclude())


def _queue(request: Request | Resumption, wait: bool) -> None:
    submitted = Run(start(request, attached=False))
    where = pasteable(submitted.dir)
    say(
        f"Submitted job {submitted.job_id}: {request.manifest.name} on {_size(request)}, in {short_path(submitted.dir)}"
    )
    if not wait:
        say(f"Follow it with: ddpjobs logs {where} --follow")
        return

    from ddpjobs.cli.live_view import Viewer

    try:
        with Viewer(submitted) as viewer:
            for manifest in submitted.watch():
                viewer.update(manifest)
    except KeyboardInterrupt:
        note(f"The job goes on. To end it: ddpjobs cancel {where}")
        raise typer.Exit(INTERRUPTED) from None
    raise typer.Exit(viewer.conclude())


def new(dir: Annotated[Path, typer.Argument(hidden=True)] = Path()) -> None:
    """Copy the templates and the example jobs, to edit.

    They go to templates/ and jobs/ under DIR, which is the working directory by default. It overwrites nothing.
    """
    copies = copy_starter(dir)
    for path in copies.made:
        say(f"made {path}")
    for path in copies.kept:
        say(f"kept {path}, which was there")


def _request(context: typer.Context, *, queue: bool) -> Request:
    given = context.params
    return make_request(
        script_from(plain_words(context), given["module"]),
        context.obj or [],
        queue=queue,
        ranks=given["ranks"],
        template=given["template"],
        dir=given["dir"],
        keys=keys_from(given),
    )


def _size(request: Request | Resumption) -> str:
    ranks, nodes = request.manifest.ranks, request.manifest.nodes
    return counted(ranks, "rank") + (f" over {nodes} nodes" if nodes > 1 else "")
