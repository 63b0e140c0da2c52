"""Formats the commands' output on stdout. Control characters in users' text are escaped."""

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

_MIN_COLUMNS = 60
_MAX_COLUMNS = 120


def echo(text: str) -> None:
    print(printable(text), flush=True)


def short_path(path: str | os.PathLike[str]) -> str:
    """Relative to the working directory, if the path is inside it."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def quoted_path(path: str | os.PathLike[str]) -> str:
    """A path that can be pasted into a shell command."""
    return shlex.quote(re.sub("^-", "./-", short_path(path)))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Columns that are never cut or wrapped, so that a path can be copied and a line grepped."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_paragraphs(paragraphs: Sequence[tuple[str, str]]) -> str:
    """Each text beside its label. Lines wrap only in a terminal, so that a file's lines can be grepped."""
    indent = max(len(label) + 2 if label else 0 for label, _ in paragraphs)
    columns = sys.maxsize
    if sys.stdout.isatty():
        columns = min(max(shutil.get_terminal_size().columns, _MIN_COLUMNS), _MAX_COLUMNS)
    wrapper = textwrap.TextWrapper(
        columns, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(label.ljust(indent) + printable(text)) for label, text in paragraphs)


def as_json(value: object) -> str:
    """Also encodes numpy's numbers."""
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=lambda number: number.tolist())).decode()
