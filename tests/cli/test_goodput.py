"""Goodput and restarts, in status, explain and the report, for runs whose times a test dictates."""

import json
import time

import pytest

import ddpjobs
from ddpjobs.config.states import Outcome, State
from ddpjobs.launch.status import describe
from ddpjobs.rank.pace_meter import MeanStep
from ddpjobs.store.attempts import finalise
from ddpjobs.store.control_files import Progress, write_progress
from ddpjobs.store.manifest import Fault, editing_manifest, read_manifest
from ddpjobs.store.schema import STEPS
from tests.analysis.synthetic import Made

SECOND = {"data": 0, "forward": 1, "backward": 0, "optimizer": 0, "other": 0, "network": 0}
REASON = "rank 1 on <b>node1</b> was killed by SIGKILL"


def restarted(last_state="completed"):
    """2 s of start-up, 30 steps of 1 s, a save at step 20 and 0.5 s to die. Then the same, from step 20."""
    run = Made("run").attempt(30, state="failed", **SECOND)
    run.add("events", name="save", step=20, start=run.ends[0, 19], seconds=0)
    run._now -= 100
    run.attempt(30, first=20, state=last_state, **SECOND).add("events", name="resume", step=20, start=run.starts[0, 0])
    with editing_manifest(run.folder) as manifest:
        manifest.attempts[0].reason, manifest.attempts[0].fault = REASON, Fault(kind="killed")
        manifest.attempts[1].is_restart = True
    finalise(run.folder, read_manifest(run.folder), Outcome(manifest.state))
    return run


def test_goodput_counts_each_kept_step_once_and_a_restart_costs_the_lost_steps_and_the_start():
    explanation = ddpjobs.explain(restarted().dir)
    assert explanation.goodput == pytest.approx(50 / 65)
    (restart,) = explanation.restarts
    assert (restart.attempt, restart.cause, restart.reason) == (1, "killed", REASON)
    assert restart.lost_seconds == pytest.approx(10 + 0.5 + 2)


def test_a_run_that_died_keeps_only_what_it_had_saved():
    assert ddpjobs.explain(restarted("failed").dir).goodput == pytest.approx(20 / 65)


def test_an_attempt_whose_end_was_never_seen_lasts_until_its_last_record():
    run = Made("run").attempt(8, state="running", **SECOND)
    run.add("events", name="save", step=5, start=run.ends[0, 4], seconds=0)
    assert run.results.goodput == pytest.approx(5 / 10)


def test_a_running_run_has_the_goodput_of_the_steps_that_it_has_kept_so_far(monkeypatch):
    """30 steps of 1 s, then a restart from step 20 with 10 steps of 2 s."""
    folder, progress = restarted().folder, None
    manifest = read_manifest(folder)
    manifest.state = manifest.attempts[1].state = State.RUNNING
    manifest.attempts[1].end = None
    monkeypatch.setattr(time, "time", lambda: manifest.attempts[0].start + 80)
    assert describe(folder, manifest).goodput is None
    for attempt, steps, seconds, kept in (0, range(30), 1, 30), (1, range(20, 30), 2, 40):
        mean = MeanStep(progress)
        for step in steps:
            mean.read({STEPS: [(step, 0, 0.0, seconds)]}, False)
        write_progress(folder, progress := Progress(attempt=attempt, step=30, mean_step_seconds=mean.seconds))
        assert describe(folder, manifest).goodput == pytest.approx(kept / 80)


def test_a_run_without_steps_has_no_goodput():
    assert ddpjobs.explain(Made("run").attempt(0).dir).goodput is None


def test_status_explain_and_the_report_show_the_restart_and_the_goodput(command):
    def said(*words):
        return command(*words).stdout

    run = restarted()
    for text in (said("status", "run"), said("explain", "run")):
        assert "76.9%" in text
        assert [REASON in line for line in text.splitlines() if line.startswith("Restart 1")] == [True]
    copy = run.folder.results.rename("copy.h5")
    of_folder, of_file = (json.loads(said("status", str(path), "--json"))[0] for path in ("run", copy))
    assert (of_folder["goodput"], of_folder["restarts"]) == (of_file["goodput"], of_file["restarts"])
    said("report", "run")
    page = (run.dir / "report.html").read_text()
    assert "<dt>goodput</dt><dd>76.9%</dd>" in page
    assert "<td>12.5 s</td><td>killed</td><td>rank 1 on &lt;b&gt;node1" in page
