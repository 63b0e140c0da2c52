"""Printing that keeps users' text as text."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: str) -> None:
    print(plain(text), flush=True)


def note(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def short_path(path: str | os.PathLike[str]) -> str:
    """Relative to the working directory, if it lies below that."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def pasteable(path: str | os.PathLike[str]) -> str:
    return shlex.quote(re.sub("^-", "./-", short_path(path)))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Columns that are never cut or wrapped, so that a path can be copied and a line grepped."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
