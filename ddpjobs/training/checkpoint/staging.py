"""Copies a state into host memory that is used again for each save, so that training can go on while it is written."""

import copy
import mmap
from collections import Counter
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import nn

from ddpjobs.training.checkpoint.digests import memory_of
from ddpjobs.training.checkpoint.state_dict import map_tensors, tensors_in

MIN_BLOCK_BYTES = 1 << 16
"""A smaller tensor is simply cloned."""
_MADV_HUGEPAGE = 14  # A Python that was built for older kernels lacks the name.
_MADV_WIPEONFORK = 18
"""Without it, a write after the fork of a DataLoader worker would duplicate each page."""
_PORTABLE = 1
"""cudaHostRegisterPortable: the memory counts as pinned for every GPU."""

_T = TypeVar("_T")


def block_sizes(state: Any) -> Counter[int]:
    """The blocks that a copy of the state needs: how many of each size in bytes. Tied weights count once."""
    return Counter({memory_of(one): one.nbytes for one in tensors_in(state) if _needs_block(one)}.values())


class StagingBuffer:
    """One block of memory for each large tensor, pinned if the device is a GPU.

    The blocks are mapped here, since torch rounds pinned memory up to a power of two.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: dict[int, list[torch.Tensor]] = {}
        self._pinned: set[int] = set()

    @property
    def sizes(self) -> Counter[int]:
        return Counter({size: len(blocks) for size, blocks in self._blocks.items()})

    @property
    def nbytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._blocks.items())

    def resize(self, sizes: Counter[int]) -> None:
        """Keeps the blocks that `sizes` needs, frees the rest and adds what is missing. Raises OSError if it cannot."""
        for size, blocks in self._blocks.items():
            while len(blocks) > sizes[size]:
                self._unpin(blocks.pop())
        # All are mapped before any is filled, so that huge pages can span neighbouring blocks.
        for block in [_mapped(size) for size in (sizes - self.sizes).elements()]:
            self._blocks.setdefault(block.nbytes, []).append(self._pin(block.zero_()))

    def stage(self, state: _T) -> _T:
        """A deep copy on the CPU, which is valid until the next call. Call `resize(block_sizes(state))` first.

        Tensors must be in dicts, lists and tuples. Tied weights stay one tensor.
        """
        free = {size: iter(blocks) for size, blocks in self._blocks.items()}
        copies: dict[tuple[object, ...], torch.Tensor] = {}
        to_fill: list[tuple[torch.Tensor, torch.Tensor]] = []

        def stage_tensor(tensor: torch.Tensor) -> torch.Tensor:
            if (values := copies.get(key := memory_of(tensor))) is None:
                if _needs_block(tensor):
                    values = _view_like(tensor, next(free[tensor.nbytes]))
                    to_fill.append((values, tensor))
                else:
                    values = tensor.detach() if tensor.is_meta else tensor.detach().to("cpu", copy=True)
                copies[key] = values
            return _like(tensor, values)

        staged: _T = map_tensors(state, stage_tensor, _deep_copy)
        with torch.no_grad():  # The copies come last, since each empties the CPU's caches.
            for values, tensor in to_fill:
                values.copy_(tensor, non_blocking=tensor.device == self._device)  # A rank may have further GPUs.
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return staged

    def _pin(self, block: torch.Tensor) -> torch.Tensor:
        if self._device.type == "cuda" and not int(
            torch.cuda.cudart().cudaHostRegister(block.data_ptr(), block.nbytes, _PORTABLE)
        ):
            self._pinned.add(block.data_ptr())
        elif self._device.type == "cuda":  # The copy is only slower. But CUDA reports the error at the next kernel.
            with suppress(RuntimeError):
                torch.ones(1, device=self._device)
        return block

    def _unpin(self, block: torch.Tensor) -> None:
        if block.data_ptr() in self._pinned:
            self._pinned.remove(block.data_ptr())
            torch.cuda.cudart().cudaHostUnregister(block.data_ptr())


def _mapped(size: int) -> torch.Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    for advice in _MADV_HUGEPAGE, _MADV_WIPEONFORK:
        with suppress(OSError):  # Not every kernel takes it.
            memory.madvise(advice)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _needs_block(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return is_dense and not is_special and tensor.nbytes >= MIN_BLOCK_BYTES


def _view_like(tensor: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    """It keeps channels_last, and drops gaps."""
    strides = (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()
    return block.view(tensor.dtype).as_strided(tensor.shape, strides)


def _deep_copy(value: Any) -> Any:
    return value if type(value) is torch.dtype else copy.deepcopy(value)


def _like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if type(original) is nn.Parameter:
        return nn.Parameter(values, original.requires_grad)
    return values.detach().requires_grad_() if original.requires_grad else values
