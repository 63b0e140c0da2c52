"""Reads the groups of results.h5 as columns: all at once, or on demand for a large file."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import numpy.typing as npt

from ddpjobs.store.hdf5.chunks import check_size, read_numbers
from ddpjobs.store.journal import Columns, ColumnsView, missing
from ddpjobs.store.schema import RANKS, ROW_TABLES, STEPS, Table

SMALL_BYTES = 1 << 20
"""Columns up to this size stay cached."""
KEPT_COLUMNS = 4.5
"""The cache's size, in multiples of the largest column. A loop over ranks needs four at once."""
DAMAGE_ERRORS = (OSError, RuntimeError, AttributeError, IndexError, KeyError, TypeError, ValueError)
"""What reading a damaged or foreign HDF5 file may raise."""

Reader = Callable[[], npt.NDArray[Any]]


@contextmanager
def open_results(path: Path) -> Iterator[h5py.File]:
    """Opens the file through a Python file, which needs no lock and does not clash with a user's own h5py.File."""
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        yield file


def read_table(file: h5py.File, table: Table) -> Columns:
    return {name: read() for name, read in _readers(file, table).items()}


class ColumnCache:
    """Holds a file open, and keeps the columns that were used last."""

    def __init__(self, path: Path, make_error: Callable[[Exception], Exception]) -> None:
        """`make_error` builds the exception to raise when a column cannot be read."""
        stack = ExitStack()
        self._file = stack.enter_context(open_results(path))
        self._make_error = make_error
        weakref.finalize(self, stack.close)
        self._small: dict[Reader, npt.NDArray[Any]] = {}
        self._large: dict[Reader, npt.NDArray[Any]] = {}
        self._largest = 0

    def table(self, table: Table) -> ColumnsView:
        return _Columns(self, _readers(self._file, table))

    def column(self, read: Reader) -> npt.NDArray[Any]:
        if read in self._small:
            return self._small[read]
        if (values := self._large.pop(read, None)) is None:
            while sum(kept.nbytes for kept in self._large.values()) > (KEPT_COLUMNS - 1) * self._largest:
                del self._large[next(iter(self._large))]
            try:
                values = read()
            except (OSError, RuntimeError, KeyError, IndexError) as error:
                raise self._make_error(error) from None
            self._largest = max(self._largest, values.nbytes)
        (self._small if values.nbytes <= SMALL_BYTES else self._large)[read] = values
        return values


class _Columns(Mapping[str, npt.NDArray[Any]]):
    def __init__(self, cache: ColumnCache, readers: dict[str, Reader]) -> None:
        self._cache = cache
        self._readers = readers

    def __getitem__(self, name: str) -> npt.NDArray[Any]:
        return self._cache.column(self._readers[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _readers(file: h5py.File, table: Table) -> dict[str, Reader]:
    """A table or a column that the file's writer did not know is empty, or not measured."""
    if table in ROW_TABLES and (table.name not in file or not len(file[table.name]["attempt"])):
        return {column.name: partial(missing, column.kind, 0) for column in table.stored}
    datasets = {name: dataset for name, dataset in file[table.name].items() if name != "row"}
    for name, dataset in datasets.items():
        if not isinstance(dataset, h5py.Dataset):  # h5py gives None for one that it cannot open.
            raise OSError(f"/{table.name}/{name} is not a dataset")
        check_size(dataset)
    readers: dict[str, Reader] = {name: partial(_read, dataset) for name, dataset in datasets.items()}
    shape = max((dataset.shape for dataset in datasets.values()), key=len) if table in (RANKS, STEPS) else None
    for column in table.columns:
        if column.name not in readers:
            readers[column.name] = partial(missing, column.kind, shape or datasets["attempt"].shape)
        elif column.kind == "label":
            readers[column.name] = partial(_labels, readers.pop(f"{column.name}s"), readers[column.name])
    return readers


def _read(dataset: h5py.Dataset) -> npt.NDArray[Any]:
    return np.asarray(dataset.asstr()[...]) if h5py.check_string_dtype(dataset.dtype) else read_numbers(dataset)


def _labels(texts: Reader, places: Reader) -> npt.NDArray[Any]:
    return np.asarray(texts()[places()])
