"""Pickles objects that the loops created and that are not plain values, such as an Enum or a transform."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch


class TooLarge(Exception):
    pass


class _Buffer(io.BytesIO):
    def __init__(self, max_bytes: float) -> None:
        super().__init__()
        self._left = max_bytes

    def reserve(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise TooLarge

    def write(self, data: Any) -> int:
        self.reserve(memoryview(data).nbytes)
        return super().write(data)


def pickled(
    value: object, keys: Mapping[int, str], encode_tensor: Callable[[torch.Tensor], Any], max_bytes: float
) -> dict[str, Any] | None:
    """None if pickling fails. The objects in `keys`, by id, are saved by key: a resumed script has them."""
    buffer = _Buffer(max_bytes)
    tensors: list[Any] = []
    numbers: dict[int, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> str | int | None:
            if id(part) in keys and part is not value:
                return keys[id(part)]
            if type(part) in (torch.Tensor, torch.nn.Parameter):
                if id(part) not in numbers:
                    numbers[id(part)] = len(tensors)
                    tensors.append((part, encoded := encode_tensor(part)))
                    buffer.reserve(part.numel() * part.element_size() if encoded[0] == "own" else 0)
                return numbers[id(part)]
            if issubclass(type(part), np.ndarray) and part.nbytes > max_bytes:  # Before a memory map is read.
                raise TooLarge
            return None

    try:
        Pickler(buffer, protocol=4).dump(value)
    except TooLarge:
        raise
    except Exception:  # A library's object may raise anything.
        return None
    data = torch.frombuffer(bytearray(buffer.getbuffer()), dtype=torch.uint8)
    return {"kind": "pickled", "is_kept": False, "pickle": data, "tensors": [encoded for _, encoded in tensors]}


def unpickled(entry: Mapping[str, Any], object_of: Callable[[str], Any], decode_tensor: Callable[[Any], Any]) -> Any:
    tensors = [decode_tensor(encoded) for encoded in entry["tensors"]]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: str | int) -> Any:
            return object_of(key) if isinstance(key, str) else tensors[key]

    return Unpickler(io.BytesIO(entry["pickle"].numpy().tobytes())).load()
