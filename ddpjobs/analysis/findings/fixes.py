"""The line or the flag to paste: for a shipped job its own flag, else what fits a script with `Job` or without."""

import re

from ddpjobs.analysis.model.run_data import RunData

_FOR_JOB = {
    "compress": 'model = job.ddp(model, compress="fp16")',
    "accumulate": "job.steps(loader, accumulate={0}) with job.backward(loss), the optimizer's step and zero_grad under"
    " if job.sync_gradients, and a global_batch_size of {0} times the samples of one pass",
    "evaluate": "for batch in job.evaluate(loader)",
    "workers": "num_workers={0}, persistent_workers=True in the DataLoader or job.loader",
    "even": "shard = job.rebalance(shard), then job.loader(shard, global_batch_size=..., sharded=True)",
    "split": "job.loader(dataset, global_batch_size=...), without sharded=True",
}
_FOR_PLAIN_DDP = {
    "compress": "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook;"
    " model.register_comm_hook(None, fp16_compress_hook)",
    "evaluate": "a DistributedSampler for the held-out data, and an all_reduce of the sums",
    "accumulate": "step once in {0} backward passes, and run the others under model.no_sync()",
    "workers": "DataLoader(..., num_workers={0}, persistent_workers=True)",
    "even": "DataLoader(all_data, sampler=DistributedSampler(all_data)); or with ddpjobs.init(),"
    " shard = job.rebalance(shard)",
    "split": "DataLoader(dataset, sampler=DistributedSampler(dataset)), and sampler.set_epoch(epoch) in each epoch",
}
_FOR_SHIPPED = {
    "uneven-mnist": {"even": "--strategy rebalance"},
    "lm-finetune": {"compress": "--compress fp16", "accumulate": "--accumulate {0}"},
    "graphsage": {"workers": "--samplers {0}", "servers": "--servers {0}"},
}
_OWN_FLAGS = {
    "workers": re.compile(r"--(?:[\w-]*[-_])?(?:workers|samplers)(?==|$)"),
    "servers": re.compile(r"--(?:num[-_])?servers(?==|$)"),
}


def fix_for(run: RunData, kind: str, value: object = "") -> str:
    line = _line(run, kind, value)
    if kind == "workers" and run.usual("stream") and not run.usual("workers"):
        return f"{line}; the stream must split itself by get_worker_info(), or each worker yields all of it"
    return line


def _line(run: RunData, kind: str, value: object) -> str:
    attrs = run.results.attrs
    if shipped := _FOR_SHIPPED.get(attrs.get("script", ""), {}).get(kind):
        return shipped.format(value)
    for argument in attrs.get("arguments", []) if kind in _OWN_FLAGS else ():
        if flag := _OWN_FLAGS[kind].match(argument):
            return f"{flag[0]} {value}"
    lines = {"servers": "start {0} server processes for each rank"} | _FOR_PLAIN_DDP
    return (lines | _FOR_JOB if run.usual("job") else lines)[kind].format(value)


def loaders(run: RunData) -> str:
    """What the user calls them."""
    return "sampler" if fix_for(run, "workers").startswith("--samplers") else "worker"
