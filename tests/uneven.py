"""A job that trains on many seeded cases of uneven data, each beside one process that takes the same global batches.

Each rank writes what it found to `found-RANK.json`. Its argument is the number of random cases.
"""

import copy
import itertools
import json
import random
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import ddpjobs

job = ddpjobs.init()
torch.set_default_dtype(torch.float64)
TOKENS = 5
KINDS = ("whole", "sharded", "rebalanced", "stream", "dataloader")


def make_data(samples, seed):
    """Each sample has its index, and from none to five tokens that count."""
    generator = torch.Generator().manual_seed(seed)
    inputs, targets = torch.randn(2, samples, TOKENS, 3, generator=generator)
    counted = torch.arange(TOKENS) < torch.randint(TOKENS + 1, (samples, 1), generator=generator)
    return TensorDataset(torch.arange(samples), inputs, targets, counted)


class Plain(Dataset):
    """Of no type that ddpjobs knows."""

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def loss_of(model, batch, by_tokens):
    _, inputs, targets, counted = batch
    losses = (model(inputs) - targets).square().mean(2)
    return ((losses * counted).sum() / counted.sum(), counted.sum()) if by_tokens else (losses.mean(), None)


def update(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= 0.1 * parameter.grad
    model.zero_grad()


def feed(kind, data, draw):
    """A function that gives this rank's iterable, and the size of its part."""
    cuts = sorted(draw.choice([0, len(data), *draw.choices(range(len(data)), k=4)]) for _ in range(job.world_size - 1))
    first, end = [0, *cuts, len(data)][job.rank : job.rank + 2]
    part, size = Subset(data, range(first, end)), draw.randint(1, 12)
    if draw.random() < 0.5:
        data, part = Plain(data), Plain(part)
    if kind in ("stream", "dataloader"):
        batches = DataLoader(part, batch_size=size // 3 + 1)
        return lambda: batches if kind == "dataloader" else (batch for batch in batches), len(part)
    part = job.rebalance(part) if kind == "rebalanced" else data if kind == "whole" else part
    loader = job.loader(part, global_batch_size=size, sharded=kind != "whole", seed=draw.randrange(9))
    return lambda: loader, len(part)


def random_case(seed):
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    data, accumulate, by_tokens = make_data(draw.randint(1, 40), seed), draw.randint(1, 4), draw.random() < 0.5
    torch.manual_seed(seed)
    alone = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
    options = draw.choice([{}, {}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}])
    model = job.ddp(copy.deepcopy(alone), **options)
    exchanges = []
    model.register_comm_hook(None, lambda _, bucket: exchanges.append(1) or average(bucket))
    iterable, held = feed(kind, data, draw)

    passes, first_step = [], job.step
    for _ in job.epochs(2):
        passes.append(seen := [])
        window = []
        for batch in job.steps(iterable(), accumulate):
            job.backward(*loss_of(model, batch, by_tokens))
            window += [] if job.is_filler else batch[0].tolist()
            if job.sync_gradients:
                seen += (indices := [*itertools.chain(*job.comm.allgather(window))])
                loss, count = loss_of(alone, data[indices], by_tokens)
                if count != 0:
                    loss.backward()
                window = []
                update(model), update(alone)

    total = count = 0
    for batch in job.evaluate(iterable()):
        total, count = total + loss_of(model, batch, False)[0] * len(batch[0]), count + len(batch[0])
    errors = [(one - other).abs().max() for one, other in zip(model.parameters(), alone.parameters(), strict=True)]
    return {
        "case": f"{seed}: {kind}, accumulate={accumulate}, tokens={by_tokens}, {options}",
        "kind": kind,
        "held": held,
        "training": torch.stack(errors).max().item(),
        "evaluation": abs(job.mean(total / max(count, 1), count) - loss_of(alone, data[:], False)[0].item()),
        "each_once": all(sorted(seen) == list(range(len(data))) for seen in passes),
        "exchanges_per_step": len(exchanges) / (job.step - first_step),
    }


def average(bucket):
    work = torch.distributed.all_reduce(bucket.buffer().div_(job.world_size), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def compressed(compress, gradients, dtype=torch.float32):
    """What is left of the ranks' gradients when they have been exchanged."""
    model = job.ddp(nn.Linear(len(gradients), 1, bias=False, dtype=dtype), compress=compress)
    model(torch.tensor(gradients, dtype=dtype)).backward()
    return model.module.weight.grad[0].tolist()


def compression():
    ranks, largest = job.rank + 1, torch.finfo(torch.float32).max
    return {
        compress: {
            "ordinary": compressed(compress, [0.31 * ranks, -2.0, 0.0]),
            "large": compressed(compress, [1e6 * ranks, -6e4]),
            "largest": compressed(compress, [largest, -largest]),
            "largest double": compressed(compress, [1.79e308, 1e305], torch.float64),
            "tiny": compressed(compress, [1e-12, -1e-14]),
            "zero": compressed(compress, [0.0]),
            "half": compressed(compress, [6e4], torch.float16),
            "infinite": compressed(compress, [torch.inf if job.is_main else 1.0]),
            "not a number": compressed(compress, [1.0 if job.is_main else torch.nan]),
        }
        for compress in ("fp16", "bf16")
    }


found = {"cases": [random_case(100 * job.world_size + n) for n in range(int(sys.argv[1]))], "compress": compression()}
Path(f"found-{job.rank}.json").write_text(json.dumps(found))
