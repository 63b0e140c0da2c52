import ddpjobs


def test_it_pauses_at_the_limit_and_then_stops_in_time_for_its_final_evaluation(here):
    """The reserves leave one rank thirty seconds and two ranks forty, with no risk that a slow machine overruns."""
    options = "-n", 1, "-c", 1, "-t", "10m", "--reserve", "9m30s", "--dir", "run"
    paused = here.ddpjobs("run", "time-limit", *options, "--", "--epochs", 1000, code=75)
    assert "held-out accuracy" not in paused.stdout
    first = here.status()["step"]

    options = "-n", 2, "--reserve", "9m20s", "--on-limit", "stop"
    stopped = here.ddpjobs("resume", "run", *options, "--", "--epochs", 1000, "--whole-epochs")
    status, results = here.status(), ddpjobs.load("run")
    assert (status["state"], status["step"] % 20) == ("stopped", 0)
    assert f"stopped early after {status['step'] // 20} whole epochs" in stopped.stdout
    assert 0 < first < status["step"] == results.steps["step"].nunique()
    assert results.metrics.query("name == 'accuracy'")["value"].iloc[-1] > 0.8
    assert {"best.pt", "final.pt"} < {path.name for path in (here.folder / "run/checkpoints").iterdir()}
