"""`ddpjobs run` inside an allocation that the user holds."""

import shutil

import pytest

import ddpjobs
from tests.scripts import SLEEPER
from tests.support import write


def test_run_fills_the_nodes_of_salloc_evenly(login):
    """The tests of steps below take the ranks from the allocation's GPUs."""
    script = login.script("report(host=os.uname().nodename)")
    login.run("salloc", "-N", 2, "-c", 2, "--ntasks-per-node=2", "ddpjobs", "run", script, "--device", "cpu")
    assert [rank["host"] for rank in login.reports(4)] == ["node1", "node1", "node2", "node2"]


OWN_GPU = """
    import errno
    def can_open(device):
        try:
            open(device).close()
        except OSError as error:
            return error.errno != errno.EPERM
    e = os.environ
    allowed = "".join(gpu for gpu in "01" if can_open(f"{os.path.dirname(e['SLURM_CONF'])}/gpu{gpu}"))
    report(seat=[e["SLURMD_NODENAME"], e["LOCAL_RANK"], e["LOCAL_WORLD_SIZE"], e["CUDA_VISIBLE_DEVICES"], allowed])
"""


@pytest.mark.parametrize(
    ("pin", "seats"),
    [
        ("node", ["node1 0 2 0,1 01", "node1 1 2 0,1 01", "node2 0 1 0 0"]),
        ("rank", ["node1 0 2 0 0", "node1 1 2 0 1", "node2 0 1 0 0"]),
    ],
)
def test_with_one_gpu_for_each_task_each_rank_has_its_own_and_its_local_rank(login, pin, seats):
    options = "--device", "cpu", "--pin", pin
    login.run("salloc", "-N", 2, "-n", 3, "--gpus-per-task=1", "ddpjobs", "run", login.script(OWN_GPU), *options)
    assert [" ".join(rank["seat"]) for rank in login.reports(3)] == seats


STEPS = """
    import subprocess
    from ddpjobs.launch import request
    from ddpjobs.launch.commands import srun as steps
    def gpus_of(step):
        shown = subprocess.check_output([*step[0], "printenv", "CUDA_VISIBLE_DEVICES"], env=step[1], text=True)
        return sorted(shown.split())
    for ranks in (None, 1):
        run = request.make_request(__file__, [], queue=False, ranks=ranks, template=None, dir=None, keys={}).manifest
        print(*gpus_of(steps.ranks_step(run, "none", os.environ)))
    print(*gpus_of(steps.nodes_step(2, "pack", os.environ)))
"""


@pytest.mark.parametrize(
    ("ask", "by_default", "one_rank", "pack"),
    [
        ("--gpus=4 -c2", "0,1 0,1 0,1 0,1", "0,1", "0,1 0,1"),
        ("--gpus-per-task=1 --ntasks-per-node=2", "0,1 0,1 0,1 0,1", "0,1", "0,1 0,1"),
        ("--gres=gpu:2 -c2", "0,1 0,1 0,1 0,1", "0,1", "0,1 0,1"),
        ("--gres=gpu --exclusive", "0 0", "0", "0 0"),
    ],
)
def test_a_step_gets_the_gpus_of_its_allocation_however_they_were_asked_for(login, ask, by_default, one_rank, pack):
    done = login.run("salloc", "-N", 2, *ask.split(), "python", login.script(STEPS), env={"SRUN_OUTPUT": "elsewhere"})
    assert done.stdout.splitlines() == [by_default, one_rank, pack]


@pytest.mark.parametrize("tasks", [1, 3])
def test_fewer_or_more_tasks_than_ranks_are_refused_with_both_numbers(login, tasks):
    write("site/srun", f'#!/bin/bash\nexec {shutil.which("srun")} "${{@/%=2/={tasks}}}"').chmod(0o755)
    options = "-n", 2, "--setup", "PATH=$PWD/site:$PATH"
    done = login.run("salloc", "-N", 1, "-n", 3, "ddpjobs", "run", login.script("report()"), *options, code=1)
    assert f"2 ranks, but srun started {tasks} task" in done.stderr
    assert not list(login.folder.glob("report-*"))


def test_in_a_terminal_on_a_node_python_is_one_rank_and_run_takes_the_allocation(login):
    script = login.script("import ddpjobs; ddpjobs.init('alone')")
    typed = f"if [ -t 0 ]; then python {script} && ddpjobs run {script} --dir together; exit $?; fi"
    code, drawn = login.in_terminal("srun", "-N", 2, "--pty", "bash", "-c", typed)
    assert code == 0, drawn
    assert ddpjobs.load("alone").ranks["host"].tolist() == ["node1"]
    assert ddpjobs.load("together").ranks["host"].tolist() == ["node1", "node2"]


@pytest.mark.release
def test_cancelling_a_run_spares_the_allocation(login):
    script = login.script(SLEEPER)
    batch = write("job.sh", f"#!/bin/bash\nddpjobs run {script} --dir run\nsrun hostname >afterwards")
    job = login.start("sbatch", "--wait", "-N", 2, batch)
    login.reports(2)
    assert login.status()["state"] == "running"
    assert login.ddpjobs("cancel", "run", "--now").stdout == "run: cancelled\n"
    assert job.wait() == 0
    assert sorted((login.folder / "afterwards").read_text().split()) == ["node1", "node2"]
