"""The commands that make something: run, submit and new."""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from ddpjobs.cli.flags import keys_from, script_from, with_request_flags
from ddpjobs.cli.text import note, pasteable, say, short_path
from ddpjobs.launch import local
from ddpjobs.launch.handle import Run
from ddpjobs.launch.request import Request, make_request
from ddpjobs.launch.starter import copy_starter

INTERRUPTED = 130


@with_request_flags
def run(context: typer.Context, **flags: Any) -> None:
    """Run a script here and now.

    It runs under mpiexec, or under srun inside an allocation. SCRIPT is a Python file, -m MODULE, or a shipped job
    such as uneven-mnist. It gets the ARGS.
    """
    request = _request(context, queue=False)
    interrupts: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: interrupts.append(number))
    started = Run(local.start(request, attached=True).path)
    say(f"Running {request.manifest.name} on {_size(request)}, in {short_path(started.dir)}")

    from ddpjobs.cli.viewer import Viewer

    obeyed = 0
    with Viewer(started) as viewer:
        for manifest in started.watch():
            viewer.update(manifest)
            if len(interrupts) > obeyed:
                obeyed = len(interrupts)
                started.cancel(now=interrupts.count(signal.SIGINT) > 1, wait=False)
                viewer.announce("Cancelling. Press Ctrl-C again to kill the ranks.")
    raise typer.Exit(viewer.conclude())


@with_request_flags
def submit(
    context: typer.Context,
    wait: Annotated[bool, typer.Option("--wait", help="Show its output, and exit with its code.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the sbatch script, and write nothing.")] = False,
    **flags: Any,
) -> None:
    """Put a script in Slurm's queue.

    SCRIPT is a Python file, -m MODULE, or a shipped job such as uneven-mnist. It gets the ARGS.
    """
    from ddpjobs.launch import batch  # submitit is slow to import.

    request = _request(context, queue=True)
    if dry_run:
        print(batch.batch_script(request), end="")
        return
    submitted = Run(batch.submit(request).path)
    where = pasteable(submitted.dir)
    say(
        f"Submitted job {submitted.job_id}: {request.manifest.name} on {_size(request)}, in {short_path(submitted.dir)}"
    )
    if not wait:
        say(f"Follow it with: ddpjobs logs {where} --follow")
        return

    from ddpjobs.cli.viewer import Viewer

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
    known = [flag for parameter in context.command.params for flag in parameter.opts if flag.startswith("--")]
    return make_request(
        script_from(list(given["words"] or []), given["module"], known),
        context.obj,
        queue=queue,
        ranks=given["ranks"],
        template=given["template"],
        dir=given["dir"],
        keys=keys_from(given),
    )


def _size(request: Request) -> str:
    ranks, nodes = request.manifest.ranks, request.manifest.nodes
    return f"{ranks} rank{'s' * (ranks > 1)}" + (f" over {nodes} nodes" if nodes > 1 else "")
