"""The command `sweep`."""

import sys
from typing import Annotated, Any

import typer

from ddpjobs.cli.live_view import start_and_show
from ddpjobs.cli.options import Wait, positional_words, request_options, script_from, with_request_flags
from ddpjobs.cli.output import echo
from ddpjobs.launch.grid import parse_axis
from ddpjobs.launch.sweeps.request import make_sweep


@with_request_flags()
def sweep(
    context: typer.Context,
    grid: Annotated[
        list[str] | None,
        typer.Option("--grid", metavar="NAME=A,B", help="A script option and the values to try. Repeatable."),
    ] = None,
    pack: Annotated[bool, typer.Option("--pack", help="Submit one job, whose GPUs and cores the runs share.")] = False,
    local: Annotated[bool, typer.Option("--local", help="Like --pack, but run now, without submitting a job.")] = False,
    wait: Wait = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the sbatch script, or with --local the names of the runs.")
    ] = False,
    **flags: Any,
) -> None:
    """Run a script once for each combination of values.

    Each run gets its own directory under --dir. The script gets the ARGS after --, then --NAME VALUE for each grid
    name. If ARGS contain {NAME}, the value goes there instead; {dir} becomes the run's directory.

    By default the runs are submitted as a Slurm job array. With --pack or --local, they share one allocation or
    machine, and each run starts when a GPU and cores are free. -n is the number of ranks of each run.
    """
    words = positional_words(context)
    after_script = words[1:] if flags["module"] is None else words
    more_axes = [word for word in after_script if grid and "=" in word]  # As in --grid a=1,2 b=3,4.
    script = script_from([word for word in words if word not in more_axes], flags["module"])
    axes = [parse_axis(text) for text in sorted((*(grid or ()), *more_axes), key=_position_in_argv)]
    plan = make_sweep(script, axes, context.obj or [], pack=pack, local=local, **request_options(context))
    if not dry_run:
        start_and_show(plan, wait)
    elif local:
        for name in plan.runs:
            echo(name)
    else:
        from ddpjobs.launch.submit import batch_script  # submitit is slow to import.

        print(batch_script(plan), end="")


def _position_in_argv(axis: str) -> int:
    """The parser separates options from positional words, which loses the order of the axes."""
    return next((place for place, word in enumerate(sys.argv) if word in (axis, f"--grid={axis}")), 0)
