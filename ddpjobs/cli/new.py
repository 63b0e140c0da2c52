"""`ddpjobs new`: a user's own copies of the templates and the example jobs."""

import shutil
from pathlib import Path
from typing import NamedTuple

from ddpjobs.util.errors import UsageError
from ddpjobs.util.resources import shipped


class Copies(NamedTuple):
    made: list[Path]
    kept: list[Path]
    """Files that were there already, and were left as they are."""


def copy_starter(target: Path) -> Copies:
    copies = Copies([], [])
    for source in sorted([*shipped("templates").glob("*.toml"), *shipped("jobs").glob("*.py")]):
        copy = target / source.parent.name / source.name
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            if copy.exists() or copy.is_symlink():
                copies.kept.append(copy)
            else:
                copies.made.append(Path(shutil.copyfile(source, copy)))
        except OSError as error:
            raise UsageError(f"cannot make {copy}: {error.strerror}. Name a folder that you can write in.") from None
    return copies
