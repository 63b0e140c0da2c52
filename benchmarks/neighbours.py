"""Whether `compare` of a run alone and the same run on a shared node names what was planted, and nothing else.

Each cause is planted three times, in runs of 100 steps. Real neighbours spin on the rank's core or write to its disk.
The three GPU causes are planted through the doubles. State D without a disk wait is the wait of vfork.
"""

import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import ddpjobs
from benchmarks.causes import SEED
from benchmarks.stage import Case, Stage

ROUNDS_FOR_A_TURN = 3
STEPS = 100
PACE = 0.03
"""The seconds of a step of the model `offloaded`, which is the same on any machine."""
SYNCS = 20
DATA_BYTES, WRITERS = 16 << 20, 6

_SPIN = "import os, sys\nos.sched_setaffinity(0, {int(sys.argv[1])})\nwhile True: pass"
_WRITE = (
    "import mmap, os, sys\nblock = mmap.mmap(-1, 64 << 20)\n"
    "file = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_DIRECT | os.O_DSYNC)\n"
    "while True: os.pwrite(file, block, 0)"
)


class Scene(NamedTuple):
    alone: Case
    interference: Case
    neighbours: list[list[str]] = []  # noqa: RUF012
    """Each is a Python program and its arguments."""


def _case(*, gpus: int = 0, **plan: object) -> Case:
    usual = {"model": "offloaded", "steps": STEPS, "epochs": 1, "threads": 1}
    return Case(usual | plan, ranks=1, gpus=gpus, traits={"clock-0": "0 1410"})


def _syncing() -> Case:
    """It syncs alone too, so that each of the GPU's causes has the syncs to be mistaken for."""
    return _case(gpus=1, syncs=SYNCS, phase="backward")


def cores(draw: random.Random, turn: int, folder: Path) -> Scene:
    core = max(os.sched_getaffinity(0))
    alone = _case(model=("cnn", "transformer", "gru")[turn % 3], core=core, gpus=turn % 2, syncs=SYNCS * (turn % 2))
    return Scene(alone, alone, [[_SPIN, str(core)]] * draw.choice([1, 2]))


def disk_wait(draw: random.Random, turn: int, folder: Path) -> Scene:
    """The rank reads, a worker reads, or the rank writes, while neighbours write to the same disk."""
    with (data := folder / "data").open("wb") as file:
        file.write(draw.randbytes(DATA_BYTES))
        os.fsync(file.fileno())
    traffic = {"read_bytes": 4 << 20, "workers": turn % 3} if turn % 3 < 2 else {"written_bytes": 2 << 20}
    alone = _case(file=str(data), **traffic)
    return Scene(alone, alone, [[_WRITE, str(folder / f"neighbour-{number}")] for number in range(WRITERS)])


def shared_gpu(draw: random.Random, turn: int, folder: Path) -> Scene:
    alone = _syncing()
    traits = alone.traits | {"pids-0": str(os.getpid())}
    return Scene(alone, replace(alone, traits=traits, interference={"delay": draw.uniform(0.5, 1.5) * PACE}))


def gpu_throttled(draw: random.Random, turn: int, folder: Path) -> Scene:
    alone, strength = _syncing(), draw.uniform(0.5, 1.5)
    traits = {"clock-0": f"{(0x4, 0x20, 0x80)[turn % 3]} {1410 / (1 + strength):.0f}"}
    return Scene(alone, replace(alone, traits=traits, interference={"delay": strength * PACE}))


def host_sync(draw: random.Random, turn: int, folder: Path) -> Scene:
    """Each sync takes longer. Or, for want of a driver to be held in, the process is held in state D by vfork."""
    alone, added = _syncing(), draw.uniform(0.5, 1.5) * PACE
    return Scene(
        alone, replace(alone, interference={"held": PACE + added} if turn % 2 else {"sync_seconds": added / SYNCS})
    )


def state_d(draw: random.Random, turn: int, folder: Path) -> Scene:
    """Every other time it also reads from the disk, alone and with neighbours."""
    alone = disk_wait(draw, 0, folder).alone if turn % 2 else _case()
    return Scene(alone, replace(alone, interference={"held": draw.uniform(2, 3) * PACE}))


def healthy(draw: random.Random, turn: int, folder: Path) -> Scene:
    alone = (_syncing(), disk_wait(draw, 0, folder).alone, _case(model="cnn"))[turn % 3]
    return Scene(alone, alone)


PLANTS: dict[Callable[[random.Random, int, Path], Scene], list[str]] = {
    cores: ["cores"],
    disk_wait: ["disk-wait"],
    shared_gpu: ["shared-gpu"],
    gpu_throttled: ["gpu-throttled"],
    host_sync: ["host-sync"],
    state_d: [],
    healthy: [],
}
"""With the right answer."""


@contextmanager
def _running(program: list[str]) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", *program]) as neighbour:
        try:
            yield
        finally:
            neighbour.kill()


def _among(neighbours: list[list[str]]) -> AbstractContextManager[object]:
    with ExitStack() as stack:
        for program in neighbours:
            stack.enter_context(_running(program))
        return stack.pop_all()


def neighbours(folder: Path, rounds: int) -> bool:
    turns = max(1, rounds // ROUNDS_FOR_A_TURN)
    print(f"compare on {turns * len(PLANTS)} pairs of a run alone and with neighbours, from the seed {SEED}")
    stage, draw, runs = Stage(folder), random.Random(SEED), dict[str, ddpjobs.Run]()
    right, wrong = dict.fromkeys(PLANTS, 0), 0
    for turn in range(turns):
        for plant, answer in PLANTS.items():
            scene = plant(draw, turn, stage.folder)
            if (key := repr(scene.alone)) not in runs:
                runs[key] = stage.run(scene.alone)
            with _among(scene.neighbours):
                interference = stage.run(scene.interference)
            compared = ddpjobs.compare(runs[key], interference).runs[1]
            named = [cause.cause for cause in compared.slowdown.causes] if compared.slowdown else []
            # A slow-down that has no cause must still be told.
            is_right = named[:1] == answer and (plant is healthy or compared.slowdown is not None)
            right[plant] += is_right
            wrong += bool(set(named) - set(answer))
            told = named or ("unexplained" if compared.slowdown else "no slow-down")
            factor = 1 / (compared.speedup or 1)
            print(
                f"  {'ok  ' if is_right else 'MISS'} {plant.__name__}, {factor:.2f} times as long: {told}", flush=True
            )
            if not is_right:
                print(f"       ddpjobs compare {runs[key].dir} {interference.dir}")
    planted = [count for plant, count in right.items() if PLANTS[plant]]
    print(f"  the planted cause is named first in {sum(planted)} of {turns * len(planted)}; the target is all")
    print(f"  state D without a disk wait is left unexplained in {right[state_d]} of {turns}")
    print(f"  {right[healthy]} of {turns} healthy pairs get no cause, and {wrong} of all get one that was not planted")
    return all(count == turns for count in right.values())
