"""Saves and restores the script's own random generators."""

import random
from typing import Any

import numpy as np
import torch

from ddpjobs.training.rng import without_arrays
from ddpjobs.training.state.kinds import GENERATORS


def generator_state(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}", generator.get_state().tolist()
    if isinstance(generator, np.random.Generator):
        return "numpy", without_arrays(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return "numpy legacy", without_arrays(generator.get_state(legacy=False))
    return "python", generator.getstate()


def restored_generator(present: Any, saved: tuple[str, Any]) -> Any:
    """Loads the state into `present`, or into a new generator if the script has none yet."""
    kind, state = saved
    generator: Any
    if kind.startswith("torch"):
        generator = present if isinstance(present, torch.Generator) else torch.Generator(kind.split()[1])
        return generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    if kind == "python":
        generator = present if isinstance(present, random.Random) else random.Random()
        generator.setstate(state)
        return generator
    bits = getattr(np.random, state["bit_generator"])
    if kind == "numpy":
        generator = present if isinstance(present, np.random.Generator) else np.random.Generator(bits())
        generator.bit_generator.state = state
        return generator
    generator = present if isinstance(present, np.random.RandomState) else np.random.RandomState(bits())
    generator.set_state(state)
    return generator


def generators_of(obj: object, depth: int = 4) -> list[Any]:
    """The generators in the attributes of a loader, a sampler or a dataset, down to `depth` levels."""
    if isinstance(obj, GENERATORS):
        return [] if isinstance(obj, random.SystemRandom) else [obj]
    if not depth or isinstance(obj, type | torch.Tensor | type(random)):
        return []
    is_short = isinstance(obj, list | tuple) and len(obj) <= 32
    own = getattr(obj, "__dict__", {})
    parts = obj if is_short else [own[name] for name in own if name != "_iterator"]
    return list({id(one): one for part in parts for one in generators_of(part, depth - 1)}.values())  # type: ignore[attr-defined]
