"""Printing that keeps users' text as text."""

import os
import re
import shlex
import shutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ddpjobs.util.text import printable

_NARROWEST, _WIDEST = 60, 120


def say(text: str) -> None:
    print(printable(text), flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def short_path(path: str | os.PathLike[str]) -> str:
    """Relative to the working directory, if it lies below that."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def pasteable(path: str | os.PathLike[str]) -> str:
    return shlex.quote(re.sub("^-", "./-", short_path(path)))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Columns that are never cut or wrapped, so that a path can be copied and a line grepped."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def hanging(paragraphs: Sequence[tuple[str, str]]) -> str:
    """Each text beside its label. Only a terminal gets them wrapped, so that a file's lines can be grepped."""
    indent = max(len(label) + 2 if label else 0 for label, _ in paragraphs)
    columns = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST) if sys.stdout.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(
        columns, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(label.ljust(indent) + printable(text)) for label, text in paragraphs)


def as_json(value: object) -> str:
    """A figure may be one of numpy's numbers, which pass for Python's everywhere else."""
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=lambda number: number.tolist())).decode()
