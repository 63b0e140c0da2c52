import ddpjobs


def test_it_pauses_at_the_limit_and_then_stops_in_time_for_its_final_evaluation(here):
    limit = "-t", "10m", "--reserve", "9m20s"  # Forty seconds to train, and no risk that a slow machine overruns.
    paused = here.ddpjobs("run", "time-limit", "-n", 2, *limit, "--dir", "run", "--", "--epochs", 1000, code=75)
    assert "held-out accuracy" not in paused.stdout
    first = here.status()["step"]

    stopped = here.ddpjobs("resume", "run", "--on-limit", "stop", "--", "--epochs", 1000, "--whole-epochs")
    status, results = here.status(), ddpjobs.load("run")
    assert (status["state"], status["step"] % 20) == ("stopped", 0)
    assert f"stopped early after {status['step'] // 20} whole epochs" in stopped.stdout
    assert 0 < first < status["step"] == results.steps["step"].nunique()
    assert results.metrics.query("name == 'accuracy'")["value"].iloc[-1] > 0.8
    assert {"best.pt", "final.pt"} < {path.name for path in (here.folder / "run/checkpoints").iterdir()}
