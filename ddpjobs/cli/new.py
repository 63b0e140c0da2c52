"""The command `new`, which gives a user their own copies of the templates and the example jobs."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from ddpjobs.cli.options import Verbose
from ddpjobs.cli.output import echo
from ddpjobs.util.errors import UsageError
from ddpjobs.util.resources import shipped


def new(dir: Annotated[Path, typer.Argument(hidden=True)] = Path(), verbose: Verbose = False) -> None:
    """Copy the templates and the example jobs, for you to edit.

    The copies go in DIR/templates and DIR/jobs. DIR defaults to the current directory. Existing files are never
    overwritten.
    """
    for source in sorted([*shipped("templates").glob("*.toml"), *shipped("jobs").glob("*.py")]):
        copy = dir / source.parent.name / source.name
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not (exists := copy.exists() or copy.is_symlink()):
                shutil.copyfile(source, copy)
        except OSError as error:
            raise UsageError(f"cannot create {copy}: {error.strerror}. Choose a writable directory.") from None
        echo(f"kept {copy}, which already exists" if exists else f"created {copy}")
