"""The state of the script's own random generators."""

import random
from typing import Any

import numpy as np
import torch

from ddpjobs.training.rng import without_arrays


def generator_state(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}", generator.get_state().tolist()
    if isinstance(generator, np.random.Generator):
        return "numpy", without_arrays(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return "numpy legacy", without_arrays(generator.get_state(legacy=False))
    return "python", generator.getstate()


def restored_generator(present: Any, saved: tuple[str, Any]) -> Any:
    """The present one with that state, or a new one where the script has none yet."""
    kind, state = saved
    if kind.startswith("torch"):
        generator = present if isinstance(present, torch.Generator) else torch.Generator(kind.split()[1])
        return generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    if kind == "python":
        (plain := present if isinstance(present, random.Random) else random.Random()).setstate(state)
        return plain
    bits = getattr(np.random, state["bit_generator"])
    if kind == "numpy":
        new = present if isinstance(present, np.random.Generator) else np.random.Generator(bits())
        new.bit_generator.state = state
        return new
    (legacy := present if isinstance(present, np.random.RandomState) else np.random.RandomState(bits())).set_state(
        state
    )
    return legacy


def generators_of(obj: object, depth: int = 4) -> list[Any]:
    """Those among the attributes of a loader, a sampler or a data set, and among theirs."""
    if isinstance(obj, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
        return [] if isinstance(obj, random.SystemRandom) else [obj]
    if not depth or isinstance(obj, type | torch.Tensor | type(random)):
        return []
    is_short = isinstance(obj, list | tuple) and len(obj) <= 32
    own = getattr(obj, "__dict__", {})
    parts = obj if is_short else [own[name] for name in own if name != "_iterator"]
    return list({id(one): one for part in parts for one in generators_of(part, depth - 1)}.values())  # type: ignore[attr-defined]
