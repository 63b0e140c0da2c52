"""A job that trains one model in each way of sharding, and meets a mishap of the caller's choice in each attempt.

Its arguments are the steps to take, and then those mishaps in turn, each as KIND@STEP. The first attempt also trains
the same models in a plain loop, and writes their weights to unbroken-STEP.pt.
"""

import json
import os
import signal
import sys
import threading
import time

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ddpjobs
from ddpjobs.training.sharding import fsdp2

job = ddpjobs.init()
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
mishap, _, when = [*sys.argv[2:], *["none@0"] * (attempt + 1)][attempt].partition("@")
is_last = job.rank == job.world_size - 1
mesh = init_device_mesh("cpu", (job.world_size,))
ADAM = {"lr": 0.01, "eps": 0.01}


class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(5, width), nn.Linear(width, 5)
        self.tied, self.head = nn.Linear(5, 5), nn.Linear(5, 1)  # Some ranks have an empty shard of the head.
        self.again = nn.Linear(5, 5)
        self.again.weight = self.tied.weight
        self._calls = 0

    def forward(self, x):
        self._calls += self.training
        return self.head(self.again(self.tied(self.down(self.up(x).tanh())))) * (1 + self._calls / 100)


def with_fsdp2(net):
    for module in (net.up, net.down, net):
        fsdp.fully_shard(module, mesh=mesh)
    return net


def with_fsdp1(net, **options):
    return fsdp.FullyShardedDataParallel(
        net, auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda one: one is net.up), device_id=job.device, **options
    )


class Models:
    def __init__(self):
        self.fsdp2 = with_fsdp2(Net(30_000))  # It is large enough to be saved in the background.
        self.zero = job.ddp(Net())
        self.flat, self.original = with_fsdp1(Net()), with_fsdp1(Net(), use_orig_params=True)
        self.parallel = parallelize_module(Net(), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        self.optimizers = {
            name: ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, **ADAM)
            if name == "zero"
            else torch.optim.Adam(model.parameters(), foreach=False, **ADAM | {"lr": 1e-4} if name == "fsdp2" else ADAM)
            for name, model in self.items()
        }
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizers["zero"], 0.9)
        self.average = {name: weight.detach().clone() for name, weight in self.fsdp2.named_parameters()}
        self.norms = []

    def items(self):
        return [(name, getattr(self, name)) for name in ("fsdp2", "zero", "flat", "original", "parallel")]

    def step(self, step):
        batch = torch.randn(6, 5, generator=torch.Generator().manual_seed(step))
        for name, model in self.items():
            x = batch if name == "parallel" else batch.chunk(job.world_size)[job.rank]
            (model(x) - x[:, :1]).square().mean().backward()
            if name == "fsdp2":
                self.norms.append(nn.utils.clip_grad_norm_(model.parameters(), 10.0))
            self.optimizers[name].step()
            self.optimizers[name].zero_grad()
        self.scheduler.step()
        for name, weight in self.fsdp2.named_parameters():
            self.average[name].lerp_(weight.detach(), 0.5)

    def look(self):
        """A forward pass without a backward pass leaves gathered weights in FSDP's root."""
        with torch.no_grad():
            for _, model in self.items():
                model.eval()(torch.ones(1, 5))
                model.train()

    def write(self, path):
        states = {name: getattr(model, "module", model) if name == "zero" else model for name, model in self.items()}
        states = {name: model.state_dict() for name, model in states.items()}
        states |= {"average": self.average, "norms": dict(enumerate(self.norms))}
        states = {
            name: {key: one.full_tensor() if hasattr(one, "full_tensor") else one for key, one in state.items()}
            for name, state in states.items()
        }
        if job.is_main:
            torch.save(states, job.dir / path)


def train_unbroken():
    unbroken = Models()
    for step in range(16):
        unbroken.step(step)
        if step + 1 in (12, 16):
            unbroken.write(f"unbroken-{step + 1}.pt")


def fsync_or_die(file, fsync=os.fsync):
    is_in_background = threading.current_thread() is not threading.main_thread()
    if is_in_background and job.step >= int(when) and os.readlink(f"/proc/self/fd/{file}").endswith(".distcp"):
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(file)


def meet_mishap():
    if mishap == "limit":  # After this step, the forecast finds no time for another like it.
        time.sleep(job.time_left / 2)
    elif mishap == "sigterm" and is_last:
        signal.raise_signal(signal.SIGTERM)


def gradient_error(model, accumulate):
    """Of job.backward, against one process. Ranks have unequal counts, and some have none."""
    plain, data = Net().eval(), torch.randn(7, 5, generator=torch.Generator().manual_seed(1))
    plain(data[data[:, 0] > -0.5]).square().mean().backward()
    for batch in job.steps(job.loader(data, global_batch_size=7), accumulate=accumulate):
        kept = model.eval()(batch)[batch[:, 0] > -0.5]
        job.backward(kept.square().sum() / len(kept), count=len(kept))
    if isinstance(model, fsdp.FullyShardedDataParallel):
        with model.summon_full_params(model, with_grads=True):
            gradients = [weight.grad.clone() for weight in model.parameters()]
    else:
        gradients = [weight.grad.full_tensor() for weight in model.parameters()]
    pairs = zip(gradients, plain.parameters(), strict=True)
    return torch.stack([(gradient - weight.grad).abs().max() for gradient, weight in pairs]).max().item()


def evaluation(samples):
    """The outputs of this rank's batches and their means, and what one process gets. Some ranks run out early."""
    data, model, outputs, means = torch.linspace(-1, 1, 5 * samples).view(-1, 5), with_fsdp2(Net()), [], []
    for batch in job.evaluate(job.loader(data, global_batch_size=3, shuffle=False)):
        outputs += model(batch).flatten().tolist()
        means.append(job.mean(outputs[-1]))
    return {"outputs": outputs, "means": means, "wanted": Net().eval()(data).flatten().tolist(), "mode": model.training}


def check_gradients():
    errors = {f"FSDP2 by {accumulate}": gradient_error(with_fsdp2(Net()), accumulate) for accumulate in (1, 3)}
    fsdp2.MAX_UNSYNCED_BYTES = 0
    errors["large FSDP2"] = gradient_error(with_fsdp2(Net()), 3)
    errors["FSDP1"] = gradient_error(with_fsdp1(Net(), use_orig_params=True), 3)
    (job.dir / f"gradients-{job.rank}.json").write_text(json.dumps(errors))


def train():
    models = Models()
    models.look()
    job.track(fsdp2=models.fsdp2, zero_optimizer=models.optimizers["zero"], original=models.original)
    for step in job.steps(range(100), max_steps=int(sys.argv[1])):
        if step == int(when):
            meet_mishap()
        models.step(step)
        if step % 3 == 2:
            models.look()
    job.save("final")
    models.write(f"end-{job.step}.pt")
    if job.world_size == 3:
        check_gradients()


if attempt == 0:
    train_unbroken()
if mishap == "kill" and is_last:
    os.fsync = fsync_or_die
if job.world_size == 3:
    (job.dir / f"evaluations-{job.rank}.json").write_text(json.dumps([evaluation(samples) for samples in (1, 7)]))
train()
