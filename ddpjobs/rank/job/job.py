"""`Job`: what a training script holds. It is a thin front for the parts that do the work."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.observe.metrics import Metrics
from ddpjobs.observe.recorder import Recorder
from ddpjobs.observe.spans import Span
from ddpjobs.rank.context import RankContext, RankInfo
from ddpjobs.rank.job.engine import Engine
from ddpjobs.rank.job.evaluate import Evaluations
from ddpjobs.rank.job.loop_state import LoopState
from ddpjobs.rank.job.loops import Limits
from ddpjobs.rank.job.rebalance import rebalance
from ddpjobs.rank.standalone import Standalone
from ddpjobs.store.control_files import Progress
from ddpjobs.training.data.loader import Loader, check_indexable, check_integer
from ddpjobs.training.data.rebalance_plan import TransformedDataset
from ddpjobs.training.ddp.buckets import rebuild_buckets
from ddpjobs.training.ddp.comm_hook import compress_gradients, compression_dtype
from ddpjobs.training.ddp.models import DdpModels
from ddpjobs.training.ddp.weighted_backward import weighted_backward
from ddpjobs.training.state.frames import mark_as_user_code
from ddpjobs.util.errors import UsageError

if TYPE_CHECKING:
    from mpi4py import MPI

    from ddpjobs.rank.runtime.mpi import MpiGroup

_job: "Job | None" = None


def init(dir: str | os.PathLike[str] | None = None, **keys: object) -> "Job":
    """Joins this process to its job, and starts torch.distributed. A second call returns the same `Job`.

    The arguments count only where ddpjobs did not launch the script: `dir` is the run's folder, to make or to
    continue, and `keys` are the template keys that concern a running job, such as `device` and `time`.
    """
    global _job
    if _job is None:
        if RankContext.current is None and (info := RankInfo.of_parent()):  # A spawned worker imports the script again.
            _job = Job(info, None)
        else:
            context = RankContext.current or Standalone().start(dir, keys)
            context.watch.timeline.steps.infers = False
            _start_data_plane(context)
            _job = Job(context.info, context)
    return _job


def _start_data_plane(context: RankContext) -> None:
    device = torch.device(context.info.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    context.default_group.start(context.placement.backend)


class Job:
    """One rank's view of the job. `ddpjobs.init()` makes it."""

    def __init__(self, info: RankInfo, context: RankContext | None) -> None:
        self.rank, self.world_size, self.local_rank = info.rank, info.world_size, info.local_rank
        self.is_main = info.rank == 0
        self.device = torch.device(info.device)
        self.dir = Path(info.dir)
        self._recorder = context.recorder if context else Recorder(None)
        self._engine = Engine(context) if context else None
        self._place = self._engine.place if self._engine else LoopState(None)
        self._state = self._engine.checkpointer.tracked.state if self._engine else {}
        self._metrics = Metrics(self._recorder)
        self._models = DdpModels()
        self._evaluations = Evaluations(self._place, context.watch.timeline.paused if context else nullcontext)
        if context:
            context.watch.reporter.describe = self._progress

    @property
    def step(self) -> int:
        """The number of finished steps, over all attempts."""
        return self._place.step

    @property
    def epoch(self) -> int:
        """The number of finished epochs, which inside `epochs` is the present one's."""
        return self._place.epoch

    @property
    def sync_gradients(self) -> bool:
        """With `accumulate`, true for the last item of a step: the time to step and zero the optimizer."""
        return self._place.current is None or self._place.current.is_last

    @property
    def is_filler(self) -> bool:
        """Whether this rank's present batch only keeps it in step. `backward`, `mean` and `log` leave such out."""
        return self._place.current is not None and self._place.current.is_filler

    @property
    def state(self) -> dict[Any, Any]:
        """This rank's own values, which are saved with what is tracked. They are back when `init` returns."""
        return self._state

    @property
    def time_left(self) -> float:
        """The seconds until the deadline, or infinity. Ranks read it at different moments, so act on it by `stop`."""
        return self._own_engine.stop_controller.time_left()

    @property
    def stop_reason(self) -> str | None:
        """Why the loops ended early. It is the same on every rank."""
        halt = self._own_engine.stop_controller.halt
        return halt.reason if halt else None

    @property
    def comm(self) -> "MPI.Intracomm":
        """An mpi4py communicator over all ranks, for the script alone."""
        return self._world.user_comm

    def ddp(self, module: torch.nn.Module, compress: str | None = None, **ddp_kwargs: Any) -> DistributedDataParallel:
        """Moves the module to `device`, and wraps it in DistributedDataParallel.

        With `compress`, "fp16" or "bf16", gradients travel in 16 bits. That takes DDP's one comm hook.
        """
        wire = compression_dtype(compress)
        self._world.barrier()  # It sleeps, where NCCL would spin while a rank loads its data.
        device_ids = [self.device] if self.device.type == "cuda" else None
        model = DistributedDataParallel(module.to(self.device), **{"device_ids": device_ids, **ddp_kwargs})
        if wire and model.process_group.size() > 1:
            compress_gradients(model, wire)
            self._own_engine.context.watch.note_compression(model, wire)
        rebuild_buckets(model)
        self._models.add(model)
        return model

    def loader(
        self,
        dataset: Any,
        *,
        global_batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        sharded: bool = False,
        compare_samples: bool = True,
        **dataloader_kwargs: Any,
    ) -> Loader:
        """This rank's share of each global batch. Each sample counts once in a pass.

        Every rank passes the same data set, and the global batches are the same on any number of ranks. With `sharded`,
        every rank passes its own part, of any size, and gives to each batch in proportion.
        """
        parts = None
        if sharded:
            parts = self._world.all_gather(self._world.agree(lambda: check_indexable(dataset, "job.loader")))
        elif not check_indexable(dataset, "job.loader") and self._engine:
            self._world.refuse_empty_data()
        return Loader(
            dataset,
            rank=self.rank,
            world_size=self.world_size,
            place=self._place.as_numbers,
            global_batch_size=global_batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            options=dataloader_kwargs,
            shard_sizes=parts,
            compare_samples=compare_samples,
        )

    def rebalance(self, shard: Any, transform: Callable[[Any], Any] | None = None) -> Any:
        """Moves the surplus samples between ranks, and returns this rank's even part. Every rank calls it.

        `transform`, such as an augmentation, is applied to a sample at each read, after the move.
        """
        with self.span("rebalance"):
            part = rebalance(shard, self._own_engine.context)
        return part if transform is None else TransformedDataset(part, transform)

    def track(self, /, **stateful: Any) -> None:
        """Saves all that the loops change, and restores it if the run has a checkpoint. Every rank calls it.

        A keyword gives a thing with `state_dict` and `load_state_dict` its key in the checkpoint.
        """
        mark_as_user_code(sys._getframe(1))
        self._own_engine.track(stateful)

    def ignore(self, *things: object) -> None:
        """Leaves these out of checkpoints. For a plain variable, give its name as the log spells it."""
        for thing in things:
            self._own_engine.checkpointer.tracked.found.ignore(thing)

    def save(self, name: str) -> None:
        """Writes what is tracked to `checkpoints/NAME.pt`, which is never pruned. Every rank calls it."""
        self._own_engine.save(name)

    def stop(self, reason: str = "") -> None:
        """Any one rank asks, and the loops end at the same step on all, a moment later."""
        self._own_engine.stop(str(reason) or f"rank {self.rank} called job.stop")

    def epochs(self, n: int, interruptible: bool = True) -> Iterator[int]:
        """Counts to n - 1, from 0 or from where the run was saved. A `loader` shuffles anew in each.

        With `interruptible=False`, the job saves and stops only between epochs.
        """
        return self._own_engine.loops.epochs(n, interruptible)

    def steps(self, iterable: Iterable[Any], accumulate: int = 1, max_steps: int | None = None) -> Iterator[Any]:
        """Marks training steps, each of `accumulate` items, until `step` is `max_steps` or every rank has run out.

        A `loader` cuts each global batch into that many items. A rank that runs out early gets filler.
        """
        check_integer("job.steps's accumulate", accumulate, 1)
        check_integer("job.steps's max_steps", 0 if max_steps is None else max_steps, 0)
        self._evaluations.close_abandoned()
        if isinstance(iterable, Loader):
            iterable.check_across_ranks(self._world)
            iterable.broadcast_filler(self._world, int(accumulate))
        limits = Limits(int(accumulate), math.inf if max_steps is None else int(max_steps))
        return self._own_engine.loops.steps(iterable, limits)

    def backward(self, loss: torch.Tensor, count: int | torch.Tensor | None = None, scaler: Any = None) -> None:
        """Takes this rank's mean loss over `count` items, and gives the gradient of the mean over the whole step's.

        `count` defaults to the rank's samples. Give it in every call or in none. `scaler` is a GradScaler.
        """
        if (item := self._place.current) is None:
            raise UsageError("job.backward belongs inside a step. Write the loop as: for batch in job.steps(loader)")
        engine, number = self._own_engine, None if count is None else _number(count)
        weighted_backward(loss, number, scaler, item, engine.models, engine.context.world)
        item.backwards += 1
        item.worked = True

    def evaluate(self, loader: Iterable[Any]) -> Iterator[Any]:
        """This rank's batches, with gradients off and the models of `ddp` in eval mode. It counts no steps.

        With a `loader`, every rank must run the loop, and each sample comes once. Their shares may differ.
        """
        if isinstance(loader, Loader):
            loader.check_across_ranks(self._world)
        return self._evaluations.over(loader, self._models.live(), self._world)

    def mean(self, value: float | torch.Tensor, count: int | torch.Tensor = 1) -> float:
        """The mean over all ranks' items, from each rank's mean `value` over its `count`. Every rank calls it."""
        return self._world.mean(_number(value), 0 if self.is_filler else _number(count))

    def log(self, /, **metrics: float | torch.Tensor) -> None:
        """Records numbers or one-element tensors at the present step. It never waits for the GPU."""
        item = self._place.current
        if self._engine and self._engine.replay.under_way:  # An earlier attempt has logged it.
            return
        if item is None or item.samples is None:
            self._metrics.log(metrics, self.step, -1)
        elif not item.is_filler:
            self._metrics.log(metrics, self.step, item.samples)
        if item is not None:
            item.worked = True

    def span(self, name: str) -> AbstractContextManager[None]:
        """Times a block: `with job.span("augment"):`."""
        is_rank = self._engine and self._engine.context.pid == os.getpid()
        return Span(name, self.step if is_rank else -1)

    def barrier(self, name: str = "barrier") -> None:
        """Sleeps until every rank is here, and records how long this one waited."""
        with Span(name, self.step, barrier=True):
            self._world.barrier()

    def flush(self) -> None:
        """Returns when all that this rank has recorded is in the run's folder, for `ddpjobs.load` to read."""
        self._recorder.catch_up()

    @property
    def _world(self) -> "MpiGroup":
        return self._own_engine.context.world

    @property
    def _own_engine(self) -> Engine:
        if self._engine is None or self._engine.context.pid != os.getpid():
            raise UsageError(
                "this process is a rank's child, and cannot speak to the other ranks."
                ' Put the training under `if __name__ == "__main__":`.'
            )
        return self._engine

    def _progress(self) -> Progress:
        return Progress(
            attempt=self._own_engine.context.attempt,
            step=self.step,
            total_steps=self._place.expected_steps,
            epoch=self._place.open_epoch(),
            metrics={name: v if math.isfinite(v) else None for name, v in self._metrics.latest.copy().items()},
            will_save=self._own_engine.will_save,
        )


def _number(value: float | torch.Tensor) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)
