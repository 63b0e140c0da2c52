"""Compares a few samples of a dataset: between ranks for `job.loader`, and between reads for `job.rebalance`."""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader

from ddpjobs.training.collectives import Collectives
from ddpjobs.training.rng import SeededDataset, SeededIndices, is_plain_lookup, preserve_random_state
from ddpjobs.util.log import log

_PROBES = 4
_VALUES = 64
_REREADS = 16
_MAX_BYTES_READ = 2**28
_RANGE_TOLERANCE = 1e-2
_MAGNITUDE_TOLERANCE = 1e-5
"""How far floats may differ, since nodes with different processors round differently."""
_WORKER_OPTIONS = ("worker_init_fn", "multiprocessing_context", "timeout")
_DIRECTORY = re.compile(r"^/\S*/(?=\S+$)")

Summary = int | list[float] | None
"""A checksum, or a few means for floats, whose rounding may differ. None if a sample cannot be compared."""


def find_difference(dataset: Any, options: Mapping[str, Any], group: Collectives) -> tuple[int, int] | None:
    """A rank, and the index of a sample that differs from rank 0's. Every rank calls it, and gets the same answer."""
    indices = _probe_indices(dataset)
    summaries = group.all_gather(_read(dataset, indices, options))
    for rank, theirs in enumerate(summaries[1:], 1):
        for number, index in enumerate(indices):
            if _differ(summaries[0][number], theirs[number]):  # The dataset may draw from a generator of its own.
                again = _read(dataset, [index] * _REREADS, options)
                is_stable = again == [summaries[group.rank][number]] * _REREADS
                return (rank, index) if all(group.all_gather(is_stable)) else None
    return None


def find_changing_sample(dataset: Any) -> int | None:
    """The index of a sample that differs between reads. It reads many times, since an augmentation may apply rarely."""
    bytes_read = 0
    with preserve_random_state():
        for index in () if is_plain_lookup(dataset) else _probe_indices(dataset):
            digests = set()
            for seed in range(_REREADS):
                if seed != 1 and bytes_read > _MAX_BYTES_READ:
                    return None
                digest = xxhash.xxh3_128()
                for array in _arrays_in(SeededDataset(dataset).__getitems__(SeededIndices([index], seed))):
                    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                    bytes_read += array.nbytes
                digests.add(digest.digest())
                if len(digests) > 1:
                    return index
    return None


def _probe_indices(dataset: Any) -> list[int]:
    return sorted({round(n * (len(dataset) - 1) / (_PROBES - 1)) for n in range(_PROBES)}) if len(dataset) else []


def _read(dataset: Any, indices: list[int], options: Mapping[str, Any]) -> list[Summary]:
    """Reads in a worker if the loader would, since a dataset may open its files only there."""
    workers = {}
    if options.get("num_workers") and not is_plain_lookup(dataset):
        workers = {"num_workers": 1, **{name: options[name] for name in _WORKER_OPTIONS if name in options}}
    source: Any = SeededDataset(dataset)
    batches = [SeededIndices([index], 0) for index in indices]
    try:
        with preserve_random_state():
            return list(DataLoader(source, batch_sampler=batches, collate_fn=_summarize, **workers))
    except Exception as error:  # Training will raise the same error, with a more useful traceback.
        log.debug("could not compare the ranks' datasets, because reading a sample failed: %r", error)
        return [None] * len(indices)


def _differ(one: Summary, other: Summary) -> bool:
    if one is None or other is None:
        return False
    if isinstance(one, int) or isinstance(other, int) or len(one) != len(other):
        return one != other
    tolerance = _RANGE_TOLERANCE * np.ptp(one) + _MAGNITUDE_TOLERANCE * np.abs(one).max()
    return bool(np.abs(np.subtract(one, other)).max() > tolerance)


def _summarize(samples: object) -> Summary:
    """Uses only the largest array, since a small one may hold the rank's or the worker's id."""
    array = max(_arrays_in(samples), key=lambda array: array.nbytes, default=np.empty(0))
    if not array.size:
        return None
    if array.dtype.kind != "f":
        return zlib.crc32(array.tobytes())
    values = np.nan_to_num(array.astype("float64").ravel(), posinf=0, neginf=0)
    return [float(part.mean()) for part in np.array_split(values, min(_VALUES, values.size))]


def _arrays_in(value: object) -> Iterator[np.ndarray[Any, Any]]:
    if isinstance(value, torch.Tensor):
        yield (value.double() if value.is_floating_point() else value).numpy(force=True)
    elif isinstance(value, str):
        yield np.asarray(_DIRECTORY.sub("", value))  # Each node may keep its copy of a file elsewhere.
    elif isinstance(value, bytes | int | float) or hasattr(value, "__array_interface__"):
        if (array := np.asarray(value)).dtype.kind != "O":
            yield array
    elif isinstance(value, Sequence) and value and all(type(item) in (int, float) for item in value):
        yield from _arrays_in(np.asarray(value))
    elif isinstance(value, Mapping | Sequence):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays_in(item)
