"""Cheap checksums of the weights and of the samples, which can be compared between ranks afterwards."""

import itertools
import math
import time
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ddpjobs.observe.dynamo import never_compiled
from ddpjobs.observe.steps.epoch_start import ORDER_LENGTH, FirstBatches
from ddpjobs.observe.steps.events import Attachment
from ddpjobs.store.schema import CHECKSUMS, SYMPTOMS, Row, Table

TENSORS, WEIGHTS_PER_TENSOR = 16, 256
"""What one checksum of the weights reads, at most. The next takes other tensors."""
MAX_GAP = 256
"""In gradient exchanges, between two checksums of the weights."""
MIN_GAP_SECONDS, MAX_SHORT_GAP = 1.0, 4096
"""With steps so short that MAX_GAP of them take less time, the gap may double up to this."""
FIRST_SAMPLES = 4
"""The samples with the lowest indices, whose contents are summed wherever in an epoch they come."""
EPOCHS_WITH_CONTENTS = 8

_KEPT_TENSORS, _MAX_KEPT_BYTES = 4, 1 << 20
_VALUES_PER_FIELD = 1024
_MASK = 2**63 - 1
_ZERO_IN_FLOAT16 = 2**-25


def next_due(exchanges: int, step_seconds: float = math.inf) -> int:
    """When the next checksum of the weights is due: at once early on, then ever more rarely.

    Gaps are powers of two, so ranks whose steps are short and not quite equal still share all of the rarer checksums.
    """
    most = MAX_GAP
    while most * step_seconds < MIN_GAP_SECONDS and most < MAX_SHORT_GAP:
        most *= 2
    gap = min(1 << max(exchanges.bit_length() - 3, 0), most)
    return (exchanges // gap + 1) * gap


def of_weights(optimizer: torch.optim.Optimizer, source: int, offset: int) -> Attachment | None:
    """Copies a few of the optimizer's weights without waiting for the GPU. Shards, as of FSDP, are left out."""
    whole = _whole_weights(optimizer)
    stride = -(-len(whole) // TENSORS)
    if not whole:
        return None
    (copy, sizes), total = _sample(whole[offset % stride :: stride]), sum(map(torch.numel, whole))
    return lambda step: [
        (CHECKSUMS, ("weights", source, step, _of_values(copy), len(copy), total)),
        *_nan_rows(copy, sizes, source, step),
    ]


def zero_eps(optimizer: torch.optim.Optimizer) -> Attachment | None:
    """Adam and its like then divide 0 by 0. Fused and other libraries' optimizers may compute in float32."""
    too_small = [
        eps
        for group in optimizer.param_groups
        if isinstance(eps := group.get("eps"), float) and eps < _ZERO_IN_FLOAT16 and not group.get("fused")
        if any(weight.dtype is torch.float16 for weight in group["params"])
    ]
    if not (too_small and type(optimizer).__module__.startswith("torch.optim")):
        return None
    row = "zero eps", time.time(), math.nan, 1, 1, type(optimizer).__name__, f"{too_small[0]:g}"
    return lambda step: [(SYMPTOMS, row)]


def smallest_weights(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Trained weights that cost next to nothing to keep after the script has released its model."""
    trained = [weight for weight in _whole_weights(optimizer) if weight.grad is not None and not weight.is_sparse]
    small = [weight for weight in trained if weight.untyped_storage().nbytes() <= _MAX_KEPT_BYTES]
    return [weight.detach() for weight in sorted(small, key=torch.numel)[:_KEPT_TENSORS]]


def final_nan_check(weights: list[torch.Tensor], source: int) -> Attachment:
    """For NaN that came after the last checksum. A library may have freed a tensor's memory, to fill it again later."""
    copy, sizes = _sample([weight for weight in weights if weight.untyped_storage().nbytes() >= weight.nbytes])
    return lambda step: _nan_rows(copy, sizes, source, step)


def _whole_weights(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [
        weight
        for group in optimizer.param_groups
        for weight in group["params"]
        if type(weight) in (torch.nn.Parameter, torch.Tensor) and not hasattr(weight, "_fsdp_flattened")
        if not hasattr(weight, "_st_info")  # Under DDP, tensor parallelism turns its DTensors into plain shards.
    ]


def _sample(weights: list[torch.Tensor]) -> tuple[torch.Tensor, list[int]]:
    """Starts to copy some values of each tensor to the host. Also returns how many each gave."""
    parts = [_spread(weight.detach(), WEIGHTS_PER_TENSOR) for weight in weights if weight.device == weights[0].device]
    return torch.cat(parts).to("cpu", non_blocking=parts[0].is_cuda), [len(part) for part in parts]


def _nan_rows(copy: torch.Tensor, sizes: list[int], source: int, step: int) -> list[tuple[Table, Row]]:
    """NaN spreads over whole tensors. Uninitialised weights may hold a few, and a mask may hold infinity."""
    is_nan = copy.isnan()
    if not is_nan.any() or not any(2 * int(part.sum()) > len(part) for part in is_nan.split(sizes)):
        return []
    return [(CHECKSUMS, ("nan weights", source, step, int(is_nan.sum()), len(copy), -1))]


def _spread(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """Up to `most` values, evenly spaced. This is a view, unless the tensor is not dense."""
    flat = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).reshape(-1)
    return flat[:: len(flat) // most | 1][:most] if len(flat) > most else flat


def _of_values(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes())


def _fields(batch: object) -> Iterator[Any]:
    """A batch's tensors on the host, its arrays, and its lists of texts."""
    if isinstance(batch, torch.Tensor):
        if batch.is_cpu and batch.layout is torch.strided and not batch.is_nested and batch.ndim:
            yield batch
    elif isinstance(batch, np.ndarray):
        if batch.ndim and not batch.dtype.hasobject:
            yield batch
    elif isinstance(batch, list | tuple) and batch and isinstance(batch[0], str | bytes):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in itertools.islice(batch.values() if isinstance(batch, Mapping) else batch, 16):
            yield from _fields(part)


def _of_contents(fields: list[Any]) -> int:
    checksum = 0
    for field in fields:
        if isinstance(field, torch.Tensor):
            data = _of_values(_spread(field.detach(), _VALUES_PER_FIELD)).to_bytes(4)
        elif isinstance(field, np.ndarray):
            data = field.flat[:: field.size // _VALUES_PER_FIELD | 1].tobytes()
        else:
            data = "\0".join(ascii(text[:_VALUES_PER_FIELD]) for text in field).encode()
        checksum = zlib.crc32(data, checksum)
    return checksum


class EpochChecksum:
    """The checksums of the samples in one epoch of one DataLoader."""

    def __init__(self, number: int, iterator: object, length: int) -> None:
        """`length` is the dataset's, or -1."""
        self.has_fed = self.has_ended = False
        self.loader_info = {
            "workers": getattr(iterator, "_num_workers", -1),
            "persistent": int(getattr(iterator, "_persistent_workers", False)),
            "stream": int(getattr(iterator, "_dataset_kind", 0)),
        }
        self._number, self._iterator, self._length = number, weakref.ref(iterator), length
        self._first_batch: tuple[int, int] | None = None
        self._indices = self._drawn = self._first_samples = self._first_samples_drawn = 0
        self._taken = 0
        self.start = FirstBatches(iterator)
        self.is_starting = True
        """Whether the next batch is for `take_contents`, whatever its indices."""
        self.is_early = number < EPOCHS_WITH_CONTENTS
        """Whether a batch that has one of the first samples is for `take_contents`."""

    @property
    def is_over(self) -> bool:
        return self.has_ended or self._iterator() is None

    @never_compiled
    def take_contents(self, batch: object, samples: int, indices: list[int] | None) -> None:
        """For the training thread, before the script can change the batch."""
        number, self._taken = self._taken, self._taken + 1
        self.is_starting = self.is_early and number < len(self.start.worker_pids)
        if not number:
            self.start.take_draws()
        if not self.is_early:
            return
        if self.start.wants_batch(number) and (fields := list(_fields(batch))):
            self.start.batches.append(checksum := _of_contents(fields))
            if not number:
                self._first_batch = checksum, samples
                self.start.first_tensor = weakref.ref(fields[0]) if isinstance(fields[0], torch.Tensor) else type(None)
        if not indices or min(indices) >= FIRST_SAMPLES:
            return
        if fields := [field for field in _fields(batch) if len(field) == len(indices)]:
            for place in [place for place, index in enumerate(indices) if index < FIRST_SAMPLES][:FIRST_SAMPLES]:
                self._first_samples += _of_contents([field[place : place + 1] for field in fields])
                self._first_samples_drawn += 1

    def take_indices(self, indices: list[int] | None = None) -> None:
        self.start.take_indices(indices)
        if indices:
            self._indices += sum(map(hash, zip(indices, indices, strict=True)))  # A number's own hash is itself.
            self._drawn += len(indices)

    def take_many_indices(self, batches: Sequence[list[int] | None]) -> None:
        """The start of an epoch needs its first batches one by one, and of the others only their number."""
        first = 0 if len(self.start.order) >= ORDER_LENGTH else ORDER_LENGTH
        for indices in batches[:first]:
            self.take_indices(indices)
        if rest := batches[first:]:
            self.take_indices(list(itertools.chain.from_iterable(filter(None, rest))))
            self.start.fetched += len(rest) - 1

    def opening_rows(self, step: int) -> Iterator[Row]:
        had_fed, self.has_fed = self.has_fed, True
        if self._first_batch and not had_fed:
            yield "first batch", self._number, step, *self._first_batch, self._length

    def closing_rows(self, step: int) -> Iterator[Row]:
        if self._drawn:
            yield "indices", self._number, step, self._indices & _MASK, self._drawn, self._length
        if self._first_samples_drawn:
            yield "first samples", self._number, step, self._first_samples, self._first_samples_drawn, self._length
        self._drawn = self._first_samples_drawn = 0
