"""Finds the table in the text of `nvidia-smi --query-gpu=... --format=csv`, and which field each column is."""

import csv
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ddpjobs.analysis.importers.smi_cells import is_time, measure
from ddpjobs.analysis.importers.sources import ForeignFileError
from ddpjobs.config.errors import UsageError

_SEPARATORS = "\t;|,"
_TITLE_LINES = 200
_TELLING_ROWS = 2000
_FIELD = re.compile(r"(power|utilization|memory|clocks\w*|temperature|enforced)\.[\w.]+")
_WANTED = re.compile(
    rf"{_FIELD.pattern}|timestamp|uuid|name|index|serial|hostname|pci\.bus_id|compute_mode|mig\.mode\..*"
)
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
    """Lines among the rows that are none: notices, and those that are cut short."""


def find_table(path: Path, text: str) -> SmiTable | None:
    """None if the text is not nvidia-smi's."""
    if not (layout := _layout(text)):
        return None
    separator, first_line, header, width = layout
    if header:
        places = {field: header.index(field) for field in header if _WANTED.fullmatch(field)}
    else:
        rows = (row[:width] for line, row in _rows(text, separator) if line >= first_line and len(row) >= width)
        places = _guessed_places(list(islice(rows, _TELLING_ROWS)))
    cells: dict[str, list[str]] = {field: [] for field in places}
    lines, skipped = [], 0
    key = places.get("timestamp")
    for line, row in _rows(text, separator):
        if line < first_line:
            continue
        if not (len(row) > (key or 0) and row[key or 0][:1].isdecimal()) and (names := _as_header(row)):
            if header and names != header:
                raise UsageError(f"{path}, line {line}: the header changes here. Split the file there, and name both.")
        elif _is_sample(row, width, key):
            lines.append(line)
            for field, place in places.items():
                cells[field].append(sys.intern(row[place]))  # Most cells repeat.
        else:
            skipped += 1
    last = next((field for field, place in places.items() if place == width - 1), None)
    if last and not text.endswith("\n") and lines[-1:] == [text.count("\n") + 1] and _is_cut(cells[last]):
        cells, lines, skipped = {field: values[:-1] for field, values in cells.items()}, lines[:-1], skipped + 1
    if not lines:
        raise ForeignFileError(
            f"{path} has nvidia-smi's header, and no row with its {width} cells. Check that the file is whole,"
            " and that commas do not stand both between cells and in numbers."
        )
    return SmiTable(cells, lines, {} if header else {field: place + 1 for field, place in places.items()}, skipped)


def _layout(text: str) -> tuple[str, int, list[str] | None, int] | None:
    """The separator, the table's first line, its header if it has one, and its width."""
    head = "\n".join(text[: 1 << 20].split("\n", _TITLE_LINES)[:_TITLE_LINES])
    found = []
    for separator in _SEPARATORS:
        for line, row in _rows(head, separator):
            header = _as_header(row)
            if header or (any(map(is_time, row)) and any(map(_WITH_UNIT.fullmatch, row))):
                found.append((separator, line, header, _width(row)))
                break
    return max(found, key=lambda layout: (bool(layout[2]), layout[3]), default=None)


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Line by line, so that a stray quote spoils one row and not the rest."""
    for number, line in enumerate((match[0] for match in re.finditer(".*\n?", text)), 1):
        row = line.split(separator)
        if '"' in line:
            with suppress(csv.Error):
                row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        if any(row := [cell.strip() for cell in row]):
            yield number, row


def _width(row: list[str]) -> int:
    """Without the empty cells that a spreadsheet adds at the end."""
    return next(width for width in range(len(row), 0, -1) if row[width - 1])


def _as_header(row: list[str]) -> list[str] | None:
    names = [cell.lower().lstrip("# ").partition("[")[0].partition("(")[0].strip() for cell in row[: _width(row)]]
    names = [name.removeprefix("gpu_").replace("_throttle_", "_event_").replace("s.current.", "s.") for name in names]
    is_the_command = any("--query" in name for name in names)
    return names if any(map(_FIELD.fullmatch, names)) and not is_the_command else None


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
    with suppress(ValueError):
        return len(set(cells)) <= 2 and any(measure(other[0]) < measure(cells[0]) for other in same_unit)
    return False
