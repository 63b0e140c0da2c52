"""Append-only journals of checksummed frames: what a process recorded, readable whatever ended it.

A frame is MARKER, a CRC-32 of the rest of the frame, the payload's length, a kind, and the payload. All numbers are
little-endian. The first frame, of kind LAYOUT, lists the tables and their columns as JSON, so that a later release can
add some. A TEXTS frame gives numbers to strings. A frame of kind FIRST_TABLE + i holds packed rows of table i.
"""

import json
import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from ddpjobs.store.schema import RECORDED, Kind, Row, Table

MARKER = b"\xd9DJ\x1e"
LAYOUT, TEXTS, FIRST_TABLE = 0, 1, 2
LOST_TEXT = "(lost)"
STRINGS = ("text", "label")

_HEAD = struct.Struct("<4sIIB")
_CHECKED_FROM = 8
_CODES: dict[str, str] = {"int32": "i", "int64": "q", "float64": "d", "text": "i", "label": "i"}
TABLES = [(table.name, [(column.name, column.kind) for column in table.columns]) for table in RECORDED]

Columns = dict[str, npt.NDArray[Any]]
ColumnsView = Mapping[str, npt.NDArray[Any]]


def frame(kind: int, payload: bytes) -> bytes:
    checked = struct.pack("<IB", len(payload), kind) + payload
    return MARKER + struct.pack("<I", zlib.crc32(checked)) + checked


def frames(data: bytes) -> Iterator[tuple[int, memoryview]]:
    """The kind and payload of each intact frame. After damage, it looks for the next marker."""
    view, at = memoryview(data), 0
    while (at := data.find(MARKER, at)) >= 0 and at + _HEAD.size <= len(data):
        _, checksum, length, kind = _HEAD.unpack_from(data, at)
        end = at + _HEAD.size + length
        if end <= len(data) and zlib.crc32(view[at + _CHECKED_FROM : end]) == checksum:
            yield kind, view[at + _HEAD.size : end]
            at = end
        else:
            at += 1


class JournalWriter:
    """Writes one process's journal. Use it from one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: int | None = None
        self._numbers: dict[str, int] = {}
        self._texts_written = 0

    def append(self, rows: Mapping[Table, Sequence[Row]]) -> None:
        """Writes the rows in one go. If that raises OSError they are lost, and a later call can still succeed."""
        parts = [frame(FIRST_TABLE + RECORDED.index(table), self._pack(table, rows[table])) for table in rows]
        if len(self._numbers) > self._texts_written:
            new = list(self._numbers)[self._texts_written :]
            parts.insert(0, frame(TEXTS, json.dumps([self._texts_written, new]).encode()))
        if self._file is None:
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            parts.insert(0, frame(LAYOUT, json.dumps(TABLES).encode()))
        data = b"".join(parts)
        while data:
            data = data[os.write(self._file, data) :]
        self._texts_written = len(self._numbers)
        # NFS keeps writes on this node for half a minute, unless a descriptor of the file is closed.
        os.close(os.dup(self._file))

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _pack(self, table: Table, rows: Iterable[Row]) -> bytes:
        pack = struct.Struct("<" + "".join(_CODES[column.kind] for column in table.columns)).pack
        if any(column.kind in STRINGS for column in table.columns):
            number = self._numbers.setdefault
            rows = (tuple(number(v, len(self._numbers)) if isinstance(v, str) else v for v in row) for row in rows)
        return b"".join(pack(*row) for row in rows)


def read_journal(path: Path) -> dict[str, Columns]:
    """Every intact row, as columns by table name. A column that the writer did not know is filled as missing."""
    layout = TABLES
    texts: dict[int, str] = {}
    payloads = defaultdict(list)
    for kind, payload in frames(path.read_bytes()):
        if kind == LAYOUT:
            layout = json.loads(bytes(payload))
        elif kind == TEXTS:
            first, new = json.loads(bytes(payload))
            texts.update(enumerate(new, first))
        else:
            payloads[kind].append(payload)
    written = {name: (columns, payloads[kind]) for kind, (name, columns) in enumerate(layout, FIRST_TABLE)}
    return {table.name: _unpack(table, *written.get(table.name, ([], [])), texts) for table in RECORDED}


def row_type(layout: list[tuple[str, Kind]]) -> np.dtype[np.void]:
    return np.dtype([(name, "<" + _CODES[kind]) for name, kind in layout])


def _unpack(table: Table, layout: list[tuple[str, Kind]], payloads: list[memoryview], texts: dict[int, str]) -> Columns:
    row = row_type(layout)
    data = b"".join(payload for payload in payloads if len(payload) % row.itemsize == 0)
    rows: npt.NDArray[Any] = np.frombuffer(data, row) if data else np.empty(0)
    written = dict(layout if len(rows) else ())
    columns = {c.name: missing(c.kind, len(rows)) for c in table.columns if c.name not in written}
    for name, kind in written.items():
        if kind in STRINGS:
            numbers, places = np.unique(rows[name], return_inverse=True)
            columns[name] = np.array([texts.get(number, LOST_TEXT) for number in numbers], object)[places]
        else:
            columns[name] = rows[name]
    return columns


def missing(kind: Kind, shape: int | tuple[int, ...]) -> npt.NDArray[Any]:
    """An array in which nothing was measured."""
    if kind in STRINGS:
        return np.full(shape, "", object)
    return np.full(shape, np.nan if kind == "float64" else -1, kind)
