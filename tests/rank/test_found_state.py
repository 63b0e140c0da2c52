"""What `job.track` saves with no name given, and what a resumed script's start-up may change."""

import subprocess
from pathlib import Path

import pytest
import torch

import ddpjobs
from tests.manual import blocks, save_files

TRAINER = """
    import signal, torch, ddpjobs
    job = ddpjobs.init()
    job.track()
    torch.manual_seed(0)
    model, rates = torch.nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=float(sys.argv[1]))
    exec(os.environ.get("SET_UP", ""))
    for epoch in job.epochs(3):
        for x in job.steps(torch.ones(2, 4)):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
            exec(os.environ.get("EACH_STEP", ""))
        if os.environ.get("BREAK") == str(epoch):
            break
    job.save("final")
    assert "FAIL" not in os.environ
    report(rates=rates, step=job.step, bias=model.bias.item())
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

    def last_words(done):
        return sorted(line.partition("]")[2] for line in done.stdout.splitlines() if "best loss" in line)

    saves = "--checkpoint-every", "7steps", "--keep-checkpoints", 99
    whole = here.ddpjobs("run", "train.py", "-n", 2, "--dir", "run", *saves, "--", "--epochs", 30, "--lr", 0.004)
    checkpoints = ddpjobs.Run("run").folder.list_checkpoints()
    last = checkpoints[-1][1]
    assert (len(changes), len(last_words(whole)), last < 600) == (3, 2, True)
    assert whole.stdout.count("will save: model, ema, optimizer, scheduler, scaler") == 1
    for _, step, path in checkpoints:  # What stays was saved with some patience gone, and a gradient half summed.
        if step > last - 20 or step % 2 == 0:
            path.unlink()
    assert last_words(here.ddpjobs("resume", "run", "--", "--epochs", 30, "--lr", 0.004)) == last_words(whole)


@pytest.mark.parametrize(
    ("env", "rates"),
    [
        ({}, [0.01] + [0.0001] * 5),
        ({"SET_UP": "job.track(model=model, optimizer=optimizer)"}, [0.01] + [0.0001] * 5),
        (
            {
                "SET_UP": "halving = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)",
                "EACH_STEP": f"halving.step(); {PAUSE}",
            },
            [0.01] + [0.0001 / 2**step for step in range(1, 6)],
        ),
    ],
    ids=["found", "named", "scheduled"],
)
def test_a_resume_with_another_rate_trains_at_that_rate(here, env, rates):
    ddpjobs.run(here.script(TRAINER), ["0.01"], dir="run", env={"EACH_STEP": PAUSE} | env)
    said = here.ddpjobs("resume", "run", "--", "0.0001").stdout
    assert "optimizer was changed from 0.01 to 0.0001" in said
    assert here.reports(1)[0]["rates"] == pytest.approx(rates)


def test_a_loader_that_is_brought_back_to_its_place_keeps_a_new_batch_size(here):
    env = {
        "SET_UP": "loader = torch.utils.data.DataLoader(range(99), int(sys.argv[2])); batches = iter(loader)",
        "EACH_STEP": f"rates[-1] = len(next(batches)); {PAUSE}",
    }
    ddpjobs.run(here.script(TRAINER), ["0.01", "2"], dir="run", env=env)
    here.ddpjobs("resume", "run", "--", "0.01", "3")
    assert here.reports(1)[0]["rates"] == [2] + [3] * 5


def test_a_change_of_weights_that_the_first_attempt_did_not_make_stays_and_is_printed(here):
    named = "job.track(model=model); model.bias.requires_grad_(False)"
    ddpjobs.run(here.script(TRAINER), ["0.01"], dir="run", env={"EACH_STEP": PAUSE, "SET_UP": named})
    said = here.ddpjobs("resume", "run", "--env", f"SET_UP={named}; model.bias.data.fill_(7)").stdout
    assert "model['bias']" in said
    assert here.reports(1)[0]["bias"] == 7


def test_new_arguments_leave_a_measured_best_alone_and_may_set_a_rate_after_track(here):
    set_up = (
        "job.track(model=model); best = model(torch.ones(4)).square().item()\n"
        "optimizer.param_groups[0]['lr'] = float(sys.argv[2])"
    )
    env = {"SET_UP": set_up, "EACH_STEP": f"best = min(best, -1.0 - (not job.step)); rates += [best]; {PAUSE}"}
    ddpjobs.run(here.script(TRAINER), ["0.01", "0.01"], dir="run", env=env)
    here.ddpjobs("resume", "run", "--", "0.01", "0.002")
    assert here.reports(1)[0]["rates"] == [0.01, -2] + [0.002, -2] * 5


def test_a_hook_of_an_earlier_epoch_is_not_lost_in_silence(here):
    env = {"EACH_STEP": f"job.step or model.bias.register_hook(lambda gradient: -gradient); {PAUSE}"}
    run = ddpjobs.run(here.script(TRAINER), ["0.01"], env=env).resume()
    assert (run.state, "job.ignore('model.hooks')" in run.reason) == ("failed", True)
    assert run.resume(env={"SET_UP": "job.ignore('model.hooks')"}).state == "completed"


def test_a_function_of_an_earlier_step_fails_the_resume_only_when_it_is_called(here):
    script = TRAINER.replace(
        "optimizer.step()", "optimizer.step(); twice = twice if job.step else lambda x: 2 * x; job.step < 5 or twice(1)"
    )
    each_step = f"print(job.step, end='', file=open('last-step', 'w'), flush=True); {PAUSE}"
    run = ddpjobs.run(here.script(script), ["0.01"], env={"EACH_STEP": each_step}).resume()
    assert (run.state, "job.ignore('twice')" in run.reason) == ("failed", True)
    assert "resuming from step 1" in here.ddpjobs("logs", run.dir).stdout
    assert Path("last-step").read_text() == "4"


def test_a_frozen_model_and_what_is_ignored_take_no_space(here):
    set_up = (
        "teacher = torch.nn.Linear(999, 999).requires_grad_(False); cache = torch.zeros(999, 999);"
        " model.backbone = torch.nn.Linear(999, 999).requires_grad_(False); job.ignore(cache, 'rates')"
    )
    env = {"SET_UP": set_up, "EACH_STEP": f"cache += 1; {PAUSE}"}
    run = ddpjobs.run(here.script(TRAINER), ["0.01"], env=env)
    assert run.folder.list_checkpoints()[-1][2].stat().st_size < 500_000
    assert run.resume().state == "completed"
    assert len(here.reports(1)[0]["rates"]) == 5
    assert torch.load(run.dir / "checkpoints/final.pt", weights_only=True)["model"].keys() >= {"backbone.weight"}


@pytest.mark.parametrize(("then", "state"), [("", "completed"), ("signal.raise_signal(signal.SIGTERM)", "failed")])
def test_weights_that_are_not_finite_push_out_no_checkpoint(here, then, state):
    spoil = f"if job.step == 2: model.bias.data.fill_(float('inf')); {then}"
    run = ddpjobs.run(here.script(TRAINER), ["0.01"], checkpoint_every="1step", env={"EACH_STEP": spoil})
    assert (run.state, [step for _, step, _ in run.folder.list_checkpoints()]) == (state, [1, 2])
    said = subprocess.run(["ddpjobs", "logs", run.dir], capture_output=True, text=True).stdout + run.reason
    assert "model.bias has NaN" in said
    assert "from step 2" in said


def test_a_break_saves_so_that_a_failure_after_it_costs_no_training(here):
    script = here.script(TRAINER)
    here.ddpjobs("run", script, "-n", 2, "--dir", "run", "--", "0.01", env={"BREAK": "1", "FAIL": ""}, code=1)
    assert ddpjobs.Run("run").folder.list_checkpoints()[-1][1] == 4
    here.ddpjobs("resume", "run", env={"EACH_STEP": "sys.exit('it trains again')"})
    assert [(rank["step"], len(rank["rates"])) for rank in here.reports(2)] == [(4, 4)] * 2


def test_no_resume_is_advised_after_a_stop_that_the_script_asked_for(here):
    done = here.ddpjobs("run", here.script(TRAINER), "--", "0.01", env={"EACH_STEP": "job.stop('converged')"})
    assert ("converged" in done.stdout, "ddpjobs resume" in done.stdout) == (True, False)
