"""A plain torchrun script that trains one of four models, with the faults that its argument names, as JSON.

It knows nothing of ddpjobs. `Plan` lists what can be planted. What neighbours do to it comes from the variable
INTERFERENCE, as JSON too, so that a run alone and one with neighbours have the same arguments.
"""

import atexit
import importlib
import json
import mmap
import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset

BATCH, CLASSES = 32, 10
PIECE = 1 << 20


@dataclass(frozen=True)
class Plan:
    model: str = "cnn"
    seed: int = 0
    steps: int = 50
    """Forward passes of each rank in an epoch."""
    epochs: int = 2
    ballast: int = 0
    """Further weights, which cost little but their exchange."""
    workers: int = 0
    load: float = 0.0
    """The seconds for which each batch waits on a store."""
    culprit: int = 0
    delay: float = 0.0
    """The seconds by which the culprit is late, in `phase`, at every `every`-th step."""
    phase: str = "other"
    every: int = 1
    shares: tuple[float, ...] = ()
    """Of the data, under Join; or with `joins` off, of each batch."""
    joins: bool = True
    duplicate: str = ""
    """`same` or `shuffled`: no sampler, and each rank in that order."""
    diverge: str = ""
    """`rate`, `nudge` or `bypass`."""
    threads: int = 0
    spinners: int = 0
    syncs: int = 0
    """In each step, on the double of a GPU."""
    sync_seconds: float = 0.0
    """What each of them takes."""
    held: float = 0.0
    """Each step stays in state D until it has lasted so long, and touches no disk."""
    core: int = -1
    """The only one that it computes on."""
    file: str = ""
    read_bytes: int = 0
    """Each batch reads so many of `file`, past the cache."""
    written_bytes: int = 0
    """Each step writes so many to `file`, and waits until the disk has them."""
    writing: float = 0.0
    """It does so again until these seconds are over, however fast the disk is."""
    save_every: int = 0
    save_bytes: int = 0
    compress: bool = False
    accumulate: int = 1
    watts: tuple[float, ...] = ()
    """What the double of NVML is to draw on rank 0's GPU: while it trains, and while it waits in Join."""


class Samples(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, count: int, plan: Plan, is_culprit: bool) -> None:
        generator = torch.Generator().manual_seed(plan.seed)
        self.labels = torch.randint(CLASSES, (count,), generator=generator)
        self.inputs = torch.randn(count, 28, 28, generator=generator) + self.labels[:, None, None] / CLASSES
        self.wait = plan.load + plan.delay * (is_culprit and plan.phase == "data")
        self.plan = plan

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs[index], self.labels[index]

    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        time.sleep(self.wait)
        if self.plan.read_bytes:
            read_past_the_cache(self.plan.file, self.plan.read_bytes)
        return [self[index] for index in indices]


class Network(nn.Module):
    """`offloaded` sleeps, as a host does while an accelerator works, so that four ranks fit on two cores."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.kind = plan.model
        self.ballast = nn.Parameter(torch.zeros(plan.ballast + 1))
        self.body: nn.Module
        if plan.model == "cnn":
            layers = nn.Conv2d(1, 24, 5, padding=2), nn.ReLU(), nn.Conv2d(24, 24, 5, 2), nn.ReLU(), nn.MaxPool2d(2)
            self.body = nn.Sequential(nn.Unflatten(1, (1, 28)), *layers, nn.Flatten(), nn.Linear(864, 64))
        elif plan.model == "transformer":
            blocks = [nn.TransformerEncoderLayer(64, 2, 256, batch_first=True) for _ in range(2)]
            self.body = nn.Sequential(nn.Linear(28, 64), *blocks)
        elif plan.model == "gru":
            self.body = nn.GRU(28, 64, 4, batch_first=True)
        else:
            self.body = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU())
        self.head = nn.Linear(64, CLASSES)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        features = self.body(inputs + self.ballast[0])
        features = features[0] if isinstance(features, tuple) else features
        if self.kind == "offloaded":
            time.sleep(0.0003 * len(inputs))
            features.register_hook(lambda _: time.sleep(0.0006 * len(inputs)))
        logits: torch.Tensor = self.head(features.mean(1) if features.ndim == 3 else features)
        return logits


class Training:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.rank, self.ranks, self.step = plan, dist.get_rank(), dist.get_world_size(), 0
        self.is_culprit = self.rank == plan.culprit
        torch.manual_seed(plan.seed)
        network = Network(plan)
        network.head.register_forward_pre_hook(lambda *_: self.dawdle("forward"))
        network.head.bias.register_hook(lambda _: self.dawdle("backward"))
        self.model = DistributedDataParallel(network)
        if plan.compress:
            self.model.register_comm_hook(None, fp16_compress_hook)
        rate = 0.011 if plan.diverge == "rate" and self.is_culprit else 0.01
        self.optimizer = torch.optim.SGD(network.parameters(), lr=rate)
        if plan.syncs:
            use_gpu_double(plan.sync_seconds)
        self.gate = Gate(plan.held) if plan.held else None
        self.meter = Meter(plan.watts) if plan.watts and not self.rank else None

    def dawdle(self, phase: str) -> None:
        if self.is_culprit and self.plan.delay and phase == self.plan.phase and not self.step % self.plan.every:
            time.sleep(self.plan.delay * self.plan.every)

    def loader(self) -> DataLoader[Any]:
        plan, batch, sampler = self.plan, BATCH, None
        data: Any = Samples(plan.steps * BATCH * (1 if plan.duplicate else self.ranks), plan, self.is_culprit)
        if plan.shares:
            first, end = (round(sum(plan.shares[:rank]) * self.ranks * BATCH) for rank in (self.rank, self.rank + 1))
            data, batch = (
                Subset(data, range(first * plan.steps, end * plan.steps)),
                batch if plan.joins else end - first,
            )
        elif not plan.duplicate:
            sampler = DistributedSampler[Any](data, seed=plan.seed)
        order = torch.Generator().manual_seed(plan.seed + self.rank * (plan.duplicate == "shuffled"))
        workers: dict[str, Any] = {"num_workers": plan.workers, "persistent_workers": plan.workers > 0}
        return DataLoader(data, batch, shuffle=not sampler, sampler=sampler, generator=order, **workers)

    def run(self) -> None:
        plan, loader = self.plan, self.loader()
        for epoch in range(plan.epochs):
            if isinstance(loader.sampler, DistributedSampler):
                loader.sampler.set_epoch(epoch)
            joining: AbstractContextManager[Any] = Join([self.model]) if plan.shares and plan.joins else nullcontext()
            with joining:
                for place, (inputs, labels) in enumerate(loader, 1):
                    self.take(inputs, labels, is_last=not place % plan.accumulate)
                if self.meter:
                    self.meter.draw(waiting=True)
            if self.meter:
                self.meter.draw(waiting=False)

    def take(self, inputs: torch.Tensor, labels: torch.Tensor, *, is_last: bool) -> None:
        plan = self.plan
        self.dawdle("other")
        if self.gate:
            self.gate.wait()
        if plan.written_bytes:
            write_through(plan.file, plan.written_bytes, time.monotonic() + plan.writing)
        with nullcontext() if is_last else self.model.no_sync():
            model = self.model.module if plan.diverge == "bypass" else self.model
            loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
        for _ in range(plan.syncs if self.is_culprit or plan.culprit < 0 else 1) if plan.syncs else ():
            loss.item()
        if not is_last:
            return
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        if plan.diverge == "nudge" and self.is_culprit and self.step == plan.steps // 2:
            self.model.module.head.weight.data.mul_(1.001)
        if plan.save_every and self.is_culprit and not self.step % plan.save_every:
            torch.save(torch.ones(plan.save_bytes // 4), f"saved-{os.getpid()}.pt")
            os.unlink(f"saved-{os.getpid()}.pt")


class Meter:
    """Sets the power of the double's GPU 0, and keeps the true joules of waiting in waited.txt."""

    def __init__(self, watts: tuple[float, ...]) -> None:
        self._watts, self._waited, self._is_waiting = watts, 0.0, False
        self._file = Path(os.environ["NVML_DOUBLE"], "power-0")
        self._since, self._joules, _ = map(float, self._file.read_text().split())

    def draw(self, *, waiting: bool) -> None:
        used = ((now := time.time()) - self._since) * self._watts[self._is_waiting]
        self._waited += used * self._is_waiting
        self._since, self._joules, self._is_waiting = now, self._joules + used, waiting
        (temporary := self._file.with_name("temporary")).write_text(f"{now} {self._joules} {self._watts[waiting]}")
        temporary.replace(self._file)
        self._file.with_name("waited.txt").write_text(str(self._waited))


class Gate:
    """The kernel holds a parent in state D until its child of vfork starts a program. This child first opens a pipe."""

    def __init__(self, seconds: float) -> None:
        os.mkfifo(pipe := f"gate-{os.getpid()}")
        opener = subprocess.Popen(["sh", "-c", f"while sleep {seconds}; do : > {pipe}; done"])
        atexit.register(os.unlink, pipe)
        atexit.register(opener.kill)
        self._opening = os.POSIX_SPAWN_OPEN, 0, pipe, os.O_RDONLY, 0

    def wait(self) -> None:
        os.waitpid(os.posix_spawnp("true", ["true"], os.environ, file_actions=[self._opening]), 0)


def read_past_the_cache(path: str, size: int) -> None:
    """In pieces, as the samples of a batch come."""
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", 0) as file, mmap.mmap(-1, PIECE) as aligned:
        for _ in range(size // PIECE):
            if not file.readinto(aligned):
                file.seek(0)


def write_through(path: str, size: int, until: float) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_DIRECT | os.O_DSYNC), "wb", 0) as file, mmap.mmap(-1, PIECE) as aligned:
        while file.tell() < size or (time.monotonic() < until and not file.seek(0)):
            file.write(aligned)


def use_gpu_double(sync_seconds: float) -> None:
    sys.path.append(os.environ["DOUBLES"])
    double: Any = importlib.import_module("async_gpu")
    double.install(sync_seconds=sync_seconds, spins=False, tells_nvml=False, has_autograd_thread=False).use()


def spin(parent: int) -> None:
    while os.getppid() == parent:
        pass


def main() -> None:
    plan = Plan(**json.loads(sys.argv[1]) | json.loads(os.environ.get("INTERFERENCE", "{}")))
    if plan.core >= 0:
        os.sched_setaffinity(0, {plan.core})
    dist.init_process_group("gloo")
    training = Training(plan)
    if plan.threads and (training.is_culprit or plan.culprit < 0):
        torch.set_num_threads(plan.threads)
    for _ in range(plan.spinners if training.is_culprit or plan.culprit < 0 else 0):
        multiprocessing.Process(target=spin, args=[os.getpid()], daemon=True).start()
    training.run()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
