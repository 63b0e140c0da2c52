"""The command `new`, which copies the templates and the example jobs, or makes a template from an sbatch script."""

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from ddpjobs.cli.options import Verbose
from ddpjobs.cli.output import echo
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import mode_of, read_text, replacing
from ddpjobs.util.resources import shipped

_FROM_HELP = "Turn this sbatch script into a template, and print the submit command for it."
_QUOTED_LENGTH = 100


def new(
    dir: Annotated[Path, typer.Argument(hidden=True)] = Path(),
    sbatch_script: Annotated[Path | None, typer.Option("--from", metavar="SBATCH_SCRIPT", help=_FROM_HELP)] = None,
    verbose: Verbose = False,
) -> None:
    """Copy the templates and the example jobs, or make a template from an sbatch script.

    The files go in DIR/templates and DIR/jobs. DIR defaults to the current directory. Existing files are never
    overwritten.
    """
    if sbatch_script:
        _from_sbatch(sbatch_script, dir / "templates" / f"{sbatch_script.stem}.toml")
        return
    for source in sorted([*shipped("templates").glob("*.toml"), *shipped("jobs").glob("*.py")]):
        copy = dir / source.parent.name / source.name
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not (exists := copy.exists() or copy.is_symlink()):
                shutil.copyfile(source, copy)
        except OSError as error:
            raise UsageError(f"cannot create {copy}: {error.strerror}. Choose a writable directory.") from None
        echo(f"kept {copy}, which already exists" if exists else f"created {copy}")


def _from_sbatch(script: Path, template: Path) -> None:
    from ddpjobs.launch.from_sbatch.convert import convert

    conversion = convert(script, template)
    if os.path.lexists(template) and read_text(template) != conversion.template:
        raise UsageError(f"{template} already exists, with other settings. Move it away, or give another directory.")
    try:
        template.parent.mkdir(parents=True, exist_ok=True)
        with replacing(template, durable=False, mode=mode_of(script)) as temporary:  # The script may hold secrets.
            temporary.write_text(conversion.template, encoding="utf-8", errors="surrogateescape")
    except OSError as error:
        raise UsageError(f"cannot create {template}: {error.strerror}. Choose a writable directory.") from None
    lines = [f"created {template}"]
    if conversion.left_out:
        lines += ["", "Left out:"]
    for why in dict.fromkeys(one.why for one in conversion.left_out):
        lines += [f"  line {one.line}: {_quoted(one.text)}" for one in conversion.left_out if one.why == why]
        lines.append(f"      {why}")
    if conversion.notes:
        lines += ["", "Check:", *(f"  {note}" for note in conversion.notes)]
    for line in [*lines, "", "Submit with:", f"  {conversion.command}"]:
        echo(line)


def _quoted(text: str) -> str:
    line = " ".join(text.replace("\\\n", " ").split())
    return line if len(line) <= _QUOTED_LENGTH else f"{line[:_QUOTED_LENGTH]}..."
