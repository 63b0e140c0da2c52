"""Trains equal models with sync_every, one after the other. The second is evaluated, saved and killed in mid-round."""

import copy
import json
import os
import signal
import socket
import time

import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from tqdm import tqdm

import ddpjobs

PERIOD, LAG, STEPS, EPOCHS = 8, 2, 12, 2
LOOKED_AT, SAVED_AT, KILLED_AT = 32, 45, 47

job = ddpjobs.init()
is_restarted = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
hosts = job.comm.allgather(socket.gethostname())
torch.manual_seed(0)
initial = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()
data = torch.randn(STEPS, job.world_size, 2, 4, dtype=torch.float64)


def flat(weights):
    return parameters_to_vector(weights).tolist()


def loss_of(model, rows):
    return (model(rows[..., :3]) - rows[..., 3:]).square().mean()


def make(module=initial, **options):
    model = job.ddp(copy.deepcopy(module), sync_every=PERIOD, **options)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def train(model, optimizer, rows):
    job.backward(loss_of(model, rows))
    optimizer.step()
    optimizer.zero_grad()


def in_one_process():
    """The shared weights after each round, by the step at which it ends."""
    nodes = [[rank for rank, host in enumerate(hosts) if host == node] for node in set(hosts)]
    replicas = [copy.deepcopy(initial) for _ in nodes]
    optimizers = [torch.optim.Adam(replica.parameters(), lr=0.01) for replica in replicas]
    shared, rounds = parameters_to_vector(initial.parameters()).detach(), {}
    outer = torch.optim.SGD([shared], lr=0.7, momentum=0.6, nesterov=True)
    for step in range(EPOCHS * STEPS):
        for ranks, replica, optimizer in zip(nodes, replicas, optimizers, strict=True):
            loss_of(replica, data[step % STEPS, ranks]).backward()
            optimizer.step()
            optimizer.zero_grad()
        done, owns = step % STEPS + 1, [parameters_to_vector(one.parameters()).detach() for one in replicas]
        if done in (PERIOD, STEPS):
            sent = owns
            shared.grad = shared - sum(len(ranks) * own for ranks, own in zip(nodes, owns, strict=True)) / len(hosts)
            outer.step()
            rounds[step + 1] = shared.tolist()
        if done in (PERIOD + LAG, STEPS):
            for replica, own, earlier in zip(replicas, owns, sent, strict=True):
                vector_to_parameters(shared + own - earlier, replica.parameters())
    return rounds


def refusal(work):
    try:
        work()
    except ddpjobs.UsageError as error:
        return str(error)


def saved_in(path):
    contents = torch.load(path)
    return {"step": contents["ddpjobs"]["position"]["step"], "weights": flat(contents["second"].values())}


first, compressed = make(), make(compress="fp16")
second, optimizer = make()
with_buffers = copy.deepcopy(initial)
nn.utils.parametrizations.spectral_norm(with_buffers[0])  # Its buffers change the training.
normed, resumed = make(with_buffers), make(with_buffers)
job.track(second=second, optimizer=optimizer, resumed=resumed[0], its_optimizer=resumed[1])
facts = {"rounds": in_one_process()}
if is_restarted:
    facts["checkpoint"] = saved_in(max(job.dir.glob("checkpoints/*-step-*.pt")))
job.barrier()

for _ in job.epochs(EPOCHS):
    for rows in job.steps(data[:, job.rank]):
        train(*first, rows)
        train(*compressed, rows)
        train(*normed, rows)
        if job.step == PERIOD - 1:  # Rank 0 has to wait in the exchange.
            job.comm.barrier()
            time.sleep(hosts[job.rank] != hosts[0])

for _ in job.epochs(EPOCHS):
    for rows in job.steps(data[:, job.rank]):
        if job.step == KILLED_AT and job.is_main and not is_restarted:
            while not any(job.dir.glob(f"checkpoints/*-step-*{SAVED_AT}.pt")):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        train(second, optimizer, rows)
        train(*resumed, rows)
        if job.step == LOOKED_AT:
            job.save("middle")
            for _ in job.evaluate([0] if job.is_main else []):
                job.state["evaluated"] = flat(second.parameters())

left, held = make(), make()
for number, rows in enumerate(job.steps(data[:, job.rank])):
    train(*left, rows)
    if number == PERIOD:
        break
with tqdm(job.steps(data[:, job.rank]), disable=not job.is_main) as bar:
    for number, rows in enumerate(bar):
        train(*held, rows)
        if number == PERIOD:
            break

initial.register_buffer("owner", torch.zeros(1))
buffered, owners = make(), {"trained": [], "evaluated": []}
for rows in job.steps(data[:, job.rank]):
    owner = buffered[0].module.owner.fill_(job.rank)
    for _ in job.evaluate(job.loader(data[0], global_batch_size=job.world_size)):
        owners["evaluated"].append(owner.item())
    owner.fill_(job.rank)
    loss_of(buffered[0], rows)  # As when a discriminator sees a real batch and then a fake one.
    train(*buffered, rows)
    owners["trained"].append(owner.item())
facts["owners"] = owners
facts["with buffers"] = [flat(model.state_dict().values()) for model, _ in (normed, resumed)]

cached = job.ddp(nn.Linear(3, 1))
cached.module.register_buffer("mask", torch.full([1], job.rank))
list(job.evaluate(job.loader(data[0], global_batch_size=job.world_size)))
facts["cached"] = cached.module.mask.item()

models = {"first": first[0], "second": second, "compressed": compressed[0], "left": left[0], "held": held[0]}
facts |= {name: flat(model.parameters()) for name, model in models.items()}
try:
    for rows in job.steps(data[:, job.rank]):
        train(*left, rows)
        for _ in map(int, ["no number"]):  # Such an error may come on one rank alone, which must not exchange.
            pass
except ValueError:
    facts["after an error"] = flat(left[0].parameters())
facts |= {"hosts": hosts, "evaluated": job.state.get("evaluated"), "saved": saved_in(job.dir / "checkpoints/middle.pt")}
for rows in job.steps(data[:, job.rank].repeat(100, 1, 1)):
    train(second, optimizer, rows)
    job.stop()
facts["stopped"] = flat(second.parameters()), saved_in(max(job.dir.glob("checkpoints/*-step-*.pt")))["weights"]
facts["refusals"] = [
    refusal(lambda: job.ddp(initial, sync_every=0)),
    refusal(lambda: make(process_group=torch.distributed.group.WORLD)),
    refusal(lambda: ZeroRedundancyOptimizer(second.parameters(), torch.optim.SGD, lr=0.1).step()),
    refusal(lambda: loss_of(second, data[0, 0]).backward()),
]
(job.dir / f"end-{job.rank}.json").write_text(json.dumps(facts))
