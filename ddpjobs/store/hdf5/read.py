"""Reads the groups of results.h5 as columns: all at once, or on demand for a large file."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import numpy.typing as npt

from ddpjobs.store.hdf5.chunks import check_size, read_numbers, read_uniform
from ddpjobs.store.journal import Columns, ColumnsView, missing
from ddpjobs.store.schema import RANKS, ROW_TABLES, STEPS, Kind, Table

SMALL_BYTES = 1 << 20
"""Columns up to this size stay cached."""
BLOCK_VALUES = 1 << 20
"""A pass over a longer column reads it in parts of this size, since fresh memory costs as much as reading."""
KEPT_COLUMNS = 5
"""The cache's size, in multiples of the largest column. A loop over GPUs needs four at once, and their samples."""
DAMAGE_ERRORS = (OSError, RuntimeError, AttributeError, IndexError, KeyError, TypeError, ValueError)
"""What reading a damaged or foreign HDF5 file may raise."""


class Coded(NamedTuple):
    """A column in the form in which it is quickest to compare and to group."""

    values: npt.NDArray[Any]
    texts: npt.NDArray[Any] | None = None
    """If given, `values` are indices into these."""

    @property
    def decoded(self) -> npt.NDArray[Any]:
        if self.texts is None:
            return self.values
        if is_uniform(self.values):
            return np.broadcast_to(self.texts[self.values[:1]], self.values.shape)
        return np.asarray(self.texts[self.values])


def is_uniform(values: npt.NDArray[Any]) -> bool:
    """Whether the array is one value in memory, repeated. That is how `ColumnCache` gives a long constant column."""
    return values.size > 0 and not any(values.strides)


def coded(columns: ColumnsView, name: str) -> Coded:
    """Labels that are still in the file come as their numbers, since millions of texts are slow."""
    return columns.coded(name) if isinstance(columns, _Columns) else Coded(columns[name])


def rows_of(columns: ColumnsView, name: str, rows: slice) -> npt.NDArray[Any]:
    """`columns[name][rows]` for a column of numbers. If it is not in memory, only those rows are read."""
    return columns.rows_of(name, rows) if isinstance(columns, _Columns) else columns[name][rows]


def release(columns: ColumnsView) -> None:
    """Frees the long columns that are kept of this table's file. They are read again if they are needed."""
    if isinstance(columns, _Columns):
        columns.cache.clear()


def rank_blocks(dense: ColumnsView) -> list[slice]:
    """Cuts the ranks of /steps into parts for `rows_of`."""
    size = max(1, BLOCK_VALUES // max(1, len(dense["step"])))
    return [slice(first, first + size) for first in range(0, len(dense["rank"]), size)]


@contextmanager
def open_results(path: Path) -> Iterator[h5py.File]:
    """Opens the file through a Python file, which needs no lock and does not clash with a user's own h5py.File."""
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        yield file


def read_table(file: h5py.File, table: Table) -> Columns:
    return {name: source.read().decoded for name, source in _sources(file, table).items()}


class _Source:
    """Where a column comes from."""

    def __init__(self, dataset: h5py.Dataset, labels: h5py.Dataset | None = None) -> None:
        self._dataset, self._labels = dataset, labels

    def read(self, make_room: Callable[[int], None] | None = None) -> Coded:
        """With `make_room`, which is told the bytes to come, the column may be read-only."""
        if not make_room or (values := read_uniform(self._dataset)) is None:
            if make_room:
                make_room(self._dataset.nbytes)
            values = _read(self._dataset)
        if self._labels is None:
            return Coded(values)
        texts = _read(self._labels)
        used = values[:1] if is_uniform(values) else values
        if used.dtype.kind not in "iu" or used.min(initial=0) < 0 or used.max(initial=-1) >= len(texts):
            raise IndexError(f"{self._dataset.name} has labels that do not exist")
        return Coded(values, texts)

    def read_rows(self, rows: slice) -> npt.NDArray[Any]:
        return read_numbers(self._dataset, rows)


class _Unmeasured:
    def __init__(self, kind: Kind, shape: tuple[int, ...]) -> None:
        self._values = np.broadcast_to(missing(kind, 1), shape)

    def read(self, make_room: Callable[[int], None] | None = None) -> Coded:
        return Coded(self._values if make_room else self._values.copy())

    def read_rows(self, rows: slice) -> npt.NDArray[Any]:
        return self._values[rows]


class ColumnCache:
    """Holds a file open, and keeps the columns that were used last. One that is still in use is not read again."""

    def __init__(self, path: Path, make_error: Callable[[Exception], Exception]) -> None:
        """`make_error` builds the exception to raise when a column cannot be read."""
        stack = ExitStack()
        self._file = stack.enter_context(open_results(path))
        self._make_error = make_error
        weakref.finalize(self, stack.close)
        self._in_use = weakref.WeakValueDictionary[object, npt.NDArray[Any]]()
        self._texts: dict[object, npt.NDArray[Any] | None] = {}
        self._small: dict[object, npt.NDArray[Any]] = {}
        self._large: dict[object, npt.NDArray[Any]] = {}
        self._largest = 0

    def table(self, table: Table) -> ColumnsView:
        return _Columns(self, _sources(self._file, table))

    def column(self, source: _Source | _Unmeasured) -> Coded:
        if (values := self._in_use.get(source)) is None:
            with self._reading():
                values, self._texts[source] = source.read(self._make_room)
        return Coded(self._keep(source, values), self._texts[source])

    def decoded(self, source: _Source | _Unmeasured) -> npt.NDArray[Any]:
        if (values := self._in_use.get(key := (source, "texts"))) is None:
            if (column := self.column(source)).texts is None:
                return column.values
            values = column.decoded
        return self._keep(key, values)

    def rows_of(self, source: _Source | _Unmeasured, rows: slice) -> npt.NDArray[Any]:
        if (values := self._in_use.get(source)) is not None:
            return values[rows]
        with self._reading():
            return source.read_rows(rows)

    def clear(self) -> None:
        self._large.clear()

    def _keep(self, key: object, values: npt.NDArray[Any]) -> npt.NDArray[Any]:
        self._in_use[key] = values
        if values.nbytes <= SMALL_BYTES or is_uniform(values):
            self._small[key] = values
            return values
        if self._large.pop(key, None) is None:
            self._make_room(values.nbytes)
        self._large[key] = values
        return values

    def _make_room(self, size: int) -> None:
        self._largest = max(self._largest, size)
        while size + sum(kept.nbytes for kept in self._large.values()) > KEPT_COLUMNS * self._largest:
            del self._large[next(iter(self._large))]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, KeyError, IndexError) as error:
            raise self._make_error(error) from None


class _Columns(Mapping[str, npt.NDArray[Any]]):
    def __init__(self, cache: ColumnCache, sources: dict[str, _Source | _Unmeasured]) -> None:
        self.cache = cache
        self._sources = sources

    def __getitem__(self, name: str) -> npt.NDArray[Any]:
        return self.cache.decoded(self._sources[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def coded(self, name: str) -> Coded:
        return self.cache.column(self._sources[name])

    def rows_of(self, name: str, rows: slice) -> npt.NDArray[Any]:
        return self.cache.rows_of(self._sources[name], rows)


def _sources(file: h5py.File, table: Table) -> dict[str, _Source | _Unmeasured]:
    """A table or a column that the file's writer did not know is empty, or not measured."""
    if table in ROW_TABLES and (table.name not in file or not len(file[table.name]["attempt"])):
        return {column.name: _Unmeasured(column.kind, (0,)) for column in table.stored}
    datasets = {name: dataset for name, dataset in file[table.name].items() if name != "row"}
    for name, dataset in datasets.items():
        if not isinstance(dataset, h5py.Dataset):  # h5py gives None for one that it cannot open.
            raise OSError(f"/{table.name}/{name} is not a dataset")
        check_size(dataset)
    sources: dict[str, _Source | _Unmeasured] = {name: _Source(dataset) for name, dataset in datasets.items()}
    shape = max((dataset.shape for dataset in datasets.values()), key=len) if table in (RANKS, STEPS) else None
    for column in table.columns:
        if column.name not in sources:
            sources[column.name] = _Unmeasured(column.kind, shape or datasets["attempt"].shape)
        elif column.kind == "label":
            del sources[labels := f"{column.name}s"]
            sources[column.name] = _Source(datasets[column.name], datasets[labels])
    return sources


def _read(dataset: h5py.Dataset) -> npt.NDArray[Any]:
    return np.asarray(dataset.asstr()[...]) if h5py.check_string_dtype(dataset.dtype) else read_numbers(dataset)
