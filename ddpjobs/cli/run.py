"""The commands that start a run: run, submit and resume."""

from typing import Annotated, Any

import typer

from ddpjobs.cli.live_view import start_and_show
from ddpjobs.cli.options import Wait, positional_words, request_options, script_from, with_request_flags
from ddpjobs.cli.output import echo, short_path
from ddpjobs.launch.locate import find_run, find_runs, sweep_named
from ddpjobs.launch.request import make_request
from ddpjobs.launch.resume import Changes, make_resumption
from ddpjobs.launch.sweeps.resume import resume_together, resume_unfinished
from ddpjobs.store.checkpoints import latest_checkpoint
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log


@with_request_flags()
def run(context: typer.Context, **flags: Any) -> None:
    """Run a script on this machine or in the current allocation.

    SCRIPT is a Python file, -m MODULE, or an example job such as uneven-mnist. The ARGS after -- go to the script.
    The ranks start under mpiexec, or under srun inside an allocation. Ctrl-C lets the script save, and cancels the run.
    """
    script = script_from(positional_words(context), flags["module"])
    start_and_show(make_request(script, context.obj or [], queue=False, **request_options(context)), wait=True)


@with_request_flags()
def submit(
    context: typer.Context,
    wait: Wait = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the sbatch script without submitting it.")] = False,
    **flags: Any,
) -> None:
    """Submit a script to Slurm.

    SCRIPT is a Python file, -m MODULE, or an example job such as uneven-mnist. The ARGS after -- go to the script.
    """
    from ddpjobs.launch.submit import batch_script  # submitit is slow to import.

    script = script_from(positional_words(context), flags["module"])
    request = make_request(script, context.obj or [], queue=True, **request_options(context))
    if dry_run:
        print(batch_script(request), end="")
    else:
        start_and_show(request, wait)


@with_request_flags(without=("module", "dir"))
def resume(
    context: typer.Context,
    wait: Wait = False,
    refresh_code: Annotated[
        bool, typer.Option("--refresh-code", help="Use your current code instead of the run's snapshot of it.")
    ] = False,
    **flags: Any,
) -> None:
    """Resume a run from its last checkpoint.

    RUN is the directory or the job id of a run or a sweep. For a sweep, all unfinished runs are resumed. A run that was
    submitted to Slurm is submitted again; a local run resumes locally. Options that you leave out keep their earlier
    values, not the defaults below. The ARGS after -- replace the script's earlier arguments.
    """
    words = positional_words(context)
    if len(words) != 1:
        raise UsageError("resume takes one run, as a directory or a job id. Put the script's arguments after --.")
    changes = Changes(context.obj, refresh_code=refresh_code, **request_options(context))
    if sweep := sweep_named(words[0], folders := find_runs(words[0])):
        if plan := resume_unfinished(folders, changes):
            start_and_show(plan, wait)
        echo(f"{short_path(sweep.path)}: nothing to resume. Every run is finished, running or queued.")
        return
    folder = find_run(words[0])
    request = make_resumption(folder, changes)
    if request is None:
        advice = "To train further, pass new script arguments after --, or use --refresh-code."
        echo(f"{short_path(folder.path)}: already completed. {advice}")
        return
    if request.before.attempts and not latest_checkpoint(folder):
        log.warning("this run has no ddpjobs checkpoint, so the script starts from the beginning.")
    start_and_show(resume_together([request]) if request.before.pack else request, wait)
