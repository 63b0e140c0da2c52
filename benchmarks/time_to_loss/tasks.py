"""The two tasks, the methods, and the rule for the learning rate that every method follows."""

import gzip
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
CONTEXT = 8
WARM_UP, FINAL_RATE = 0.05, 0.1
PERIOD = 32
"""The steps between two exchanges of local SGD."""
ALONE = {"one node": 1, "one node, twice the batch": 2}
"""The methods that send nothing, with the multiples of the task's batch."""

Samples = tuple[torch.Tensor, torch.Tensor]


class Task(NamedTuple):
    network: Callable[[], nn.Module]
    train: Samples
    held_out: Samples
    batch: int
    """Of one forward pass on one node. It is large enough that a step is not mostly Python's overhead."""
    steps: int
    """Of one node."""

    def batches(self, seed: int, node: int, nodes: int) -> Iterator[Samples]:
        """Shuffled epochs without end, of which each node takes its share."""
        generator, count = torch.Generator().manual_seed(seed), len(self.train[0])
        epochs = (torch.randperm(count, generator=generator)[count % self.batch :] for _ in itertools.count())
        indices = (batch for epoch in epochs for batch in epoch.split(self.batch))
        return ((self.train[0][own], self.train[1][own]) for own in itertools.islice(indices, node, None, nodes))

    @torch.no_grad()
    def held_out_loss(self, model: nn.Module) -> float:
        parts = zip(*(part.split(500) for part in self.held_out), strict=True)
        return sum(F.cross_entropy(model(x), y, reduction="sum").item() for x, y in parts) / len(self.held_out[0])


def language() -> Task:
    """A feed-forward language model predicts the next character of Python's language reference."""

    def network() -> nn.Module:
        return nn.Sequential(
            nn.Embedding(128, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, 256), nn.ReLU(), nn.Linear(256, 128)
        )

    def windows(passages: torch.Tensor) -> Samples:
        rows = passages.unfold(1, CONTEXT + 1, 1).flatten(0, 1)
        return rows[:, :-1], rows[:, -1]

    lines = dict.fromkeys(" ".join(line.split()) for topic in topics.values() for line in topic.splitlines())
    text = torch.tensor(list("\n".join(lines).encode("ascii", "replace")))  # Topics overlap, so lines come once.
    passages = text.unfold(0, 128, 128)
    passages = passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]
    return Task(network, windows(passages[150:]), windows(passages[:150]), batch=256, steps=1600)


def images() -> Task:
    """A small convolutional network classifies Fashion-MNIST."""

    def network() -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 8, 5, stride=2, padding=2), nn.ReLU(), nn.Conv2d(8, 16, 5, stride=2, padding=2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(16 * 7 * 7, 96), nn.ReLU(), nn.Linear(96, 10)),
        )

    def read(name: str, header: int) -> torch.Tensor:
        data = bytearray(gzip.decompress((FASHION_MNIST / f"{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    def part(name: str, count: int) -> Samples:
        pixels = read(f"{name}-images-idx3", 16).view(-1, 1, 28, 28)[:count]
        return pixels / 127.5 - 1, read(f"{name}-labels-idx1", 8)[:count].long()

    return Task(network, part("train", 60_000), part("t10k", 5000), batch=32, steps=1600)


TASKS = {"language": language, "images": images}


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)


def set_rate(optimizer: torch.optim.Optimizer, peak: float, step: int, steps: int) -> None:
    """A linear warm-up, and a linear decay to a tenth at `steps`. The rate then stays there."""
    done = (step + 1) / steps
    optimizer.param_groups[0]["lr"] = peak * min(done / WARM_UP, max(FINAL_RATE, 1 - (1 - FINAL_RATE) * done))
