"""Generated training scripts, resumed from random checkpoints on real ranks."""

import json
import shutil

import pytest

from tests import script_patterns
from tests.support import Host

SCRIPTS = {1: script_patterns.combine(1, 8), 2: script_patterns.combine(2, 3), 3: script_patterns.combine(3, 3)}
"""By the number of ranks that run them."""


def run_scripts(host, ranks, scripts, resumes=2):
    """Each rank's result for each script."""
    shutil.copy(script_patterns.__file__, host.folder)
    saves = "--checkpoint-every", "1step", "--keep-checkpoints", 999
    host.ddpjobs("run", "script_patterns.py", "-n", ranks, *saves, "--", json.dumps(scripts), resumes)
    return [result for rank in host.reports(ranks) for result in rank]


def assert_exact(results):
    for result in results:
        assert isinstance(result["uninterrupted"], list), result
        assert result["mismatches"] == {}, result["patterns"]


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("patterns")) as host:
        return run_scripts(host, 2, SCRIPTS[2] + [[name] for name in script_patterns.REFUSED])


def test_the_scripts_use_every_pattern():
    assert {name for scripts in SCRIPTS.values() for names in scripts for name in names} == set(
        script_patterns.PATTERNS
    )


@pytest.mark.parametrize(("ranks", "resumes"), [(1, 2), (3, 1)])
def test_scripts_resume_exactly(here, ranks, resumes):
    assert_exact(run_scripts(here, ranks, SCRIPTS[ranks], resumes))


def test_scripts_resume_exactly_on_two_ranks(on_two_ranks):
    assert_exact(result for result in on_two_ranks if result["patterns"] in SCRIPTS[2])


@pytest.mark.parametrize(
    ("pattern", "step", "subject", "fix"),
    [
        ("cycle", 1, "<generated>.again", "job.ignore('<generated>.again')"),
        ("islice around", 0, "islice()", "max_steps"),
        ("hidden weights", 1, "SGD", "job.track(model=model, optimizer=optimizer)"),
        ("job.loader by next", 1, "<generated>.ours", "job.steps(loader)"),
    ],
)
def test_a_pattern_that_cannot_be_resumed_is_refused_by_the_first_step(on_two_ranks, pattern, step, subject, fix):
    first, second = (result["uninterrupted"] for result in on_two_ranks if result["patterns"] == [pattern])
    assert first == second
    assert first.startswith(f"refused at step {step}:")
    assert subject in first
    assert fix in first
