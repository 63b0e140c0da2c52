"""Pickles samples and batches for another rank of the same job."""

import io
import pickle
from typing import IO, Any

import torch

from ddpjobs.util.errors import UsageError


class _PortablePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own pickling would send the whole storage that a row is a view of, and name the sender's GPU."""
        if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_quantized:
            return NotImplemented
        flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        data = pickle.PickleBuffer(flat.view(torch.uint8).numpy())  # type: ignore[arg-type]
        return _tensor, (data, value.dtype, tuple(value.shape), value.is_cuda)


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], on_gpu: bool) -> torch.Tensor:
    tensor = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    return tensor.reshape(shape).cuda() if on_gpu else tensor.reshape(shape)


def dump_portable(value: object, file: IO[bytes]) -> None:
    """Large tensors and arrays are written without a copy. `pickle.load` reads the result."""
    _PortablePickler(file, protocol=5).dump(value)


def dump_filler(batch: object) -> bytes:
    """Pickles a batch for a rank that has no batch of its own to use as filler."""
    try:
        dump_portable(batch, file := io.BytesIO())
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"a rank with no data needs a filler batch from another rank, but the batch cannot be pickled ({error})."
            " Build batches from tensors and other picklable values, or give every rank some data."
        ) from None
    return file.getvalue()
