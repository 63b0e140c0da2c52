"""The table of every feature that depends on torch's internals, with the names that each needs.

The names are checked when this module is imported. A feature whose name is missing, or whose code fails later, turns
off: the job gets one warning, and what the feature would have measured is recorded as NaN or left out. A feature that
the script asks for, such as an exact resume, is refused instead.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch

from ddpjobs.observe.dynamo import never_compiled, skip_or_raise
from ddpjobs.observe.steps.events import unmeasured
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log, suppress_and_log


class Feature:
    name: str
    """That of its variable in the table below, as in "data-timing"."""

    def __init__(
        self,
        loss: str,
        *needs: str,
        measures: tuple[str, ...] = (),
        kind: Literal["watches", "protects", "required"] = "watches",
        is_lazy: bool = False,
    ) -> None:
        self.loss = loss
        """What the user loses while the feature is off."""
        self.needs = needs
        """Each is `module:attribute`. `Class().name` is an attribute of instances, and `old|new` accepts either."""
        self.measures = measures
        """What `StepRows` must treat as unknown without the feature. That includes each phase in which the untimed
        work may run: Lightning, for one, runs forward and backward inside the optimizer's step."""
        self.kind = kind
        """`watch = false` needs none of the first kind. The last has no start-up warning: its users call `require`."""
        self.is_lazy = is_lazy
        """Its modules are optional or slow to import, so each is checked only once the script has imported it."""
        self.is_on = True
        self.reason = ""
        if not is_lazy:
            self.check()

    def missing(self) -> list[str]:
        needs = [need for need in self.needs if not self.is_lazy or is_imported(need)]
        return [need.replace(":", ".").replace("()", "") for need in needs if not locate(need)]

    def check(self) -> None:
        if names := self.missing():
            self._turn_off(f"Cannot find {', '.join(names)}")

    def find(self, name: str) -> list[tuple[Any, str]]:
        """Locates the one need that ends in `name`. The list is empty if the feature is off."""
        (need,) = (need for need in self.needs if need.endswith(name))
        return locate(need) if self.is_on else []

    @never_compiled
    def fail(self, error: Exception) -> None:
        """Call it from the `except` around the feature's own code. It raises only a refusal, which is no fault."""
        if isinstance(error, UsageError) and self.kind != "watches":
            raise error
        with suppress_and_log(Exception):
            if self.is_on:
                self._turn_off(f"The {self.name} code failed with {error!r:.200}")
                log.debug(f"The {self.name} code failed here:", exc_info=error)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """For code that runs rarely. A `try` with `fail` costs less."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def require(self) -> None:
        if self.is_lazy:
            self.check()
        if not self.is_on:
            raise UsageError(describe([self]))

    def _turn_off(self, reason: str) -> None:
        if self.is_on:
            self.is_on = False
            self.reason = reason
            unmeasured.update(self.measures)
            for report in _reporters:
                report(self)


_reporters: list[Callable[[Feature], None]] = []


def describe(features: list[Feature]) -> str:
    """One line for the user about features that are off: why, what is lost, and the fix."""
    reasons = "; ".join(dict.fromkeys(feature.reason for feature in features))
    losses = ". Also, ".join(feature.loss for feature in features)
    return f"{reasons} (torch {torch.__version__}), so {losses}. Upgrade ddpjobs, or use an older torch."


def turned_off() -> list[Feature]:
    return [feature for feature in FEATURES if not feature.is_on]


def start_reporting(event: Callable[[str, int, str], None], log_dir: Path, *, rank: int, watch: bool) -> None:
    """Warns about the features that are off, and about each that turns off later. `event` is `Recorder.event`."""

    def report(feature: Feature) -> None:
        event("feature_off", -1, describe([feature]))
        with suppress_and_log(OSError):
            try:  # The first rank to create the file warns for the whole job.
                (log_dir / f"feature-{feature.name}.off").touch(exist_ok=False)
            except FileExistsError:
                return
        until = ", but will fail if it needs this feature again" if feature.kind == "required" else ""
        log.warning(f"{describe([feature])} The job continues{until}.")

    _reporters[:] = [report]
    off = [feature for feature in turned_off() if feature.kind == "protects" or (watch and feature.kind == "watches")]
    for feature in off:
        event("feature_off", -1, describe([feature]))
    if off and rank == 0:
        log.warning(f"{describe(off)} The job continues.")


def locate(need: str) -> list[tuple[Any, str]]:
    """The owner and the name of each alternative of `need` that this torch has."""
    module, _, path = need.partition(":")
    *parents, names = path.replace("()", "").split(".")
    try:
        owner: Any = functools.reduce(getattr, parents, importlib.import_module(module))
        exists = _instances_have if "()" in path else hasattr
        return [(owner, name) for name in names.split("|") if exists(owner, name)]
    except (ImportError, AttributeError):
        return []


def is_imported(need: str) -> bool:
    module = sys.modules.get(need.partition(":")[0])
    return module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", False)


def _instances_have(owner: type, name: str) -> bool:
    """Reads the class's code, because an instance of DDP or of a DataLoader's iterator is too costly to make."""
    methods = (inspect.unwrap(one) for base in owner.__mro__ for one in vars(base).values() if inspect.isfunction(one))
    codes = (method.__code__ for method in methods if inspect.isfunction(method))
    return any(name in code.co_names or name in code.co_consts for code in codes)


def _of(owner: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names)


_MODULE = "torch.nn:Module"
_DDP = "torch.nn.parallel:DistributedDataParallel"
_JOIN = "torch.distributed.algorithms.join:Join"
_GROUP = "torch.distributed:ProcessGroup"
_EVAL_FRAME = "torch:_C._dynamo.eval_frame"  # In torch 2.7, set_code_exec_strategy replaced skip_code.
_LOADER = "torch.utils.data:DataLoader"
_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_WORKERS_ITERATOR = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"
_BUFFER_SYNC = _of(_DDP, "will_sync_module_buffers", "_assign_modules_buffers", "_default_broadcast_coalesced")
_RUN_BACKWARD = "torch.autograd:_engine_run_backward"
_AFTER_STEP = "torch.optim.optimizer:register_optimizer_step_post_hook"
_SAVE = "torch.serialization:save"

# Features that only watch.
DATA_TIMING = Feature(
    "the wait for batches is not measured, and samples are not checked for duplicates",
    f"{_LOADER}.__iter__",
    f"{_ITERATOR}.__next__",
    f"{_ITERATOR}()._num_yielded",
    measures=("data", "other", "epoch", "checksums"),
)
FORWARD_TIMING = Feature(
    "forward time is not measured, samples are not checked for duplicates, and evaluations count as step time",
    *_of(_MODULE, "__call__", "_call_impl", "_compiled_call_impl"),
    *_of(f"{_MODULE}()", "_modules", "_parameters"),
    "torch:_C._get_tracing_state",
    measures=("forward", "optimizer", "other", "samples", "epoch", "checksums"),
)
BACKWARD_TIMING = Feature(
    "backward and gradient sync time are not measured, and the weights are checked only once",
    _RUN_BACKWARD,
    "torch.autograd:Variable._execution_engine.queue_callback",
    "torch:Tensor._backward_hooks",
    "torch.autograd.graph:Node._register_hook_dict",
    "torch:_C._current_graph_task_id",
    measures=("backward", "sync", "optimizer", "other", "samples", "exchanges"),
)
BACKWARD_LOSS = Feature(
    "the loss is recorded only if the script logs it",
    *_of("torch.amp.grad_scaler:GradScaler", "__init__", "scale"),
    "torch.amp.grad_scaler:GradScaler()._scale",
    "torch:_C._functions.DivBackward0._raw_saved_other",
)
LOGGED_METRICS = Feature(
    "what the script logs to TensorBoard or wandb is not recorded",
    *_of("torch.utils.tensorboard.writer:SummaryWriter", "__init__", "add_scalar", "add_scalars"),
    *_of("tensorboardX.writer:SummaryWriter", "__init__", "add_scalar", "add_scalars"),
    "wandb.sdk.wandb_run:Run.log",
    "transformers.trainer_callback:CallbackHandler.on_log",
    "lightning.pytorch.trainer.connectors.logger_connector.logger_connector:_LoggerConnector.log_metrics",
    "pytorch_lightning.trainer.connectors.logger_connector.logger_connector:_LoggerConnector.log_metrics",
    is_lazy=True,
)
OPTIMIZER_TIMING = Feature(
    "optimizer time is not measured, the weights are not checked, and only the steps of job.steps are recorded",
    _AFTER_STEP,
    "torch.optim.optimizer:register_optimizer_step_pre_hook",
    "torch.optim:Optimizer.__init__",
    "torch.amp.grad_scaler:GradScaler.step",
    measures=("optimizer", "other", "steps"),
)
COLLECTIVE_TIMING = Feature(
    "the time spent waiting for other ranks is not measured",
    "torch.distributed:Work.wait",
    "torch.distributed:_broadcast_coalesced",
    *_of(_GROUP, "allreduce", "allreduce_coalesced", "allgather", "_allgather_base|all_gather_single"),
    *_of(_GROUP, "alltoall", "alltoall_base|all_to_all_single", "barrier", "monitored_barrier", "broadcast", "gather"),
    *_of(_GROUP, "reduce", "reduce_scatter", "_reduce_scatter_base|reduce_scatter_single", "scatter", "send", "recv"),
    measures=("forward", "backward", "sync", "optimizer", "other"),
)
STREAM_WAITS = Feature(
    "the time spent waiting for collectives on side streams, such as FSDP's, is not measured",
    *_of("torch.cuda:Event", "record", "wait"),
    measures=COLLECTIVE_TIMING.measures,
)
SHARD_TRAFFIC = Feature(
    "the bytes that FSDP sends are not recorded",
    *_of(_GROUP, "_allgather_base|all_gather_single", "_reduce_scatter_base|reduce_scatter_single"),
)
DDP_TIMING = Feature(
    "DDP's gradient sync is not measured",
    *_of(_DDP, "__init__", "_pre_forward", "_match_all_reduce_for_bwd_pass"),
    *_of(f"{_DDP}()", "require_backward_grad_sync", "_has_rebuilt_buckets", "_module_parameters"),
    f"{_JOIN}.__exit__",
    measures=("backward", "sync", "other", "exchanges"),
)
SAVE_TIMING = Feature(
    "the script's calls of torch.save are not recorded, and count as step time", _SAVE, measures=("other",)
)
LIBRARY_SAVE_TIMING = Feature(
    "saves through torch.distributed.checkpoint, safetensors or Lightning may count as step time",
    "torch.distributed.checkpoint.state_dict_saver:_save_state_dict",
    "safetensors.torch:serialize_file",
    "lightning.fabric.plugins.io.torch_io:_atomic_save",
    "lightning_fabric.plugins.io.torch_io:_atomic_save",
    measures=("other",),
    is_lazy=True,
)
COMPILE_GUARD = Feature(
    "torch.compile may trace ddpjobs's timers, and the phases of a step are not measured",
    *_of(_EVAL_FRAME, "set_code_exec_strategy|skip_code", "_FrameExecStrategy|skip_code", "_FrameAction|skip_code"),
    f"{_EVAL_FRAME}.set_eval_frame",
    measures=("data", "forward", "backward", "sync", "optimizer", "other"),
)
SAMPLE_CHECKSUMS = Feature(
    "ranks that train on the same samples are not detected",
    *_of(_ITERATOR, "_next_index", "_reset"),
    *_of(f"{_ITERATOR}()", "_dataset", "_dataset_kind", "_num_workers", "_persistent_workers"),
    *([f"{_WORKERS_ITERATOR}()._in_order"] if torch.__version__ >= "2.6" else []),
    measures=("checksums",),
)
WRAPPED_MODELS = Feature(
    "a model under torch.compile or FSDP may be measured wrongly",
    "torch._dynamo.eval_frame:OptimizedModule()._orig_mod",
    "torch._dynamo.eval_frame:DisableContext()._torchdynamo_disable",
    "torch.distributed.fsdp._common_utils:_set_fsdp_flattened",
    is_lazy=True,
)
WEIGHT_CHECKSUMS = Feature("NaN weights and replicas that diverge are not detected")
LOCAL_GRADIENTS = Feature(
    "the rank whose gradients become NaN first is not known", "torch.autograd.graph:get_gradient_edge"
)
RANDOM_DRAWS = Feature(
    "DataLoader workers and epochs that draw the same random numbers are not detected",
    "torch.utils.data._utils.fetch:_BaseDatasetFetcher.__init__",
)
RECOMPILATIONS = Feature("recompilations are not recorded", "torch._dynamo.utils:get_compilation_metrics", is_lazy=True)
DEBUG_SWITCHES = Feature(
    "debugging switches that were left on are not detected", "torch.autograd.profiler:_is_profiler_enabled"
)
DDP_BUCKETS = Feature("DDP's bucket sizes and comm hook are not recorded", f"{_DDP}._get_ddp_logging_data")
NETWORK_PROBE = Feature("the network's latency and bandwidth are not measured", f"{_DDP}.__init__")
HOST_SYNC_COUNTS = Feature(
    "host syncs are not counted",
    "torch.cuda:get_sync_debug_mode",
    "torch.cuda:set_sync_debug_mode",
    "warnings:_showwarnmsg",
)
JOIN_STEPS = Feature(
    "job.step does not count the steps that are taken under Join",
    *_of(_JOIN, "__enter__", "__exit__"),
    *_of(f"{_JOIN}()", "_enable", "_process_group"),
)

# Features that protect a job.
_protects = functools.partial(Feature, kind="protects")
HANG_DETECTION = _protects("a hang may go unnoticed", f"{_MODULE}.__call__", "torch.cuda:_initialized")
WORKER_SIGNALS = _protects(
    "a stop signal may kill a DataLoader worker and fail the job before its checkpoint is saved",
    f"{_WORKERS_ITERATOR}.__init__",
    f"{_WORKERS_ITERATOR}()._workers",
    "torch.utils.data._utils.worker:_worker_loop",
    "torch.utils.data._utils.signal_handling:_set_worker_signal_handlers",
    "multiprocessing.process:BaseProcess()._popen",
    "multiprocessing.popen_fork:Popen._send_signal",
)
SAVE_PATHS = _protects("a torch.save beside the script may overwrite a file that other runs share", _SAVE)
CHECKPOINT_OWNERS = _protects(
    "the runs of a sweep may use each other's checkpoints unnoticed",
    "torch.serialization:_open_file_like",
    _RUN_BACKWARD,
)
SCRIPT_CHECKPOINTS = _protects(
    "the script's own checkpoints are not recorded, and it is not stopped after a save",
    _SAVE,
    _RUN_BACKWARD,
    "torch.optim.optimizer:register_optimizer_step_pre_hook",
    "torch:_C._current_graph_task_id",
)
LIBRARY_CHECKPOINTS = _protects(
    "checkpoints saved through torch.distributed.checkpoint, safetensors, Accelerate or Fabric are not recorded",
    "torch.distributed.checkpoint.state_dict_saver:save",
    "torch.distributed.checkpoint.state_dict_saver:async_save",
    "safetensors.torch:save_file",
    "accelerate.accelerator:Accelerator.save_state",
    "lightning.fabric.utilities.cloud_io:_atomic_save",
    "lightning_fabric.utilities.cloud_io:_atomic_save",
    is_lazy=True,
)
RENDEZVOUS = _protects(
    "init_process_group may fail to connect if the script sets its own address or port",
    "torch.distributed.rendezvous:_create_c10d_store",
)
GROUP_CREATION = _protects(
    "NCCL's transport is not recorded, and a hang in a process that the script starts may go unnoticed",
    "torch.distributed.distributed_c10d:_new_process_group_helper",
)
FLIGHT_RECORDER = _protects(
    "a hang's report does not name the collective that the ranks wait in",
    "torch.distributed.distributed_c10d:_new_process_group_helper",
    "torch.distributed.distributed_c10d:_world.pg_names",
)
FLIGHT_DUMPS = {
    "nccl": "torch:_C._distributed_c10d._dump_nccl_trace",
    "gloo": "torch:_C._distributed_c10d._dump_fr_trace",
}
"""Both are optional: a build without CUDA lacks the first, and an older torch lacks the second."""
HAS_CONTEXT = "torch:_C._cuda_hasPrimaryContext"
"""A build without CUDA lacks it."""
GRAPH_CAPTURES = _protects(
    "torch may warn at the exit that destroy_process_group was not called", "torch.cuda:CUDAGraph.capture_begin"
)
DEFAULT_GROUP = _protects(
    "the script cannot call init_process_group after ddpjobs.init",
    "torch.distributed:init_process_group",
    "torch.distributed.distributed_c10d:_get_default_store",
)

# Features that a script asks for. The code in training/ uses most of these names.
_required = functools.partial(Feature, kind="required")
EXACT_RESUME = _required(
    "job.track cannot save checkpoints that resume exactly",
    _RUN_BACKWARD,
    _AFTER_STEP,
    "torch.optim:Optimizer.zero_grad",
    *_of(_MODULE, "zero_grad", "_save_to_state_dict"),
    *_of(f"{_MODULE}()", "_modules", "_buffers", "_non_persistent_buffers_set", "_metadata"),
    *_of(f"{_MODULE}()", "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    *_of("torch.nn:Parameter", "__deepcopy__", "__reduce_ex__"),
    *_of("torch:Tensor", "_version", "_backward_hooks"),
    *_of(f"{_DDP}()", "_has_rebuilt_buckets", "_delay_all_reduce_params", "_use_python_reducer"),
    *_of("torch.distributed:Reducer", "prepare_for_backward", "_rebuild_buckets"),
    f"{_LOADER}.__iter__",
    f"{_LOADER}()._iterator",
    *_of(_ITERATOR, "__init__", "_next_data"),
    f"{_ITERATOR}()._num_yielded",
    f"{_WORKERS_ITERATOR}()._index_queues",
    "torch.utils.data._utils.worker:_ResumeIteration",
    "torch:_C.PyTorchFileReader",
)
DATA_REPLAY = _required(
    "a script that uses Trainer or Lightning cannot be saved at the time limit or resumed",
    f"{_LOADER}.__iter__",
    f"{_LOADER}()._iterator",
    f"{_ITERATOR}._next_index",
    *_of(f"{_ITERATOR}()", "_dataset", "_sampler_iter"),
    "torch.utils.data.dataloader:_DatasetKind.create_fetcher",
    *_of(f"{_DDP}()", "_has_rebuilt_buckets", "_delay_all_reduce_params"),
    *_of("torch.distributed:Reducer", "prepare_for_backward", "_rebuild_buckets", "_get_zeros_like_grad_buckets"),
)
ZERO_RESUME = _required(
    "job.track cannot save a ZeroRedundancyOptimizer",
    "torch.distributed.optim.zero_redundancy_optimizer:ZeroRedundancyOptimizer._sync_param_groups",
    is_lazy=True,
)
_FSDP2_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"
FSDP2_JOBS = _required(
    "job.track, job.steps and job.evaluate cannot be used with FSDP2",
    "torch.distributed._composable_state:_module_state_mapping",
    "torch.distributed.fsdp._fully_shard._fully_shard:FSDPModule._get_fsdp_state",
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState()._fsdp_param_groups|_fsdp_param_group",
    *_of(_FSDP2_GROUP, "unshard", "wait_for_unshard", "lazy_init", "_to_sharded", "is_unsharded"),
    *_of(f"{_FSDP2_GROUP}()", "fsdp_params", "reduce_grads", "all_reduce_grads", "_all_gather_result"),
    *_of("torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam()", "sharded_param", "_unsharded_param"),
    is_lazy=True,
)
_FSDP1_HANDLE = "torch.distributed.fsdp._flat_param:FlatParamHandle"
FSDP1_JOBS = _required(
    "job.track, job.steps and job.evaluate cannot be used with FSDP1",
    *_of(_FSDP1_HANDLE, "reshard", "uses_sharded_strategy"),
    *_of(f"{_FSDP1_HANDLE}()", "_param_infos", "_shared_param_infos", "_shard_param_infos", "_shapes", "_params"),
    *_of(f"{_FSDP1_HANDLE}()", "_shard_numel_padded", "_unpadded_unsharded_size", "_full_param_padded"),
    "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel._flat_param",
    is_lazy=True,
)
JOB_STEPS = _required(
    "job.steps and job.backward cannot be used",
    f"{_DDP}.__init__",
    f"{_DDP}()._static_graph_delay_allreduce_enqueued",
    "torch:Tensor._version",
    "torch:_foreach_mul_",
    *_BUFFER_SYNC,
)
JOB_EVALUATE = _required("job.evaluate cannot be used", *_BUFFER_SYNC)
UPDATE_RECORDS = _required(
    "check-resume cannot record the steps",
    f"{_MODULE}.__call__",
    _RUN_BACKWARD,
    _AFTER_STEP,
    "torch.optim.optimizer:register_optimizer_step_pre_hook",
    f"{_ITERATOR}.__next__",
    *_of(f"{_ITERATOR}()", "_dataset", "_num_yielded"),
    f"{_LOADER}._index_sampler",  # Each iterator keeps it under the same name.
)
PRIVATE_FILES = _required(
    "check-resume cannot keep torch.save away from your files",
    "torch:_C.PyTorchFileWriter",
    "torch:_C.PyTorchFileReader",
)

FEATURES: list[Feature] = []
for _variable, _value in globals().copy().items():
    if isinstance(_value, Feature):
        _value.name = _variable.lower().replace("_", "-")
        FEATURES.append(_value)

with COMPILE_GUARD.guard():
    skip_or_raise(lambda: None, "SKIP")
