"""Real ranks that stop by agreement."""

import signal

import pytest

import ddpjobs
from ddpjobs.store.checkpoints import latest_checkpoint
from tests.support import wait_until

HEAD = """
    import itertools, signal, time, torch, ddpjobs
    job = ddpjobs.init()
    model = job.ddp(torch.nn.Linear(1, 1))
    def work():
        job.backward(model(torch.ones(1)).sum())
        time.sleep(0.01)
"""
WITHOUT_DDP = HEAD.replace("job.ddp", "")
ENDLESS = """
    job.track(model=model)
    for _ in job.steps(itertools.count()):
        work()
        if job.step == 5:
            report(pid=os.getpid())
    open("after", "w").close()
"""


def test_one_rank_asks_and_all_stop_at_the_same_step_and_later_loops_yield_nothing(here):
    script = here.script(
        HEAD,
        """
        job.track(model=model)
        for epoch in job.epochs(3):
            for _ in job.steps(range(500)):
                work()
                if job.rank == 1 and job.step == 20:
                    job.stop("the loss is <flat>")
        later = list(job.steps(range(3))) + list(job.epochs(3))
        ddpjobs.rank.job.loops._MAX_EMPTY_LOOPS = 100
        try:
            while job.step < 1000:  # A loop of the script's own, which would never end.
                list(job.steps(range(3)))
        except ddpjobs.UsageError as error:
            facts = dict(step=job.step, epoch=job.epoch, reason=job.stop_reason, left=str(job.time_left))
            report(**facts, later=later, refusal=str(error))
        """,
    )
    done = here.ddpjobs("run", script, "-n", 2, "--dir", "run")
    first, second = here.reports(2)
    assert first == second
    assert first.pop("refusal").endswith("if job.stop_reason: break")
    assert done.stdout.count("if job.stop_reason: break") == 1
    assert 20 < first.pop("step") == here.status()["step"] == latest_checkpoint(ddpjobs.Run("run").folder).step < 120
    assert first == {"epoch": 0, "reason": "the loss is <flat>", "later": [], "left": "inf"}
    assert [here.status()[key] for key in ("state", "reason")] == ["stopped", "the loss is <flat>"]
    assert "stopped after" in done.stdout


def test_whole_epochs_of_uneven_length_on_skewed_clocks_stop_together_before_the_reserve(here):
    script = here.script(
        """
        import time
        if os.environ["RANK"] == "1":
            for name in ("time", "monotonic", "perf_counter"):
                setattr(time, name, lambda real=getattr(time, name): real() + 1e6)
        import ddpjobs
        job = ddpjobs.init()
        job.barrier()
        if job.is_main:  # As if Slurm had moved the job's end to a few seconds before the stop.
            context = job._engine.context
            context.deadline.follow(300 + 1.25 * context.startup_seconds + 7)
        lefts = []
        for epoch in job.epochs(1000, interruptible=False):
            time.sleep(0.1 + 0.4 * job.rank)
            lefts.append(job.time_left)
        report(epoch=job.epoch, reason=job.stop_reason, lefts=lefts)
        """
    )
    run = ddpjobs.run(script, ranks=2, time="10m", reserve="5m")
    first, second = here.reports(2)
    assert (run.state, run.reason) == ("stopped", "the job reached its time limit")
    assert 0 < first["epoch"] == second["epoch"] == len(first["lefts"]) < 50
    assert all(300 < left < 340 for left in first["lefts"] + second["lefts"])


@pytest.mark.smoke
def test_cancel_saves_first_and_the_script_goes_no_further(here):
    run = ddpjobs.run(here.script(HEAD, ENDLESS), ranks=2, dir="run", wait=False)
    here.reports(2)
    assert "while it is" in here.ddpjobs("resume", "run", code=2).stderr
    said = here.ddpjobs("cancel", "run").stdout
    step = run.status().step
    assert said == f"run: cancelled; it can be resumed from step {step}\n"
    assert run.results().events.query("name == 'save'")["step"].tolist().count(step) == 2  # Once, on two ranks.
    assert not (here.folder / "after").exists()

    command = here.start("ddpjobs", "resume", "run", "-n", 1)
    wait_until(lambda: run.status().step > step + 5)
    command.send_signal(signal.SIGTERM)
    assert (command.wait(), run.state) == (75, "paused")
    assert not (here.folder / "after").exists()


def test_an_attempt_with_no_time_to_train_says_so(here):
    run = ddpjobs.run(here.script(WITHOUT_DDP, ENDLESS), time="10m", reserve="9m59s", on_limit="requeue")
    assert run.state == "timeout"
    assert "--time" in run.reason


def test_a_rank_that_has_left_does_not_hold_up_the_others_votes(here):
    script = here.script(
        """
        import ddpjobs
        job = ddpjobs.init()
        for epoch in job.epochs(1 + 3 * job.rank):
            for _ in job.steps(range(200)):
                pass
        report(step=job.step)
        """
    )
    assert ddpjobs.run(script, ranks=2).state == "completed"
    assert [rank["step"] for rank in here.reports(2)] == [200, 800]
