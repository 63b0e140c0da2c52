"""Finds the table in the text of `nvidia-smi --query-gpu=... --format=csv`, and each column's field.

Without a header, the fields are guessed from the look of the cells, such as their units.
"""

import csv
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ddpjobs.analysis.importers.smi_cells import is_time, measure
from ddpjobs.analysis.importers.smi_fields import IMPORTED, header_in, in_another_unit
from ddpjobs.analysis.importers.sources import ForeignFileError
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log

_SEPARATORS = "\t;|,"
_TITLE_LINES = 200
_TELLING_ROWS = 2000
_LINE = re.compile(r"[^\n]+")
_LABEL = re.compile(r"^ {0,9}([\w.-]{1,64}): ", re.MULTILINE)
"""What `srun --label` and pdsh put before each line."""
_COMMA_IN_A_NUMBER = re.compile(r"\d+,\d\d ?W|(?<=, )\d+,\d{3} ?(MiB|MHz)", re.IGNORECASE)
_DIGIT = re.compile(r"\d")
_WITH_UNIT = re.compile(r"\d[\d.,]*\s?(W|MiB|MHz)", re.IGNORECASE)
# What a column's cells look like, for a file without a header. The first that fits is taken.
_LOOKS = {
    "uuid": r"GPU-[\da-f-]+",
    "pci.bus_id": r"[\da-f]+:[\da-f]+:[\da-f]+\.\d",
    "name": r"(NVIDIA|Tesla|GeForce|Quadro|TITAN|GRID|A100)\b.*",
    "clocks_event_reasons.active": r"0x[\da-f]{16}",
    "power.draw": r"[\d.,]+\s?W",
    "utilization.gpu": r"[\d.,]+\s?%",
    "memory.used": r"[\d.,]+\s?MiB",
    "clocks.sm": r"[\d.,]+\s?MHz",
    "index": r"\d|1[0-5]",
    "temperature.gpu": r"\d{2,3}",
}


@dataclass(frozen=True)
class SmiTable:
    cells: dict[str, list[str]]
    """By nvidia-smi's name for the field."""
    lines: list[int]
    """Each row's line in the file."""
    guessed: dict[str, int]
    """Without a header, the column that was taken for each field, counted from 1."""
    skipped: int
    """The number of lines that are not rows: notices and truncated lines."""
    labels: list[str]
    """The labels that a launcher put before the lines."""


class _Layout(NamedTuple):
    separator: str
    line: int
    """The table's first line."""
    row: list[str]
    """The cells of that line."""
    header: list[str] | None


def find_table(path: Path, text: str) -> SmiTable | None:
    """None if the text is not nvidia-smi's."""
    if not (layout := _layout(_LABEL.sub("", head := _head(text)))):
        return None
    separator, first_line, first_row, header = layout
    first = head.split("\n")[first_line - 1]
    labels = []
    _check_first_row(path, layout, first[:2000])
    if _LABEL.match(first):
        text, labels = _LABEL.sub("", text), sorted({match[1] for match in _LABEL.finditer(text)})
    width = len(first_row)
    if header:
        places = {field: header.index(field) for field in header if field in IMPORTED}
    else:
        rows = (row[:width] for line, row in _rows(text, separator) if line >= first_line and len(row) >= width)
        places = _guessed_places(list(islice(rows, _TELLING_ROWS)))
    cells: dict[str, list[str]] = {field: [] for field in places}
    columns = [(cells[field].append, place) for field, place in places.items()]
    lines = []
    skipped = 0
    key = places.get("timestamp")
    for line, row in _rows(text, separator):
        if line < first_line:
            continue
        if not (len(row) > (key or 0) and row[key or 0][:1].isdecimal()) and (names := header_in(_trimmed(row))):
            if header and names != header:
                raise UsageError(
                    f"{path}, line {line}: the header changes here. Split the file here, and import both parts."
                )
        elif _is_sample(row, width, key):
            lines.append(line)
            for append, place in columns:
                append(sys.intern(row[place]))  # Most cells repeat.
        else:
            skipped += 1
    last = next((field for field, place in places.items() if place == width - 1), None)
    if last and not text.endswith("\n") and lines[-1:] == [text.count("\n") + 1] and _is_cut(cells[last]):
        cells = {field: values[:-1] for field, values in cells.items()}
        lines = lines[:-1]
        skipped = skipped + 1
    if not lines:
        raise ForeignFileError(
            path,
            f"has an nvidia-smi header, but no row with {width} cells",
            "Check that the file is complete, and that commas are not used both between cells and in numbers.",
        )
    guessed = {} if header else {field: place + 1 for field, place in places.items()}
    return SmiTable(cells, lines, guessed, skipped, labels)


def _head(text: str) -> str:
    return "\n".join(text[: 1 << 20].split("\n", _TITLE_LINES)[:_TITLE_LINES])


def _layout(head: str) -> _Layout | None:
    found = []
    for separator in _SEPARATORS:
        for line, row in _rows(head, separator):
            header = header_in(row := _trimmed(row))
            if header or (any(map(is_time, row)) and any(map(_WITH_UNIT.fullmatch, row))):
                found.append(_Layout(separator, line, row, header))
                break
    return max(found, key=lambda layout: (bool(layout.header), len(layout.row)), default=None)


def _check_first_row(path: Path, layout: _Layout, text: str) -> None:
    """Refuses what would be read as other figures than it means."""
    where = f"{path}, line {layout.line}"
    if layout.header and (cell := in_another_unit(layout.row)):
        raise UsageError(f"{where}: {cell[:60]!r} is not in nvidia-smi's unit. Import the file as nvidia-smi wrote it.")
    if not layout.header and layout.separator == "," and '"' not in text and (cut := _COMMA_IN_A_NUMBER.search(text)):
        raise UsageError(
            f"{where}: {cut[0]!r} may be one cell or two, because commas also separate the cells."
            " Save the file with ; as the separator, or import it as nvidia-smi wrote it."
        )


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """With their lines' numbers. Line by line, so that a stray quote spoils one row and not the rest."""
    number, end = 1, 0
    for match in _LINE.finditer(text):
        number, end, line = number + match.start() - end, match.end(), match[0]
        row = line.split(separator)
        if '"' in line:
            with suppress_and_log(csv.Error):
                row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        if any(row := list(map(str.strip, row))):
            yield number, row


def _trimmed(row: list[str]) -> list[str]:
    """Without the empty cells that a spreadsheet adds at the end."""
    return row[: next(width for width in range(len(row), 0, -1) if row[width - 1])]


def _is_sample(row: list[str], width: int, time_column: int | None) -> bool:
    if len(row) < width or any(row[width:]):
        return False
    telling = "".join(row) if time_column is None else row[time_column]
    return bool(_DIGIT.search(telling)) and len(row) - row.count("") >= min(width, 2)


def _is_cut(last_column: list[str]) -> bool:
    """Whether the last cell lacks the decimals or the unit that those before it all have."""
    *before, last = (_DIGIT.sub("0", cell.lstrip("0123456789")) for cell in last_column[-20:])
    return len(set(before)) == 1 and before[0] != last and before[0].startswith(last)


def _guessed_places(rows: list[list[str]]) -> dict[str, int]:
    columns = list(zip(*rows, strict=True))
    places = {"timestamp": next(place for place, cell in enumerate(rows[0]) if is_time(cell))}
    for field, look in _LOOKS.items():
        fits = [
            place
            for place, cells in enumerate(columns)
            if place not in places.values()
            and sum(bool(re.fullmatch(look, cell, re.IGNORECASE)) for cell in cells) > len(cells) / 2
        ]
        if field == "index":
            fits = [place for place in fits if _takes_turns(columns[place])]
        elif field in ("power.draw", "memory.used", "clocks.sm"):
            fits = sorted(fits, key=lambda place: _is_ceiling(columns[place], [columns[other] for other in fits]))
        if fits:
            places[field] = fits[0]
    return dict(sorted(places.items(), key=lambda item: item[1]))


def _takes_turns(cells: tuple[str, ...]) -> bool:
    """As the indices of several GPUs do."""
    turn = len(set(cells))
    return turn > 1 and sum(map(str.__eq__, cells, cells[turn:])) >= 0.9 * (len(cells) - turn)


def _is_ceiling(cells: tuple[str, ...], same_unit: list[tuple[str, ...]]) -> bool:
    """A limit or a total, and so not the reading: it has hardly any values, and another column begins below it."""
    with suppress_and_log(ValueError):
        return len(set(cells)) <= 2 and any(measure(other[0]) < measure(cells[0]) for other in same_unit)
    return False
