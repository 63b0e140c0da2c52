"""What `job.track` saves with no name given, and what a resumed script's start-up may change."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ddpjobs
from ddpjobs.store.checkpoints import latest_checkpoint, list_checkpoints
from tests.manual import blocks, save_files
from tests.support import Host

TRAINER = """
    import signal, torch, ddpjobs
    job = ddpjobs.init()
    job.track()
    torch.manual_seed(0)
    model, steps = torch.nn.Linear(4, 1), []
    exec(os.environ.get("SET_UP", ""))
    for epoch in job.epochs(3):
        for x in job.steps(torch.ones(2, 4)):
            steps.append(job.step)
            model.zero_grad()
            model(x).square().sum().backward()
            model.weight.data -= 0.01 * model.weight.grad  # An optimizer would import torch._dynamo, which is slow.
            exec(os.environ.get("EACH_STEP", ""))
        if os.environ.get("BREAK") == str(epoch):
            break
    assert "FAIL" not in os.environ
    report(steps=steps, step=job.step)
"""
PAUSE = "job.step or signal.raise_signal(signal.SIGTERM)"


def test_the_first_script_of_the_manual_resumes_exactly_with_three_changed_lines(here):
    save_files("docs/first-job.md")
    text = Path("train.py").read_text().replace("{best:.3g}", "{best!r} {epoch} {ema.module.weight.tolist()}")
    changes = blocks("docs/first-job.md", "diff")[0].split("\n\n")
    for old, *new in (change.splitlines() for change in changes):
        assert old[1:] in text
        text = text.replace(old[1:], "\n".join(line[1:] for line in new))
    Path("train.py").write_text("import ddpjobs\n" + text.replace("time.sleep(0.002)", ""))

    def final_lines(done):
        return sorted(line.partition("]")[2] for line in done.stdout.splitlines() if "best loss" in line)

    saves = "--checkpoint-every", "7steps", "--keep-checkpoints", 99
    whole = here.ddpjobs("run", "train.py", "-n", 2, "--dir", "run", *saves, "--", "--epochs", 30, "--lr", 0.004)
    checkpoints = list_checkpoints(ddpjobs.Run("run").folder)
    last = checkpoints[-1].step
    assert (len(changes), len(final_lines(whole)), last < 600) == (3, 2, True)
    assert whole.stdout.count("will save: model, ema, optimizer, scheduler, scaler") == 1
    for checkpoint in checkpoints:  # The last one kept is in mid-accumulation, with early stopping under way.
        if checkpoint.step > last - 20 or checkpoint.step % 2 == 0:
            checkpoint.path.unlink()
    assert final_lines(here.ddpjobs("resume", "run", "--", "--epochs", 30, "--lr", 0.004)) == final_lines(whole)


RECONFIGURED = """
    import collections, signal, torch, ddpjobs
    from torch import nn
    from torch.optim import SGD

    job = ddpjobs.init()
    job.track()
    torch.manual_seed(0)
    model, other = nn.Linear(4, 1), nn.Linear(4, 2)
    named, set_later = SGD([model.weight], lr=float(sys.argv[1])), SGD([other.bias], lr=0.5)
    job.track(model=model, named=named)
    set_later.param_groups[0]["lr"] = float(sys.argv[1])
    found, scheduled = (SGD([other.weight], lr=float(sys.argv[1])) for _ in range(2))
    halving = torch.optim.lr_scheduler.StepLR(scheduled, 1, 0.5)
    best = model(torch.ones(4)).square().item()
    model.bias.requires_grad_(False)
    if sys.argv[3:]:
        model.bias.data.fill_(float(sys.argv[3]))
    loader = torch.utils.data.DataLoader(range(99), int(sys.argv[2]))
    batches = iter(loader)
    teacher, other.backbone = (nn.Linear(999, 999).requires_grad_(False) for _ in range(2))
    cache, unsaved, seen = torch.zeros(999, 999), [], collections.defaultdict(list)
    job.ignore(cache, "unsaved")

    for epoch in job.epochs(3):
        for x in job.steps(torch.ones(2, 4)):
            model.zero_grad(), other.zero_grad()
            (model(x).square().sum() + other(x).square().sum()).backward()
            for name in "found", "named", "scheduled", "set_later":
                seen[name].append(globals()[name].param_groups[0]["lr"])
                globals()[name].step()
            halving.step()
            best = min(best, -1.0 if job.step else -2.0)
            seen["best"].append(best)
            seen["batch_sizes"].append(len(next(batches)))
            cache += 1
            unsaved.append(job.step)
            job.step or signal.raise_signal(signal.SIGTERM)
    job.save("final")
    report(**seen, unsaved=unsaved, bias=model.bias.item())
"""


@pytest.fixture(scope="module")
def reconfigured(tmp_path_factory):
    """A run that paused after one step, and was resumed with a new learning rate, batch size and bias."""
    with Host(tmp_path_factory.mktemp("reconfigured")) as host:
        host.ddpjobs("run", host.script(RECONFIGURED), "--dir", "run", "--", 0.01, 2, code=None)
        run = ddpjobs.Run(host.folder / "run")
        assert run.state == "paused", run.reason
        first_size = latest_checkpoint(run.folder).path.stat().st_size
        log = host.ddpjobs("resume", "run", "--", 0.0001, 3, 7).stdout
        return SimpleNamespace(**host.reports(1)[0], log=log, first_size=first_size, dir=run.dir)


@pytest.mark.parametrize(("optimizer", "decay"), [("found", 1), ("named", 1), ("scheduled", 2)])
def test_a_resume_with_a_new_learning_rate_trains_at_that_rate(reconfigured, optimizer, decay):
    assert f"{optimizer} was changed from 0.01 to 0.0001" in reconfigured.log
    assert getattr(reconfigured, optimizer) == pytest.approx([0.01] + [0.0001 / decay**step for step in range(1, 6)])


def test_a_learning_rate_that_is_set_after_track_overrides_the_checkpoint(reconfigured):
    assert reconfigured.set_later == [0.01] + [0.0001] * 5


def test_a_restored_dataloader_iterator_keeps_a_new_batch_size(reconfigured):
    assert reconfigured.batch_sizes == [2] + [3] * 5


def test_a_change_of_weights_that_the_first_attempt_did_not_make_is_kept_and_logged(reconfigured):
    assert "model['bias']" in reconfigured.log
    assert reconfigured.bias == 7


def test_new_arguments_do_not_reset_a_measured_best_loss(reconfigured):
    assert reconfigured.best == [-2] * 6


def test_frozen_weights_and_ignored_variables_take_no_space(reconfigured):
    assert reconfigured.first_size < 500_000
    assert reconfigured.unsaved == [1, 2, 3, 4, 5]
    assert "backbone.weight" in torch.load(reconfigured.dir / "checkpoints/final.pt", weights_only=True)["other"]


def test_a_lost_hook_fails_the_resume_at_once_and_a_lost_function_only_when_it_is_called(here):
    lost = "twice = twice if job.step else lambda x: 2 * x; job.step < 5 or twice(1)"
    script = TRAINER.replace("model.zero_grad()", f"model.zero_grad(); {lost}")
    hook = "job.step or model.bias.register_hook(lambda gradient: -gradient)"
    each_step = f"{hook}; print(job.step, end='', file=open('last-step', 'w'), flush=True); {PAUSE}"
    run = ddpjobs.run(here.script(script), env={"EACH_STEP": each_step}).resume()
    assert (run.state, Path("last-step").read_text()) == ("failed", "0")
    assert "job.ignore('model.hooks')" in run.reason
    run = run.resume(env={"SET_UP": "job.ignore('model.hooks')"})
    assert (run.state, Path("last-step").read_text()) == ("failed", "4")
    assert "job.ignore('twice')" in run.reason


@pytest.mark.parametrize(("then", "state"), [("", "completed"), ("signal.raise_signal(signal.SIGTERM)", "failed")])
def test_weights_that_are_not_finite_push_out_no_checkpoint(here, then, state):
    spoil = f"if job.step == 2: model.bias.data.fill_(float('inf')); {then}"
    run = ddpjobs.run(here.script(TRAINER), checkpoint_every="1step", env={"EACH_STEP": spoil})
    assert (run.state, [checkpoint.step for checkpoint in list_checkpoints(run.folder)]) == (state, [1, 2])
    said = subprocess.run(["ddpjobs", "logs", run.dir], capture_output=True, text=True).stdout + run.reason
    assert "model.bias has NaN" in said
    assert "from step 2" in said


def test_a_break_saves_so_that_a_failure_after_it_costs_no_training(here):
    script = here.script(TRAINER)
    here.ddpjobs("run", script, "-n", 2, "--dir", "run", env={"BREAK": "1", "FAIL": ""}, code=1)
    assert latest_checkpoint(ddpjobs.Run("run").folder).step == 4
    here.ddpjobs("resume", "run", env={"EACH_STEP": "sys.exit('it trains again')"})
    assert [(rank["step"], len(rank["steps"])) for rank in here.reports(2)] == [(4, 4)] * 2


def test_no_resume_is_advised_after_a_stop_that_the_script_asked_for(here):
    done = here.ddpjobs("run", here.script(TRAINER), env={"EACH_STEP": "job.stop('converged')"})
    assert ("converged" in done.stdout, "ddpjobs resume" in done.stdout) == (True, False)
