"""Scripts that are drawn from ordinary habits, and stopped at any step, on real ranks."""

import json
import shutil

import pytest

from tests import habits


def resumed(here, ranks, scripts, stops):
    shutil.copy(habits.__file__, here.folder)
    saves = "--checkpoint-every", "1step", "--keep-checkpoints", 999
    here.ddpjobs("run", "habits.py", "-n", ranks, *saves, "--", json.dumps(scripts), stops)
    return [script for rank in here.reports(ranks) for script in rank]


@pytest.mark.parametrize(("ranks", "scripts", "stops"), [(1, 8, 3), (2, 5, 2), (3, 3, 2)])
def test_a_script_with_any_habits_resumes_exactly(here, ranks, scripts, stops):
    for script in resumed(here, ranks, habits.drawn(ranks, scripts), stops):
        assert isinstance(script["unbroken"], list), script
        assert script["wrong"] == {}, script["habits"]


def test_a_habit_that_could_not_be_resumed_is_refused_by_the_first_step(here):
    cycle, islice, hidden, by_next, *_ = resumed(here, 2, [[name] for name in habits.REFUSED], 0)
    assert cycle["unbroken"].startswith("refused at step 1: the position of the iterator <drawn>.again")
    assert "job.ignore('<drawn>.again')" in cycle["unbroken"]
    assert islice["unbroken"].startswith("refused at step 0: islice()")
    assert hidden["unbroken"].startswith("refused at step 1: cannot save the weights that an optimizer (SGD)")
    assert by_next["unbroken"].startswith("refused at step 1: the position of the iterator <drawn>.ours")
