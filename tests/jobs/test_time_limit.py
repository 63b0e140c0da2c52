import signal

import pytest

import ddpjobs
from ddpjobs.store.control_files import read_progress
from ddpjobs.store.run_dir import RunFolder
from tests.manual import commands
from tests.support import wait_until


@pytest.mark.release
def test_it_pauses_and_then_stops_in_time_for_its_final_evaluation(here):
    """A signal stands in for the first time limit. The reserve leaves 15 seconds, and a slow machine cannot overrun."""
    swaps = {"-n 1 -t 1m": "-n 1 -c 1 -t 10m", "--on-limit stop": "--on-limit stop --reserve 9m45s"}
    run, resume, submit = commands("docs/limits.md", swaps | {"-t 1m --wait": "-t 1m --dry-run"})
    assert "--requeue" in here.run(*submit.split()).stdout
    process = here.start(*run.split(), "--whole-epochs")  # However late the resume starts, no epoch is left unfinished.
    wait_until(lambda: (progress := read_progress(RunFolder(here.folder / "run"), 0)) and progress.step > 20)
    process.send_signal(signal.SIGTERM)
    assert "held-out accuracy" not in process.communicate()[0]
    assert process.returncode == 75
    first = here.status()["step"]

    stopped = here.run(*resume.split())
    status, results = here.status(), ddpjobs.load("run")
    assert (status["state"], status["step"] % 20) == ("stopped", 0)
    assert f"stopped early after {status['step'] // 20} whole epochs" in stopped.stdout
    assert 20 < first <= status["step"] == results.steps["step"].nunique()
    assert results.metrics.query("name == 'accuracy'")["value"].iloc[-1] > 0.8
    assert {"best.pt", "final.pt"} < {path.name for path in (here.folder / "run/checkpoints").iterdir()}
