"""`ddpjobs.init` and `Job`, the API of a training script. `Job` is a thin front: engine.py builds what is behind it."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.observe.spans import Span
from ddpjobs.observe.torch import features
from ddpjobs.rank.context import RankInfo
from ddpjobs.rank.job.loop_state import LoopState
from ddpjobs.rank.job.rebalance import TransformedDataset, rebalance
from ddpjobs.rank.process import RankProcess
from ddpjobs.rank.standalone import StandaloneRank
from ddpjobs.training.data.loader import Loader, check_indexable, check_integer
from ddpjobs.training.ddp.comm_hook import compress_gradients, compression_dtype
from ddpjobs.training.ddp.local_sgd import check_combination
from ddpjobs.training.ddp.models import rebuild_buckets
from ddpjobs.training.ddp.weighted_backward import weighted_backward
from ddpjobs.training.state.frames import mark_as_user_code
from ddpjobs.util.errors import UsageError

if TYPE_CHECKING:  # A rank's child process imports this module too, and must not load MPI.
    from mpi4py import MPI

    from ddpjobs.rank.job.engine import Engine
    from ddpjobs.rank.runtime.control_plane import ControlPlane

_job: "Job | None" = None


def init(dir: str | os.PathLike[str] | None = None, **keys: object) -> "Job":
    """Starts torch.distributed and returns this rank's `Job`. Later calls return the same object.

    The arguments apply only if ddpjobs did not launch the script. `dir` is the run's directory, to create or to
    resume. `keys` are the template keys that concern a running job, such as `device` and `time`.
    """
    global _job
    if _job is None:
        if RankProcess.services is None and (info := RankInfo.of_parent()):  # A spawned worker reimports the script.
            _job = Job(info, None)
        else:
            services = RankProcess.services or StandaloneRank().start(dir, keys)
            from ddpjobs.rank.job.engine import Engine  # It loads MPI.

            _job = Job(services.context.info, services.start_driver(Engine))
    return _job


class Job:
    """One rank's handle on the job. Get it from `ddpjobs.init()`.

    Attributes:
        rank, world_size, local_rank: as in torch.distributed.
        is_main: True on rank 0.
        device: this rank's torch.device.
        dir: the run's directory.
    """

    def __init__(self, info: RankInfo, engine: "Engine | None") -> None:
        self.rank = info.rank
        self.world_size = info.world_size
        self.local_rank = info.local_rank
        self.is_main = info.rank == 0
        self.device = torch.device(info.device)
        self.dir = Path(info.dir)
        self._engine = engine  # None in a rank's spawned child process.
        self._loop_state = engine.loop_state if engine else LoopState(None)
        self._state = engine.registry.state if engine else {}
        self._logged_names: set[str] = set()
        if engine:
            engine.instrumentation.loggers.job_log = self._record_from_logger

    @property
    def step(self) -> int:
        """The number of finished steps, over all attempts."""
        return self._loop_state.step

    @property
    def epoch(self) -> int:
        """The number of finished epochs. Inside `epochs`, this is the index of the current epoch."""
        return self._loop_state.epoch

    @property
    def sync_gradients(self) -> bool:
        """With `accumulate`, True for the last micro-batch of a step: the time for `optimizer.step()`."""
        return self._loop_state.current is None or self._loop_state.current.is_last

    @property
    def is_filler(self) -> bool:
        """True if this rank ran out of data and its batch is a placeholder. `backward`, `mean` and `log` ignore it."""
        return self._loop_state.current is not None and self._loop_state.current.is_filler

    @property
    def state(self) -> dict[Any, Any]:
        """A dict of this rank's own that is saved in checkpoints, and is already restored when `init` returns."""
        return self._state

    @property
    def time_left(self) -> float:
        """Seconds until the time limit, or infinity. It differs between ranks, so call `stop` rather than `break`."""
        return self._rank_engine.stop_controller.time_left()

    @property
    def stop_reason(self) -> str | None:
        """Why the loops ended early, or None. It is the same on every rank."""
        stop = self._rank_engine.stop_controller.stopped
        return stop.message if stop else None

    @property
    def comm(self) -> "MPI.Intracomm":
        """An mpi4py communicator over all ranks. ddpjobs itself sends nothing on it. It needs MPI."""
        comm: MPI.Intracomm = self._group.user_comm
        return comm

    def ddp(
        self, module: torch.nn.Module, compress: str | None = None, *, sync_every: int | None = None, **ddp_kwargs: Any
    ) -> DistributedDataParallel:
        """Moves the module to `device`, and wraps it in DistributedDataParallel.

        `compress="fp16"` or `"bf16"` sends gradients in 16 bits, and uses DDP's only comm hook. With `sync_every`,
        each node trains by itself, and the nodes share their weights after that many steps of `steps`, and at the end
        of each such loop. Other keywords go to DistributedDataParallel.
        """
        wire = compression_dtype(compress)
        if sync_every is not None:
            features.EXACT_RESUME.require()
            check_integer("job.ddp's sync_every", sync_every, 1)
            check_combination(module, ddp_kwargs)
        self._group.barrier()  # It sleeps, where NCCL would spin while a rank loads its data.
        device_ids = [self.device] if self.device.type == "cuda" else None
        model = DistributedDataParallel(module.to(self.device), **{"device_ids": device_ids, **ddp_kwargs})
        if sync_every is not None:
            self._rank_engine.start_local_sgd(model, int(sync_every), wire)
        elif wire and model.process_group.size() > 1:
            compress_gradients(model, wire)
            self._rank_engine.instrumentation.callbacks.count_gradient_bytes(model, wire.itemsize)
        if features.EXACT_RESUME.is_on:
            rebuild_buckets(model)
        self._rank_engine.evaluations.models.add(model)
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
        """A loader that yields this rank's share of each global batch. Each sample counts once in an epoch.

        Every rank passes the same dataset, and the global batches are the same on any number of ranks. With
        `sharded=True`, each rank passes its own shard, of any size, and contributes samples in proportion to that size.
        `compare_samples=False` skips the check that all ranks' datasets hold the same samples. Other keywords go to
        torch's DataLoader.
        """
        parts = None
        if sharded:
            parts = self._group.all_gather(self._group.agree(lambda: check_indexable(dataset, "job.loader")))
        elif not check_indexable(dataset, "job.loader") and self._engine:
            self._group.refuse_empty_data()
        return Loader(
            dataset,
            rank=self.rank,
            world_size=self.world_size,
            loop_position=self._loop_state.as_numbers,
            global_batch_size=global_batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            options=dataloader_kwargs,
            shard_sizes=parts,
            compare_samples=compare_samples,
        )

    def rebalance(self, shard: Any, transform: Callable[[Any], Any] | None = None) -> Any:
        """Evens out the shards by moving samples between ranks, and returns this rank's. Every rank must call it.

        `transform`, such as an augmentation, is applied each time a sample is read, after the move.
        """
        with self.span("rebalance"):
            part = rebalance(shard, self._rank_engine.context)
        return part if transform is None else TransformedDataset(part, transform)

    def track(self, /, **stateful: Any) -> None:
        """Turns on checkpoints, and restores the state if the run is being resumed. Every rank must call it.

        Everything that training changes is found and saved. A keyword, as in `track(model=model)`, gives an object
        with `state_dict` and `load_state_dict` its key in the checkpoint.
        """
        mark_as_user_code(sys._getframe(1))
        self._rank_engine.track(stateful)

    def ignore(self, *things: object) -> None:
        """Leaves these objects out of checkpoints. For a plain variable, pass its name as the log shows it."""
        for thing in things:
            self._rank_engine.registry.found.ignore(thing)

    def save(self, name: str) -> None:
        """Saves the tracked state to `checkpoints/NAME.pt`, which is never deleted. Every rank must call it."""
        self._rank_engine.save(name)

    def stop(self, reason: str = "") -> None:
        """Ends the loops on all ranks at the same step, shortly after the call. Any single rank can call it."""
        self._rank_engine.stop(str(reason) or f"rank {self.rank} called job.stop")

    def epochs(self, n: int, interruptible: bool = True) -> Iterator[int]:
        """Like `range(n)`, but a resumed run starts at the saved epoch. A `loader` reshuffles in each epoch.

        With `interruptible=False`, the job saves and stops only between epochs.
        """
        return self._rank_engine.loops.epochs(n, interruptible)

    def steps(self, iterable: Iterable[Any], accumulate: int = 1, max_steps: int | None = None) -> Iterator[Any]:
        """Yields the batches of `iterable` as training steps. Between two steps, the job can save and stop.

        Each step has `accumulate` micro-batches; a `loader` splits each global batch into that many. The loop ends when
        `step` reaches `max_steps` or every rank has run out of data. A rank that runs out early gets filler batches.
        """
        features.JOB_STEPS.require()
        check_integer("job.steps's accumulate", accumulate, 1)
        check_integer("job.steps's max_steps", 0 if max_steps is None else max_steps, 0)
        self._rank_engine.evaluations.close_abandoned()
        if isinstance(iterable, Loader):
            iterable.check_across_ranks(self._group)
            iterable.broadcast_filler(self._group, int(accumulate))
        return self._rank_engine.loops.steps(
            iterable, int(accumulate), math.inf if max_steps is None else int(max_steps)
        )

    def backward(self, loss: torch.Tensor, count: int | torch.Tensor | None = None, scaler: Any = None) -> None:
        """Use it in place of `loss.backward()`. The gradient is that of the mean loss over all ranks' items.

        `loss` is this rank's mean over `count` items, such as tokens. `count` defaults to the samples in the batch;
        pass it in every call or in none. `scaler` is a GradScaler.
        """
        if (item := self._loop_state.current) is None:
            raise UsageError(
                "job.backward must be called inside a step. Write the loop as: for batch in job.steps(loader)"
            )
        engine, number = self._rank_engine, None if count is None else _number(count)
        samples, watched = 1 if item.samples is None else item.samples, engine.instrumentation.callbacks.loss
        watched.given = loss, samples if number is None or item.is_filler else number
        try:
            weighted_backward(loss, number, scaler, item, engine.models, engine.context.group)
        finally:
            watched.given = None
        item.backward_calls += 1
        item.was_used = True

    def evaluate(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yields this rank's batches with gradients off and the models from `ddp` in eval mode. It counts no steps.

        With a `loader`, every rank must run the loop. Each sample comes once, so some ranks may get fewer batches.
        """
        features.JOB_EVALUATE.require()
        if isinstance(loader, Loader):
            loader.check_across_ranks(self._group)
        return self._rank_engine.evaluations.over(loader)

    def mean(self, value: float | torch.Tensor, count: int | torch.Tensor = 1) -> float:
        """The mean over all ranks' items, from this rank's mean `value` of `count` items. Every rank must call it."""
        return self._group.mean(_number(value), 0 if self.is_filler else _number(count))

    def log(self, /, **metrics: float | torch.Tensor) -> None:
        """Records numbers or one-element tensors at the current step. It never waits for the GPU."""
        self._logged_names.update(metrics)
        self._record(metrics)
        if item := self._loop_state.current:
            item.was_used = True

    def _record_from_logger(self, metrics: Mapping[str, Any]) -> None:
        """If rank 0 also gives a metric of `log` to TensorBoard or wandb, it must not count twice in the mean."""
        self._record({name: value for name, value in metrics.items() if name not in self._logged_names})

    def _record(self, metrics: Mapping[str, Any]) -> None:
        engine, item = self._engine, self._loop_state.current
        if not engine or engine.fast_forward.is_active:  # A child records nothing, or an earlier attempt has logged it.
            return
        if item is None or item.samples is None:
            engine.metrics.log(metrics, self.step, -1)
        elif not item.is_filler:
            engine.metrics.log(metrics, self.step, item.samples)

    def span(self, name: str) -> AbstractContextManager[None]:
        """Times a block: `with job.span("augment"):`."""
        is_rank = self._engine and self._engine.context.pid == os.getpid()
        return Span(name, self.step if is_rank else -1)

    def barrier(self, name: str = "barrier") -> None:
        """Waits until every rank has called it, and records how long this rank waited."""
        with Span(name, self.step, barrier=True):
            self._group.barrier()

    def flush(self) -> None:
        """Waits until this rank's records are in the run's directory, where `ddpjobs.load` can read them."""
        if self._engine:
            self._engine.context.recorder.catch_up()

    @property
    def _group(self) -> "ControlPlane":
        return self._rank_engine.context.group

    @property
    def _rank_engine(self) -> "Engine":
        if self._engine is None or self._engine.context.pid != os.getpid():
            raise UsageError(
                "the script used the Job in a child process, such as a DataLoader worker, where this call cannot work."
                ' Keep the call out of datasets, and put the training code under `if __name__ == "__main__":`.'
            )
        return self._engine


def _number(value: float | torch.Tensor) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)
