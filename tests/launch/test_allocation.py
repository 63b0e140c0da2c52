"""`ddpjobs run` inside an allocation that the user holds."""

import pytest

import ddpjobs
from tests.scripts import LIGHT_SCRIPT, SLEEPER
from tests.support import write


@pytest.mark.parametrize("ask", [["--ntasks-per-node=2"], ["--gres=gpu:2"]], ids=["tasks", "gpus"])
def test_run_fills_the_nodes_of_salloc_evenly(login, ask):
    login.run("salloc", "-N", 2, "-c", 2, *ask, "ddpjobs", "run", login.script(LIGHT_SCRIPT), "--device", "cpu")
    assert [rank["host"] for rank in login.reports(4)] == ["node1", "node1", "node2", "node2"]


def test_in_a_terminal_on_a_node_python_is_one_rank_and_run_takes_the_allocation(login):
    script = login.script("import ddpjobs; ddpjobs.init('alone')")
    typed = f"if [ -t 0 ]; then python {script} && ddpjobs run {script} --dir together; exit $?; fi"
    code, drawn = login.in_terminal("srun", "-N", 2, "--pty", "bash", "-c", typed)
    assert code == 0, drawn
    assert ddpjobs.load("alone").ranks["host"].tolist() == ["node1"]
    assert ddpjobs.load("together").ranks["host"].tolist() == ["node1", "node2"]


def test_cancelling_a_run_spares_the_allocation(login):
    script = login.script(SLEEPER)
    batch = write("job.sh", f"#!/bin/bash\nddpjobs run {script} --dir run\nsrun hostname >afterwards")
    job = login.start("sbatch", "--wait", "-N", 2, batch)
    login.reports(2)
    assert login.status()["state"] == "running"
    assert login.ddpjobs("cancel", "run", "--now").stdout == "run: cancelled\n"
    assert job.wait() == 0
    assert sorted((login.folder / "afterwards").read_text().split()) == ["node1", "node2"]
