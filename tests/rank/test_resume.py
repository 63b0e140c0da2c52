"""Checkpoints and exact resume, on real ranks."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import ddpjobs
from ddpjobs.store.checkpoints import list_checkpoints
from tests.support import Host, outcome, write


def test_an_interrupted_job_ends_with_identical_weights_and_records(here, unbroken):
    """From three ranks up, the order of sums matters. Two meet their mishaps on the cluster."""
    run = ddpjobs.run(here.resumable(), ["torn@15"], ranks=3, dir="run", checkpoint_every="4steps")
    assert (run.state, run.status().attempts) == ("completed", 2), run.reason  # After the kill, it restarts by itself.
    assert outcome("run") == unbroken(3)
    assert run.results().events.query("name == 'resume' and rank == 0")["step"].tolist() == [12]
    assert len(list_checkpoints(run.folder)) == 2
    assert len(list(run.folder.checkpoints.iterdir())) == 5  # With their records, and final.pt.


COUNTER = """
    import signal, torch, ddpjobs
    job = ddpjobs.init(os.environ.get("DIR"))
    model = torch.nn.Linear(1, int(os.environ.get("WIDTH", 1)))
    job.track(model=job.ddp(model) if "DDP" in os.environ else model)
    seen = job.state.setdefault("seen", [])
    job.state.setdefault("rank", job.rank)
    loader = job.loader(range(48), global_batch_size=4 * job.world_size)
    for epoch in job.epochs(2):
        for batch in job.steps(loader):
            seen += sum(job.comm.allgather(batch.tolist()), [])
            exec(os.environ.get("EACH_STEP", ""))
    job.save("final")
    report(state=job.state, step=job.step)
"""
PAUSE_AT_FIRST = {"EACH_STEP": "job.step or job.is_main or signal.raise_signal(signal.SIGUSR1)"}
ON_A_SMALL_DISK = """
    mkdir disk && mount -t tmpfs -o size=2m tmpfs disk && mv run disk
    ddpjobs resume disk/run -n 3 --refresh-code -- "a b"
    ddpjobs status disk/run --json >full.json
    mv disk/run .
"""


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A run pauses on two ranks, fills its disk on three, and ends on one, after its last checkpoint was torn."""
    with Host(tmp_path_factory.mktemp("story")) as host:
        if not shutil.which("unshare") or host.run("unshare", "-rm", "true", code=None).returncode:
            pytest.skip("this machine allows no mount namespace")
        seen = SimpleNamespace(host=host, dir=host.folder / "run")
        options = "-n", 2, "--dir", "run", "--env", "DDP=1", "--checkpoint-every", "2steps"
        seen.paused = host.ddpjobs("run", host.script(COUNTER), *options, env=PAUSE_AT_FIRST, code=75).stdout
        run = ddpjobs.Run(seen.dir)
        seen.paused_status = run.status()
        assert not list(host.folder.glob("report-*")), "the code after the loops has run"
        seen.refusals = [host.refusal("resume", "run", *one) for one in [("--tim", "1h"), ("--checkpoint-every", "10")]]

        host.script("print('new code', sys.argv[1:])\n", COUNTER)
        fill = "job.step == 2 and report(state=job.state); job.is_main and job.step == 4 and os.system(FILL)"
        each_step = {"EACH_STEP": fill.replace("FILL", "'cat /dev/zero >disk/junk 2>/dev/null'")}
        steps = write(host.folder / "steps.sh", ON_A_SMALL_DISK)
        seen.resumed = host.run("unshare", "-rm", "sh", steps, env=each_step).stdout
        seen.on_three = host.reports(3)

        seen.older, seen.newest = (checkpoint.path for checkpoint in list_checkpoints(run.folder))
        seen.before_the_tear, good = torch.load(seen.newest, weights_only=True), seen.older.read_bytes()
        seen.newest.write_bytes(seen.newest.read_bytes()[:-100])
        seen.unfitting = host.ddpjobs("resume", "run", "-n", 1, "--env", "WIDTH=2", code=1).stdout
        seen.unfitting_status, seen.is_older_unchanged = run.status(), seen.older.read_bytes() == good
        host.ddpjobs("resume", "run", "--env", "WIDTH=1", "--env", "EACH_STEP=")
        yield seen


def test_a_paused_run_goes_on_with_other_ranks_and_new_code_and_misses_no_sample(story):
    assert "from step 1: ddpjobs resume run" in story.paused
    assert (story.paused_status.state, story.paused_status.step) == ("paused", 1)
    assert "unknown option" in story.refusals[0]
    assert "not a duration" in story.refusals[1]
    assert "new code ['a b']" in story.resumed
    assert "paused at step" not in story.resumed
    assert "new code" not in (story.dir / "logs/attempt-0/code/train.py").read_text()
    assert [rank["state"]["rank"] for rank in story.on_three] == [0] * 3
    seen = story.host.reports(1)[0]["state"]["seen"]
    assert sorted(seen[:48]) == sorted(seen[48:]) == list(range(48))
    assert ddpjobs.load(story.dir).steps.groupby("step")["world_size"].first().tolist() == [2, 3] + [1] * 19
    torch.nn.Linear(1, 1).load_state_dict(torch.load(story.dir / "checkpoints/final.pt", weights_only=True)["model"])
    assert "already completed" in story.host.ddpjobs("resume", "run").stdout


def test_a_full_disk_gets_a_clear_message_and_keeps_the_last_checkpoint(story):
    (status,) = json.loads((story.host.folder / "full.json").read_text())
    assert status["state"] == "failed"
    assert "No space left on device. The last checkpoint, resume-000003-step-4.pt, is intact" in status["reason"]
    assert story.before_the_tear["ddpjobs"]["position"]["step"] == 4


def test_a_torn_or_unfitting_checkpoint_gets_a_clear_message_and_the_good_one_stays(story):
    assert f"{story.newest.name} is damaged (truncated or overwritten). Using {story.older.name}" in story.unfitting
    assert "does not fit model" in story.unfitting_status.reason
    assert "size mismatch" in story.unfitting_status.reason
    assert "Traceback" not in story.unfitting
    assert story.is_older_unchanged
    assert story.unfitting_status.step == 2


def test_plain_python_resumes_in_its_directory_and_a_stop_holds_until_it_has_ended_an_attempt(here):
    ask = "job.step or (job.stop('converged'), signal.raise_signal(signal.SIGTERM))"
    for state, code in [("paused", 75), ("stopped", 0)]:
        here.run("python", here.script(COUNTER), env={"DIR": "run", "EACH_STEP": ask}, code=code)
        status = ddpjobs.Run("run").status()
        assert (status.state, status.step) == (state, 1)
    assert status.reason == "converged"
    assert ddpjobs.resume("run").state == "completed"
    assert len(here.reports(1)[0]["state"]["seen"]) == 96


PHASES = """
    import random, shutil, numpy, torch, ddpjobs
    from dataclasses import replace
    from torch.utils.data import DataLoader
    from ddpjobs.rank.job.engine import Engine
    from ddpjobs.rank.process import RankProcess
    from ddpjobs.store.checkpoints import list_checkpoints

    class Sum:
        def __init__(self): self.total = torch.zeros(())
        def state_dict(self): return {"total": self.total}
        def load_state_dict(self, state): self.total = state["total"]

    def train(job):
        torch.manual_seed(job.rank), random.seed(job.rank)
        job.track(own=(own := Sum()))
        trace = job.state.setdefault("trace", [])

        def loop(iterable):
            own.total.data += 1
            trace.append("begins")
            items = job.state["items"] = []
            for item in job.steps(iterable):
                own.total = own.total * 1.1 + torch.rand(())
                trace.append([job.step, torch.as_tensor(item).tolist(), random.random()])
                items.append(job.step)
            trace.append(list(job.state["items"]))

        loader = job.loader(range(8), global_batch_size=4)
        list(job.steps([]))  # What comes before the first loop is set-up, and takes effect in every attempt.
        for _ in range(2):
            loop(loader)
        job.save("warm")
        loop(range(job.step, 7))
        split = torch.randperm(20)[:6].tolist()
        own_loader = DataLoader(split, batch_size=2, shuffle=True, num_workers=1, persistent_workers=True)
        for epoch in job.epochs(2):
            drawn = torch.randperm(9)
            loop(own_loader)
            loop(drawn[random.randrange(9)] for _ in torch.rand(2))
        for epoch in job.epochs(2, interruptible=False):
            loop(loader)
        warm = torch.load(job.dir / "checkpoints/warm.pt")["own"]["total"].item()
        return trace, own.total.item(), warm, job.step

    def attempt(every, script):  # Each new Job stands for a new process.
        context.group.barrier()
        changed = replace(context, settings=context.settings.overridden({"checkpoint_every": every}))
        engine = RankProcess.services.start_driver(lambda _, *others: Engine(changed, *others))
        job = ddpjobs.Job(context.info, engine)
        try:
            return job.step, script(job)
        finally:
            engine.patches.undo()
            torch.rand(3)

    def on_main(change):
        context.group.barrier()
        context.group.broadcast(lambda: change() and None)

    def two_loops(job):
        job.track(model=(model := torch.nn.Linear(1, 1)))
        try:
            for _ in range(2):
                list(job.steps(range(2)))
                model.state_dict()
        except ddpjobs.UsageError as error:
            return str(error)

    def flip_a_bit():  # torch.load does not notice.
        data, weight = path.read_bytes(), torch.load(path)["model"]["weight"].numpy().tobytes()
        path.unlink()
        path.write_bytes(data.replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))

    def unloadable(job):
        job.track()
        for step in job.steps(range(3)):
            open(f"began-{step}", "w").close()
            job.state["best"] = {"loss": numpy.float32(1) if job.rank else 1.0}

    context, resumed = RankProcess.services.context, []
    _, unbroken = attempt("1step", train)
    for checkpoint in context.group.broadcast(lambda: list_checkpoints(context.folder))[::-1]:
        resumed.append(attempt("never", train))
        on_main(checkpoint.path.unlink)

    on_main(lambda: shutil.rmtree(context.folder.checkpoints))
    messages, path = [attempt("1step", two_loops)[1]], context.folder.checkpoint_after(0)
    for spoil in (flip_a_bit, path.unlink, path.mkdir, lambda: (path.rmdir(), path.write_text("rubbish"))):
        on_main(spoil)
        messages.append(attempt("1step", two_loops)[1])
    report(unbroken=unbroken, resumed=resumed, messages=messages)

    on_main(lambda: (shutil.rmtree(context.folder.checkpoints), context.folder.timings.unlink()))
    attempt("1h", unloadable)
"""


@pytest.fixture(scope="module")
def attempts(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("attempts")) as host:
        host.ddpjobs("run", host.script(PHASES), "-n", 2, "--dir", "run", "--keep-checkpoints", 99, code=1)
        yield host


def test_a_script_of_many_loops_over_any_iterables_resumes_exactly_from_every_step(attempts):
    for rank in attempts.reports(2):
        assert rank["unbroken"][-1] == 21
        # No save comes at the end of an epoch's first loop, or inside an epoch that is not interruptible.
        assert {step for step, _ in rank["resumed"]} == {*range(1, 22)} - {10, 15, 18, 20}
        assert [step for step, outcome in rank["resumed"] if outcome != rank["unbroken"]] == []


def test_a_bad_file_from_the_end_of_a_loop_gets_no_advice_to_move_it_away(attempts):
    intact, flipped, missing, unreadable, damaged = attempts.reports(2)[0]["messages"]
    assert intact is None
    assert unreadable.endswith("Resume when it is readable again, or start a new run.")
    for message in (flipped, missing, damaged):
        assert "resume-after-loop-0.pt" in message
        assert message.endswith("Restore it from a backup, or start a new run.")


def test_a_value_that_could_not_be_loaded_is_refused_by_its_key_at_the_first_step(attempts):
    status = ddpjobs.Run(attempts.folder / "run").status()
    assert status.reason.startswith("job.state['best']['loss'] is a numpy.float32")
    assert (status.state, [path.name for path in attempts.folder.glob("began-*")]) == ("failed", ["began-0"])
