"""Whether the ranks have passed the same data set, judged from a few of its samples."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ddpjobs.training.randomness import Seeded, SeededIndices, only_looks_up, random_state_kept

_PLACES, _VALUES = 4, 64
_TOLERANCE = 0.01
"""Of a sample's largest value. Nodes with other processors compute other last bits."""
_FOR_WORKERS = ("worker_init_fn", "multiprocessing_context", "timeout")

Sketch = int | list[float] | None
"""A checksum, some values where rounding may differ, or None for a sample that does not tell."""


def sketch_samples(dataset: Any, options: Mapping[str, Any]) -> dict[int, Sketch]:
    """By index. It reads them as the loader would, since a data set may open its files in a worker alone.

    Each is read twice, so that one which draws from a generator of its own is left out.
    """
    places = sorted({round(n * (len(dataset) - 1) / (_PLACES - 1)) for n in range(_PLACES)})
    in_worker = options.get("num_workers") and not only_looks_up(dataset)
    workers = {"num_workers": 1, **{name: options[name] for name in _FOR_WORKERS if name in options}}
    try:
        with random_state_kept():
            batches = [SeededIndices([place], 0) for place in places * 2]
            source: Any = Seeded(dataset)
            read = list(DataLoader(source, batch_sampler=batches, collate_fn=_sketch, **workers if in_worker else {}))
    except Exception:  # Training will meet the same fault, and show it where it belongs.
        return {}
    return {place: read[n] for n, place in enumerate(places) if read[n] == read[n + len(places)]}


def first_difference(mine: Mapping[int, Sketch], theirs: Mapping[int, Sketch]) -> int | None:
    return next((index for index in mine if _differ(mine[index], theirs.get(index))), None)


def _differ(one: Sketch, other: Sketch) -> bool:
    if one is None or other is None:
        return False
    if isinstance(one, int) or isinstance(other, int) or len(one) != len(other):
        return one != other
    return bool(np.abs(np.subtract(one, other)).max() > _TOLERANCE * np.abs(one).max())


def _sketch(samples: object) -> Sketch:
    """Of the largest array alone. A small one beside it may well name the rank, the worker or a local file."""
    array = max(_arrays(samples), key=lambda array: array.size, default=np.empty(0))
    if not array.size:
        return None
    if array.dtype.kind != "f":
        return zlib.crc32(array.tobytes())
    values = np.nan_to_num(array.astype("float64").ravel(), posinf=0, neginf=0)
    return [float(part.mean()) for part in np.array_split(values, min(_VALUES, values.size))]


def _arrays(value: object) -> Iterator[np.ndarray[Any, Any]]:
    if isinstance(value, torch.Tensor):
        yield (value.double() if value.is_floating_point() else value).numpy(force=True)
    elif isinstance(value, str | bytes | int | float) or hasattr(value, "__array_interface__"):
        if (array := np.asarray(value)).dtype.kind != "O":
            yield array
    elif isinstance(value, Sequence) and value and all(type(item) in (int, float) for item in value):
        yield from _arrays(np.asarray(value))
    elif isinstance(value, Mapping | Sequence):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(item)
