"""Checkpoints that are written while training goes on: one launch of two ranks, with a mishap at every other save."""

import json
import socket

import pytest
import torch

import ddpjobs
from ddpjobs.rank.runtime.rendezvous import serve_store
from ddpjobs.rank.runtime.tcp_store import JobStore
from ddpjobs.rank.runtime.writer_group import WriterGroup
from tests.support import Host

SCRIPT = """\
import os, resource, signal, threading, time
import torch, torch.distributed as dist
import ddpjobs
from ddpjobs.rank.job import async_save
from ddpjobs.stopping import controller

class Disk:
    '''Holds up the writer thread's syncs.'''
    is_free, is_syncing, fsync = threading.Event(), threading.Event(), os.fsync
    def held_fsync(file):
        if threading.current_thread().name == "ddpjobs-checkpoint":
            Disk.is_syncing.set()
            Disk.is_free.wait()
        Disk.fsync(file)
Disk.is_free.set()
os.fsync, memory, save = Disk.held_fsync, async_save.available_memory, torch.save

def give_up_once_it_hangs(self, give_up=async_save._Save.give_up):
    job.rank or Disk.is_syncing.wait()
    give_up(self)
async_save._Save.give_up = give_up_once_it_hangs

job = ddpjobs.init()
job.ignore(Disk)
torch.manual_seed(job.rank)
model = torch.nn.Linear(600, 600)
own, history = torch.zeros(300, 300), []
job.track(model=model)

def learn(step, model, own):
    model.weight.data += 1 + step
    own += torch.rand(300, 300)

def saved():
    return sorted(int(path.stem.rpartition("-")[2]) for path in job.dir.glob("checkpoints/resume-*.pt"))

def flushed():
    for thread in threading.enumerate():
        if thread.name == "ddpjobs-checkpoint":
            thread.join()
    dist.barrier()

def broken_save(*args, **options):
    raise MemoryError

def mishap(step):
    '''Runs before the save of `step + 1`, which comes for even numbers.'''
    if step == 1:
        Disk.is_free.clear()
    if step == 3:
        note("while the disk hangs", saved())
        Disk.is_free.set()
    if 2 < step < 22:
        flushed()
    if step == 4:
        note("once it answers", saved())
    limit = 2**20 if step == 5 and job.rank == 0 else resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY)) if step in (5, 7) else None
    if step == 7:
        note("after a failed write", sorted(path.name for path in job.dir.glob("checkpoints/*")))
    torch.save = broken_save if step == 9 and job.rank == 1 else save
    async_save.available_memory = (lambda: 0) if step == 13 and job.rank == 1 else memory
    if step == 15:
        Disk.is_free.clear()
    if step == 16:
        note("short of memory", saved())
        Disk.is_free.set()
    model.bias.data.fill_(float("nan") if step == 17 else 0)
    controller.MIN_FLUSH_TIMEOUT_SECONDS, controller.FLUSH_TIMEOUT_FACTOR = (0.5, 0) if step == 21 else (600, 10)
    if step == 21:
        Disk.is_free.clear()
        Disk.is_syncing.clear()
    if step == 26:
        note("while a write is left behind", saved())
        Disk.is_free.set()
        flushed()
    if step == 27:
        Disk.is_free.clear()
        Disk.is_syncing.clear()
    if step == 28 and job.rank == 0:
        Disk.is_syncing.wait()
        os.truncate(next(job.dir.glob("checkpoints/.resume-*")), 999)
        note("at the kill", saved())
        os.kill(os.getpid(), signal.SIGKILL)

def note(name, value):
    if job.rank == 0:
        with open("notes", "a") as file:
            print(json.dumps([name, value]), file=file)

model.weight.data.zero_()
model.bias.data.zero_()
for step in job.steps(range(30)):
    learn(step, model, own)
    history.append(step)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        mishap(step)
    dist.barrier()

torch.manual_seed(job.rank)
unbroken, unbroken_own = torch.nn.Linear(600, 600), torch.zeros(300, 300)
unbroken.weight.data.zero_()
for step in range(30):
    learn(step, unbroken, unbroken_own)
report(weights=model.weight.equal(unbroken.weight), own=own.equal(unbroken_own), history=history)
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("async")) as host:
        keys = "--checkpoint-every", "2steps", "--keep-checkpoints", 99
        done = host.ddpjobs("run", host.script(SCRIPT), "-n", 2, "--dir", "run", *keys)
        host.said = done.stdout + done.stderr
        host.notes = dict(map(json.loads, (host.folder / "notes").read_text().splitlines()))
        yield host


def test_training_goes_on_during_a_write_and_the_checkpoint_has_the_state_of_its_own_step(launch):
    assert (launch.notes["while the disk hangs"], launch.notes["once it answers"]) == ([], [2, 4])
    (path,) = launch.folder.glob("run/checkpoints/resume-*-step-2.pt")
    assert torch.load(path, weights_only=True)["model"]["weight"].unique().tolist() == [1 + 2]


def test_a_failed_write_is_reported_and_loses_nothing(launch):
    stems = "resume-000001-step-2", "resume-000002-step-4"
    assert launch.notes["after a failed write"] == [stem + suffix for stem in stems for suffix in (".json", ".pt")]
    (warning,) = (line for line in launch.said.splitlines() if "background save of step 6 failed" in line)
    assert "File too large" in warning
    assert "resume-000002-step-4.pt, is intact" in warning


def test_one_writers_own_error_or_nan_weights_cost_only_that_checkpoint(launch):
    assert "background save of step 10 failed: rank 1 could not write its part" in launch.said
    assert "no checkpoint was saved at step 18, because model.bias has NaN" in launch.said
    assert launch.notes["at the kill"][:7] == [2, 4, 8, 12, 14, 16, 20]


def test_a_write_that_hangs_is_reported_and_later_saves_go_around_it(launch):
    assert "the background save of step 22 may hang: the write has not finished after" in launch.said
    assert launch.notes["while a write is left behind"][-3:] == [20, 24, 26]


def test_a_save_blocks_where_one_rank_lacks_the_memory(launch):
    assert launch.notes["short of memory"][-1] == 16
    assert "training waits while each checkpoint is written" in launch.said


def test_after_a_kill_during_a_write_the_run_restarts_and_ends_as_an_unbroken_one(launch):
    assert launch.reports(2) == [{"weights": True, "own": True, "history": list(range(30))}] * 2
    events = ddpjobs.load(launch.folder / "run").events.query("rank == 0")
    assert events.query("name == 'resume'")["step"].tolist() == [26]
    assert events.query("name == 'save'")["step"].tolist() == [2, 4, 8, 12, 14, 16, 20, 24, 26, 28, 30]
    assert not list(launch.folder.glob("run/checkpoints/.*"))


def test_status_and_explain_agree_on_the_restart_and_the_goodput(launch):
    status, explanation = launch.status(), ddpjobs.explain(launch.folder / "run")
    (restart,) = status["restarts"]
    assert (restart["cause"], restart["reason"]) == ("killed", explanation.restarts[0].reason)
    assert 0 < status["goodput"] == explanation.goodput < 1


def test_a_writer_that_has_lost_its_connection_still_tells_the_others_and_gives_up_if_rank_0_is_gone():
    server = serve_store("127.0.0.1", socket.create_server(("127.0.0.1", 0)))
    first, second = (WriterGroup(JobStore("127.0.0.1", server.port, 2, 0), rank, "save", b"key") for rank in range(2))
    second._client.store = None
    second.abort("rank 1 failed")
    with pytest.raises(ddpjobs.UsageError, match="rank 1 failed"):
        first.all_gather(0)
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError):
            WriterGroup(JobStore(*unserved.getsockname(), 2, 0), 1, "save", b"key").abort("rank 1 failed")
