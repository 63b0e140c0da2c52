"""What can go wrong, and when. A seed fixes the list; where a delay lands in the code is up to the machine."""

import random
from dataclasses import dataclass, replace

MOMENTS = START_UP, TRAINING, SAVE, SHUT_DOWN, BUILD = "start-up", "training", "save", "shut-down", "build"
FILLS = "disk-bytes", "disk-files"

_IN_THE_JOB = {START_UP: 4, TRAINING: 3, SAVE: 3, SHUT_DOWN: 1}
VICTIMS: dict[str, tuple[int, dict[str, int]]] = {
    "rank": (6, _IN_THE_JOB),
    "worker": (1, {TRAINING: 1}),
    "sampler": (1, {TRAINING: 1, SAVE: 1}),
    "monitor": (2, _IN_THE_JOB),
    "proxy": (2, _IN_THE_JOB),
    "mpiexec": (2, _IN_THE_JOB),
    "supervisor": (3, _IN_THE_JOB),
    "command": (2, _IN_THE_JOB),
    "everything": (2, _IN_THE_JOB),
    "finaliser": (6, {BUILD: 1}),
    **dict.fromkeys(FILLS, (1, _IN_THE_JOB | {BUILD: 3})),
}
"""Each one's weight in the draw, and those of its moments."""


@dataclass(frozen=True)
class Fault:
    victim: str
    moment: str
    when: float
    """From 0 to 1: how far into the moment."""
    which: float
    """From 0 to 1: which of several such processes, or how much room a full disk has left."""

    def sooner(self, factor: float) -> "Fault":
        return replace(self, when=self.when / factor)

    def __str__(self) -> str:
        return f"{self.victim}@{self.moment}"


def draw_faults(kills: int, fills: int, chance: random.Random) -> list[Fault]:
    processes = {victim: weight for victim, (weight, _) in VICTIMS.items() if victim not in FILLS}
    victims = [_draw(processes, chance) for _ in range(kills)] + [FILLS[n % len(FILLS)] for n in range(fills)]
    chance.shuffle(victims)
    return [Fault(victim, _draw(VICTIMS[victim][1], chance), chance.random(), chance.random()) for victim in victims]


def named_fault(text: str, chance: random.Random) -> Fault:
    victim, _, moment = text.partition("@")
    if victim not in VICTIMS:
        raise ValueError(f"there is no victim {victim!r}. Choose from: {', '.join(VICTIMS)}")
    if moment not in (moments := VICTIMS[victim][1]):
        raise ValueError(f"{victim} has no moment {moment!r}. Choose from: {', '.join(moments)}")
    return Fault(victim, moment, chance.random(), chance.random())


def _draw(weights: dict[str, int], chance: random.Random) -> str:
    return chance.choices(list(weights), list(weights.values()))[0]
