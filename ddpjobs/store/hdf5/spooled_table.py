"""Collects one table's rows from many journals on disk, by column, so that only one column need be in memory."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from ddpjobs.store.journal import STRINGS, Columns
from ddpjobs.store.schema import Column, Table

MAX_BYTES_IN_MEMORY = 1 << 20
"""A longer column moves to an unnamed file, which is never left behind."""


class Interner:
    """Gives numbers to texts or other keys, in the order in which they come."""

    def __init__(self) -> None:
        self._numbers = defaultdict[Hashable, int](itertools.count().__next__)

    def of(self, texts: Sequence[Hashable]) -> npt.NDArray[np.int32]:
        if texts and texts[0] is texts[len(texts) // 2] is texts[-1] and texts.count(texts[0]) == len(texts):
            return np.full(len(texts), self._numbers[texts[0]], "int32")
        return np.fromiter(map(self._numbers.__getitem__, texts), "int32", len(texts))

    @property
    def texts(self) -> npt.NDArray[Any]:
        return np.array(list(self._numbers), object)


class SpooledTable:
    """Each row also has its rank and its attempt. A column of texts is read as their numbers."""

    def __init__(self, table: Table, scratch: Path) -> None:
        self._table = table
        self.interners = {column.name: Interner() for column in table.columns if column.kind in STRINGS}
        self._files = {
            column.name: tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY, dir=str(scratch))  # noqa: SIM115
            for column in table.columns
        }
        self._lengths: list[int] = []
        self._origins: dict[str, list[int]] = {"attempt": [], "rank": []}

    def add(self, attempt: int, rank: int, columns: Columns) -> None:
        if not (length := len(columns[self._table.columns[0].name])):
            return
        self._lengths.append(length)
        self._origins["attempt"].append(attempt)
        self._origins["rank"].append(rank)
        for column in self._table.columns:
            values = columns[column.name]
            interner = self.interners.get(column.name)
            values = interner.of(values.tolist()) if interner else np.asarray(values, _dtype(column))
            self._files[column.name].write(values.tobytes())

    def __getitem__(self, name: str) -> npt.NDArray[Any]:
        if name not in self._files:
            return np.repeat(np.array(self._origins[name], "int32"), self._lengths)
        self._files[name].seek(0)
        return np.frombuffer(self._files[name].read(), _dtype(self._table[name]))

    def decoded(self, name: str) -> npt.NDArray[Any]:
        """The column, with texts in place of their numbers."""
        return self.interners[name].texts[self[name]] if name in self.interners else self[name]

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def _dtype(column: Column) -> str:
    return "int32" if column.kind in STRINGS else column.kind
