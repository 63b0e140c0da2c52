"""The DDP comm hook behind `compress`: gradients travel in 16 bits, and a finite gradient stays finite."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.util.errors import UsageError

_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_MAX_EXPONENT = 15
"""The scaled sum stays below 2 to this power, which is half of what fp16 can hold."""


def compression_dtype(compress: object) -> torch.dtype | None:
    if compress is not None and compress not in tuple(_TYPES):
        raise UsageError(f'job.ddp\'s compress must be "fp16", "bf16" or None, not {compress!r}.')
    return _TYPES.get(str(compress))


def compress_gradients(model: DistributedDataParallel, dtype: torch.dtype) -> None:
    """torch's own hooks overflow above 65,504, lose what is below 6e-8, and refuse bf16 on gloo."""
    model.register_comm_hook(_CompressionHook(model.process_group, dtype), _CompressionHook.compressed)


Unpack = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]
"""From the sum of the messages, the mean of the values: in the second argument, or else in a new tensor."""


def packed(values: torch.Tensor, dtype: torch.dtype, group: dist.ProcessGroup) -> tuple[torch.Tensor, Unpack]:
    """The message to all-reduce, and how to read the result. It overwrites `values`."""
    ranks, peak = group.size(), _peak(values, group)
    # Scaling by a power of two loses no bits. The scale stays a tensor, so that the host never waits for the GPU.
    headroom = math.ceil(math.log2(ranks)) - _MAX_EXPONENT
    exponent = torch.frexp(peak.nan_to_num(posinf=1.0)).exponent + headroom
    unit = exponent.to(peak.dtype).exp2().clamp(min=torch.finfo(peak.dtype).tiny * ranks**2)

    def unpack(total: torch.Tensor, target: torch.Tensor | None) -> torch.Tensor:
        mean = total.to(peak.dtype) if target is None else target.copy_(total)
        # Rounding may carry the mean past the peak, and so past the largest finite number.
        return mean.mul_(unit / ranks).clamp_(-peak, peak)

    return values.div_(unit).to(dtype), unpack


def _peak(values: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """The largest magnitude on any rank. It blocks, since a collective in a callback could run out of order."""
    least, most = torch.aminmax(values)
    peak = torch.maximum(-least, most).nan_to_num(nan=math.inf, posinf=math.inf)
    dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    return peak


class _CompressionHook:
    def __init__(self, group: dist.ProcessGroup, dtype: torch.dtype) -> None:
        self._group = group
        self._dtype = dtype
        self._ranks = group.size()
        self._in_use: dict[int, object] = {}
        """By bucket. The callback runs on another CUDA stream, so the tensors that it reads must be kept alive."""

    def __getstate__(self) -> dict[str, object]:
        """A copy of a DDP model copies its hook's state too, but never calls the hook."""
        return {}

    def compressed(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:  # type: ignore[name-defined]
        gradients: torch.Tensor = bucket.buffer()
        if gradients.is_sparse or gradients.element_size() <= self._dtype.itemsize or not gradients.numel():
            return self._all_reduce(gradients.div_(self._ranks)).then(lambda done: done.value()[0])
        message, unpack = packed(gradients, self._dtype, self._group)
        self._in_use[bucket.index()] = unpack
        return self._all_reduce(message).then(lambda done: unpack(done.value()[0], gradients))

    def _all_reduce(self, values: torch.Tensor) -> torch.futures.Future[list[torch.Tensor]]:
        return dist.all_reduce(values, group=self._group, async_op=True).get_future()  # type: ignore[no-any-return]
