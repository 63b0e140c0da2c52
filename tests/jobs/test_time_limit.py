import ddpjobs
from tests.manual import commands


def test_it_pauses_at_the_limit_and_then_stops_in_time_for_its_final_evaluation(here):
    """The reserves leave one rank thirty seconds and two ranks forty, with no risk that a slow machine overruns."""
    swaps = {"-n 1 -t 1m": "-n 1 -c 1 -t 10m --reserve 9m30s", "--on-limit stop": "--on-limit stop --reserve 9m20s"}
    run, resume, submit = commands("docs/limits.md", swaps | {"-t 1m --wait": "-t 1m --dry-run"})
    assert "--requeue" in here.run(*submit.split()).stdout
    paused = here.run(*run.split(), code=75)
    assert "held-out accuracy" not in paused.stdout
    first = here.status()["step"]

    stopped = here.run(*resume.split())
    status, results = here.status(), ddpjobs.load("run")
    assert (status["state"], status["step"] % 20) == ("stopped", 0)
    assert f"stopped early after {status['step'] // 20} whole epochs" in stopped.stdout
    assert 0 < first < status["step"] == results.steps["step"].nunique()
    assert results.metrics.query("name == 'accuracy'")["value"].iloc[-1] > 0.8
    assert {"best.pt", "final.pt"} < {path.name for path in (here.folder / "run/checkpoints").iterdir()}
