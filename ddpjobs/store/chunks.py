"""Numbers in HDF5's shuffle and gzip filters, done here: ISA-L is several times as fast, and needs no lock or GIL.

HDF5 reads the files with no help, and any other layout is left to HDF5 to read.
"""

import itertools
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import h5py
import numpy as np
import numpy.typing as npt
from isal import isal_zlib

CHUNK_VALUES = 1 << 16
MOST_THREADS = 4
WORTH_COMPRESSING = 0.9

_ZLIB_HEAD, _LAST_BLOCK, _NO_HEAD = b"\x78\x01", b"\x03\x00", -zlib.MAX_WBITS
_Box = tuple[slice, ...]
_T = TypeVar("_T")


def write_numbers(group: h5py.Group, name: str, values: npt.NDArray[Any]) -> h5py.Dataset:
    if not values.size:
        return group.create_dataset(name, data=values)
    width = min(values.shape[-1], CHUNK_VALUES)
    shape = (*(min(length, CHUNK_VALUES // width) for length in values.shape[:-1]), width)
    dataset = group.create_dataset(name, values.shape, values.dtype, chunks=shape, compression="gzip", shuffle=True)

    def compress(box: _Box) -> bytes:
        chunk = np.zeros(shape, values.dtype)  # One at an edge is stored whole.
        chunk[_corner(values[box])] = values[box]
        return _deflate(np.ascontiguousarray(chunk.view("u1").reshape(-1, values.itemsize).T))

    boxes = _boxes(dataset)
    for box, data in zip(boxes, _each(compress, boxes), strict=True):
        dataset.id.write_direct_chunk([part.start for part in box], data)
    return dataset


def read_numbers(dataset: h5py.Dataset) -> npt.NDArray[Any]:
    """Raises OSError if it is damaged."""
    shape, filters = dataset.chunks, dataset.id.get_create_plist().get_nfilters()
    is_ours = filters == 2 and dataset.shuffle and dataset.compression == "gzip"
    if not is_ours or dataset.size <= CHUNK_VALUES or dataset.id.get_num_chunks() < len(boxes := _boxes(dataset)):
        return np.asarray(dataset[...])
    values, stored = np.empty(dataset.shape, dataset.dtype), dataset.id

    def inflate(box: _Box) -> None:
        skipped, data = stored.read_direct_chunk([part.start for part in box])
        if skipped:
            values[box] = dataset[box]
            return
        planes = np.frombuffer(isal_zlib.decompress(data, bufsize=math.prod(shape) * values.itemsize), "u1")
        chunk = np.stack(list(planes.reshape(values.itemsize, -1)), axis=1).view(values.dtype).reshape(shape)
        values[box] = chunk[_corner(values[box])]

    try:
        list(_each(inflate, boxes))
    except (isal_zlib.error, RuntimeError, ValueError) as error:
        raise OSError(str(error)) from None
    return values


def _deflate(planes: npt.NDArray[np.uint8]) -> bytes:
    """One zlib stream. The low bytes of measurements are noise: stored as they are, they read back at no cost."""
    parts = [_ZLIB_HEAD]
    for plane in planes:
        packer = isal_zlib.compressobj(1, wbits=_NO_HEAD)
        if len(part := packer.compress(plane.data) + packer.flush(zlib.Z_SYNC_FLUSH)) > WORTH_COMPRESSING * len(plane):
            storer = zlib.compressobj(0, wbits=_NO_HEAD)
            part = storer.compress(plane.data) + storer.flush(zlib.Z_SYNC_FLUSH)
        parts.append(part)
    return b"".join([*parts, _LAST_BLOCK, isal_zlib.adler32(planes.data).to_bytes(4, "big")])


def _boxes(dataset: h5py.Dataset) -> list[_Box]:
    sides = zip(dataset.shape, dataset.chunks, strict=True)
    return list(itertools.product(*([slice(at, at + step) for at in range(0, end, step)] for end, step in sides)))


def _corner(part: npt.NDArray[Any]) -> _Box:
    return tuple(map(slice, part.shape))


def _each(work: Callable[[_Box], _T], boxes: Sequence[_Box]) -> Iterator[_T]:
    with ThreadPoolExecutor(min(MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        try:
            done = pool.map(work, boxes) if len(boxes) > 1 else map(work, boxes)
        except RuntimeError:  # No thread can start, as while Python exits.
            done = map(work, boxes)
        yield from done
