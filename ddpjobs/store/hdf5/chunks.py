"""Compresses and decompresses the numeric datasets of results.h5 with ISA-L, in HDF5's own shuffle + gzip format.

Plain h5py takes 4 times the CPU time to write (at gzip level 1), which makes a whole build 1.7 times as slow. It takes
1.6 times as long to read, uses one core, and inflates a damaged chunk to any size. Those figures are for 24 ranks by
10,000 steps of the `scale` benchmark. Any HDF5 reader opens the files, and other layouts are left to h5py.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
import numpy.typing as npt
from isal import isal_zlib

from ddpjobs.util.errors import UsageError
from ddpjobs.util.process import thread_map

CHUNK_VALUES = 1 << 16
WORTH_COMPRESSING = 0.9
MAX_GIGABYTES = 16
"""The size limit for one column in memory. This is 1,024 ranks by 2 million steps."""

_HARMLESS_BYTES = 16 << 20
_BEST_RATIO = 1100
"""gzip cannot compress more than 1,032 to 1."""
_UNIFORM_RATIO = 50
"""A dataset that has a single value compresses better than this."""
_OTHER_FILTERS_BYTES = 1024
"""The most that other filters add to a chunk before gzip."""
_ZLIB_HEAD = b"\x78\x01"
_LAST_BLOCK = b"\x03\x00"
_NO_HEAD = -zlib.MAX_WBITS
_Box = tuple[slice, ...]


def write_numbers(group: h5py.Group, name: str, values: npt.NDArray[Any]) -> h5py.Dataset:
    if not values.size:
        return group.create_dataset(name, data=values)
    width = min(values.shape[-1], CHUNK_VALUES)
    shape = (*(min(length, CHUNK_VALUES // width) for length in values.shape[:-1]), width)
    dataset = group.create_dataset(name, values.shape, values.dtype, chunks=shape, compression="gzip", shuffle=True)

    def compress(box: _Box) -> bytes:
        chunk = np.zeros(shape, values.dtype)  # HDF5 stores edge chunks at full size.
        chunk[_corner(values[box])] = values[box]
        return _deflate(np.ascontiguousarray(chunk.view("u1").reshape(-1, values.itemsize).T))

    boxes = list(dataset.iter_chunks())
    for box, data in zip(boxes, thread_map(compress, boxes), strict=True):
        dataset.id.write_direct_chunk([part.start for part in box], data)
    return dataset


def read_numbers(dataset: h5py.Dataset, rows: slice = slice(None)) -> npt.NDArray[Any]:
    """Reads a dataset that has passed `check_size`, or some consecutive rows. Raises OSError if it is damaged."""
    if dataset.compression != "gzip" or not dataset.size:
        return np.asarray(dataset[rows if dataset.shape else ...])
    with _damage_as_os_error():
        return _read_gzip(dataset, range(len(dataset))[rows])


def read_uniform(dataset: h5py.Dataset) -> npt.NDArray[Any] | None:
    """If all values are the same, as `attempt` often is, a read-only array of them that takes no memory."""
    if dataset.size <= CHUNK_VALUES or dataset.nbytes < _UNIFORM_RATIO * dataset.id.get_storage_size():
        return None
    with _damage_as_os_error():
        if dataset.compression != "gzip" or not _is_ours(dataset):
            return None
        chunks, first = _Chunks(dataset), None
        seen: set[tuple[object, ...]] = set()
        for box in dataset.iter_chunks():
            shape = tuple(part.stop - part.start for part in box)
            if (chunk := (*dataset.id.read_direct_chunk([part.start for part in box]), shape)) not in seen:
                seen.add(chunk)
                chunks.read(box, values := np.empty(shape, dataset.dtype))
                first = values.ravel()[:1].copy() if first is None else first
                if values.tobytes() != first.tobytes() * values.size:
                    return None
        assert first is not None
        return np.broadcast_to(first, dataset.shape)


def check_size(dataset: h5py.Dataset) -> None:
    """Refuses a huge dataset before any memory is allocated for it. A damaged header can claim any shape."""
    size = max(math.prod(dataset.shape), math.prod(dataset.chunks or ())) * dataset.dtype.itemsize
    if size <= _HARMLESS_BYTES:
        return
    if size > _BEST_RATIO * dataset.id.get_storage_size():
        raise OSError(f"{dataset.name} claims {size:,} bytes, more than the file holds")
    if size > MAX_GIGABYTES << 30:
        raise UsageError(
            f"the column {dataset.name} of this results file is {size / 2**30:,.1f} GB, and the limit is"
            f" {MAX_GIGABYTES} GB. Read it in parts, with h5py or xarray."
        )


@contextmanager
def _damage_as_os_error() -> Iterator[None]:
    try:
        yield
    except (isal_zlib.error, RuntimeError, ValueError) as error:  # type: ignore[misc]
        raise OSError(str(error)) from None


class _Chunks:
    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self._name, self._shape = dataset, dataset.name, dataset.chunks
        self._most = math.prod(self._shape) * dataset.dtype.itemsize + _OTHER_FILTERS_BYTES

    def unpacked(self, data: bytes) -> bytes:
        unpacker = isal_zlib.decompressobj()
        content: bytes = unpacker.decompress(data, self._most)
        if not unpacker.eof:
            fault = "ends early" if len(content) < self._most else "inflates past its size"
            raise OSError(f"a chunk of {self._name} {fault}")
        return content

    def read(self, box: _Box, target: npt.NDArray[Any]) -> None:
        """`box` begins where a chunk does, and ends inside it."""
        skipped, data = self._dataset.id.read_direct_chunk([part.start for part in box])
        if skipped:
            target[...] = self._dataset[box]
            return
        planes = np.frombuffer(self.unpacked(data), "u1").reshape(target.itemsize, math.prod(self._shape))
        target[...] = planes[:, 0].copy().view(target.dtype)  # Most values share their high bytes.
        by_byte, corner = target[..., None].view("u1"), _corner(target)
        for place, plane in enumerate(planes):
            if plane[-1] != plane[0] or (plane != plane[0]).any():
                by_byte[..., place] = plane.reshape(self._shape)[corner]


def _is_ours(dataset: h5py.Dataset) -> bool:
    """Whether a dataset with gzip has all its chunks, and is filtered as by `write_numbers`."""
    stored = dataset.id
    all_chunks = math.prod(math.ceil(end / step) for end, step in zip(dataset.shape, dataset.chunks, strict=True))
    return bool(
        stored.get_num_chunks() >= all_chunks and dataset.shuffle and stored.get_create_plist().get_nfilters() == 2
    )


def _read_gzip(dataset: h5py.Dataset, rows: range) -> npt.NDArray[Any]:
    chunks, stored = _Chunks(dataset), dataset.id
    if not (rows and _is_ours(dataset)):
        for number in range(stored.get_num_chunks()):  # HDF5 would inflate a chunk to any size.
            skipped, data = stored.read_direct_chunk(stored.get_chunk_info(number).chunk_offset)
            if not skipped:
                chunks.unpacked(data)
        return np.asarray(dataset[rows.start : rows.stop])
    top = rows.start - rows.start % dataset.chunks[0]
    values = np.empty((rows.stop - top, *dataset.shape[1:]), dataset.dtype)

    def inflate(box: _Box) -> None:
        chunks.read(box, values[box[0].start - top : box[0].stop - top, *box[1:]])

    boxes = dataset.iter_chunks((slice(top, rows.stop), *(slice(0, end) for end in dataset.shape[1:])))
    list(thread_map(inflate, list(boxes)))
    return values[rows.start - top :] if rows.start > top else values


def _deflate(planes: npt.NDArray[np.uint8]) -> bytes:
    """One zlib stream. The low bytes of measurements are noise, so they are stored uncompressed and read back fast."""
    parts = [_ZLIB_HEAD]
    for plane in planes:
        packer = isal_zlib.compressobj(1, wbits=_NO_HEAD)
        if len(part := packer.compress(plane.data) + packer.flush(zlib.Z_SYNC_FLUSH)) > WORTH_COMPRESSING * len(plane):
            storer = zlib.compressobj(0, wbits=_NO_HEAD)
            part = storer.compress(plane.data) + storer.flush(zlib.Z_SYNC_FLUSH)
        parts.append(part)
    return b"".join([*parts, _LAST_BLOCK, isal_zlib.adler32(planes.data).to_bytes(4, "big")])


def _corner(part: npt.NDArray[Any]) -> _Box:
    return tuple(map(slice, part.shape))
