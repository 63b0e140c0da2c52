"""Fixes that depend on the script: its own flag if it has one, else the words of its framework, `Job` or PyTorch."""

import re

from ddpjobs.analysis.findings.framework_fixes import FOR_FRAMEWORK, FOR_FRAMEWORK_AND_STRATEGY, NEEDS_MEMORY
from ddpjobs.analysis.model.overlap import strategy
from ddpjobs.analysis.model.run_data import RunData

_GOALS = {
    "compress": "Send the gradients in fp16",
    "reshard": "If GPU memory allows, keep the gathered weights until the backward pass",
    "plain_optimizer": "If GPU memory allows, keep the whole optimizer state on every rank",
    "hybrid": "Shard only within each node",
    "accumulate": "Accumulate gradients over {0} batches",
    "sync_every": "Let each node train by itself, and share the weights every {0} steps",
    "evaluate": "Split the evaluation across all ranks",
    "workers": "Load batches in {0} parallel processes",
    "servers": "Use {0} servers per rank",
    "even": "Give every rank an equal shard",
    "split": "Give each rank its own shard",
    "some_workers": "Load batches in parallel",
    "larger_batch": "Hide the same collectives behind more computing",
    "similar": "Batch samples of similar size together on all ranks",
    "save": "Save less often",
    "save_once": "A run this short is cheaper to repeat than to checkpoint",
    "evaluate_less": "Evaluate less often, or on fewer samples",
}
_FOR_PLAIN_DDP = {
    "compress": "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook;"
    " model.register_comm_hook(None, fp16_compress_hook)",
    "accumulate": "run all but the last batch under model.no_sync(), then call optimizer.step()",
    "sync_every": 'in a job.steps loop, model = job.ddp(model, sync_every={0}, compress="fp16"). PyTorch\'s own'
    " post_localSGD_hook with PostLocalSGDOptimizer(optimizer, PeriodicModelAverager({0})) gains nearly as much",
    "no_sync": "run the forward and backward passes of all but the last batch under model.no_sync()",
    "log_less": "collect the values and send them every 50 steps",
    "evaluate": "use a DistributedSampler for the validation data, and all_reduce the sums",
    "workers": "DataLoader(..., num_workers={0}, persistent_workers=True)",
    "servers": "start more of the processes that serve the DataLoader workers",
    "even": "DataLoader(all_data, sampler=DistributedSampler(all_data)), or job = ddpjobs.init() and"
    " shard = job.rebalance(shard)",
    "split": "DataLoader(dataset, sampler=DistributedSampler(dataset)), and call sampler.set_epoch(epoch) every epoch",
    "some_workers": "raise the DataLoader's num_workers",
    "fewer_workers": "use fewer DataLoader workers",
    "persistent": "pass persistent_workers=True to the DataLoader",
    "repeat": "use a sampler that repeats, so that one DataLoader iterator spans all epochs",
    "prefetch": "raise the DataLoader's prefetch_factor",
    "larger_batch": "use a larger batch on each rank",
    "save": "only if step % {0} == 0, and at the end",
    "save_once": "save only once, at the end",
    "stabilize": "lower the learning rate, clip gradients",
    "wrap": "wrap the model: model = DistributedDataParallel(model)",
    "call_ddp": "call the DDP model, not model.module, and run each step's last backward pass outside no_sync()",
    "device": 'before creating the model, call torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
}
_FOR_JOB = _FOR_PLAIN_DDP | {
    "compress": 'model = job.ddp(model, compress="fp16")',
    "accumulate": "use job.steps(loader, accumulate={0}) and job.backward(loss), step and zero the optimizer only if"
    " job.sync_gradients, and set global_batch_size to {0} x ranks x samples per forward pass",
    "sync_every": 'model = job.ddp(model, sync_every={0}, compress="fp16")',
    "no_sync": "use job.steps(loader, accumulate={0}) and job.backward(loss), or run all but the last batch under"
    " model.no_sync()",
    "log_less": "use job.log, which never blocks, or send the values every 50 steps",
    "evaluate": "for batch in job.evaluate(loader)",
    "workers": "pass num_workers={0}, persistent_workers=True to the DataLoader or job.loader",
    "even": "shard = job.rebalance(shard), then job.loader(shard, global_batch_size=..., sharded=True)",
    "split": "job.loader(dataset, global_batch_size=...), without sharded=True",
}
_BY_STRATEGY = {
    "FSDP2": {
        "compress": "fully_shard(..., mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))",
        "accumulate": "call model.set_requires_gradient_sync(is_last) before each batch, and optimizer.step() after the"
        f" last. {NEEDS_MEMORY}",
        "reshard": "fully_shard(..., reshard_after_forward=False)",
        "hybrid": 'fully_shard(..., mesh=init_device_mesh("cuda", (nodes, gpus_per_node), mesh_dim_names=("replicate",'
        ' "shard")))',
    },
    "FSDP1": {
        "compress": "FSDP(..., mixed_precision=MixedPrecision(reduce_dtype=torch.bfloat16))",
        "accumulate": f"{_FOR_PLAIN_DDP['accumulate']}. {NEEDS_MEMORY}",
        "reshard": "FSDP(..., sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)",
        "hybrid": "FSDP(..., sharding_strategy=ShardingStrategy.HYBRID_SHARD)",
    },
    "ZeRO": {"plain_optimizer": "use the optimizer without ZeroRedundancyOptimizer"},
    "other": {"accumulate": "exchange the gradients only after the last batch, then call optimizer.step()"},
}
"""ZeroRedundancyOptimizer trains a DDP model, so it also has DDP's fixes."""
_EXAMPLE_JOB_FLAGS = {
    "uneven-mnist": {"even": "--strategy rebalance"},
    "lm-finetune": {
        "compress": "--compress fp16",
        "accumulate": "--accumulate {0}",
        "sync_every": "--sync-every {0} --compress fp16",
    },
    "graphsage": {"workers": "--samplers {0}", "servers": "--servers {0}"},
}
_SCRIPT_FLAGS = {
    "workers": re.compile(r"--(?!preprocess)(?:[\w.-]*[-_.])?(?:workers|samplers)(?==|$)"),
    "servers": re.compile(r"--(?:num[-_])?servers(?==|$)"),
}


def fix_for(run: RunData, kind: str, value: object = "") -> str:
    """`Goal: how`, with no full stop, so that the end can be pasted."""
    how = how_to(run, kind, value)
    if kind == "workers" and run.usual("stream") and not run.usual("workers"):
        how += ". The IterableDataset must split itself with get_worker_info(), or every worker yields all samples"
    if kind in ("workers", "some_workers") and len(own := run.rows("symptoms").where(name="own generator")):
        how += f". Seed {own.first('subject')} in a worker_init_fn, or every worker draws the same random numbers"
    goal = _GOALS[kind].format(value)
    if "bfloat16" in how:
        goal = goal.replace("fp16", "bf16")
    return f"{goal}: {how}" if how else goal


def how_to(run: RunData, kind: str, value: object = "") -> str:
    """A clause. Empty if the goal says all."""
    if flag := _script_flag(run, kind):
        return f"run the script with {flag}".format(value)
    hows = _FOR_JOB if run.usual("job") and not run.framework else _FOR_PLAIN_DDP
    hows = hows | _BY_STRATEGY.get(strategy(run), {})
    if run.framework:
        hows |= FOR_FRAMEWORK[run.framework] | FOR_FRAMEWORK_AND_STRATEGY.get((run.framework, strategy(run)), {})
    return hows.get(kind, "").format(value)


def _script_flag(run: RunData, kind: str) -> str | None:
    attrs = run.results.attrs
    for argument in attrs.get("arguments", []) if kind in _SCRIPT_FLAGS else ():
        if flag := _SCRIPT_FLAGS[kind].match(argument):
            return flag[0] + " {0}"
    return _EXAMPLE_JOB_FLAGS.get(attrs.get("script", ""), {}).get(kind)


def worker_noun(run: RunData) -> str:
    """What the script calls the processes that load its batches."""
    return "sampler" if (_script_flag(run, "workers") or "").startswith("--samplers") else "worker"
