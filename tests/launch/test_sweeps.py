"""Sweeps as arrays and as packs, on the test cluster and on this machine."""

import itertools
import json
import os
import signal
import socket
import subprocess

import pytest

import ddpjobs
from ddpjobs.store.manifest import read_manifest
from tests.support import is_gone, kill, wait_until, write

ON_A_GPU = """\
import socket, subprocess, time, torch
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
act, host, gpu = options["--act"], socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"]
def take_gpu(gpu, pid):
    if "NVML_DOUBLE" in os.environ:
        open(f"{os.environ['NVML_DOUBLE']}/on-{host}-{gpu}-{pid}", "w").close()
def note(what, **facts):
    with open("notes", "a") as file:
        print(json.dumps(dict(what=what, act=act, host=host, gpu=gpu, pid=os.getpid(), **facts)), file=file)
take_gpu(5 if act == "stray" else gpu, os.getpid())
note("begins", args=sys.argv[1:], cores=sorted(os.sched_getaffinity(0)), threads=torch.get_num_threads())
print("this is", act)
if act == "litter":
    take_gpu(gpu, child := subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    note("leaves", child=child)
time.sleep(600 if act.startswith("hang") and not os.path.exists("mended") else 0.3)
note("ends")
assert act != "crash" or os.path.exists("mended")
"""

TRACKED = """\
import signal, subprocess, time, torch, ddpjobs
job = ddpjobs.init()
job.track(model=torch.nn.Linear(1, 1))
mishaps, attempt = sys.argv[2].split("+"), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
mishap, taken = [*mishaps, "none"][min(attempt, len(mishaps))], job.state.setdefault("taken", [])
for number in job.steps(range(3000)):
    taken.append(number)
    if len(taken) % 1000 == 1 and mishap != "none":
        mishap, now = "none", mishap
        if now == "warning":
            signal.raise_signal(signal.SIGUSR1)
        elif now == "limit":
            while job.time_left > 1.5:
                time.sleep(0.05)
        else:
            ours, came = signal.getsignal(signal.SIGTERM), []
            signal.signal(signal.SIGTERM, lambda *args: came.append(ours(*args)))
            (job.dir / f"waiting-{attempt}").touch()
            while not came:
                time.sleep(0.05)
            signal.signal(signal.SIGTERM, ours)
            time.sleep(2)  # A save must outlast whatever follows the signal.
assert taken == list(range(3000))
"""


FAILS_WITH_ITS_OPTION = """\
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--x")
print("got", parser.parse_args().x, os.environ.get("ONLY"))
sys.exit(3)
"""


def notes(host, what):
    lines = (host.folder / "notes").read_text().splitlines() if (host.folder / "notes").exists() else []
    return [note for note in map(json.loads, lines) if what in (note["what"], None)]


def statuses(host, sweep="sweep"):
    return json.loads(host.ddpjobs("status", sweep, "--json").stdout)


def states_of_attempts():
    return [run.results().attempts["state"].tolist() for run in ddpjobs.Sweep("sweep").runs]


def assert_one_at_a_time_on_each_gpu(host):
    turns = sorted((note for note in notes(host, None) if note["what"] != "leaves"), key=_gpu)
    for _, on_it in itertools.groupby(turns, key=_gpu):
        assert (order := [note["what"] for note in on_it]) == ["begins", "ends"] * (len(order) // 2)


def _gpu(note):
    return note["host"], note["gpu"]


def test_twelve_runs_take_turns_on_four_gpus_and_the_one_that_crashed_is_run_again_alone(login, driver):
    acts = ["litter", "crash", "stray", "a b", "x/../y", 'it\'s "$(id)" %j', "1,2", *"vwxyz"]
    grid = "act=" + ",".join(act.replace(",", "\\,") for act in acts)
    options = "--pack", "-N", 2, "--gpus-per-node", 2, "--device", "cpu", "--dir", "sweep", "--wait"
    done = login.ddpjobs("sweep", login.script(ON_A_GPU), "--grid", grid, *options, code=1, env=driver.env)

    begun, found = notes(login, "begins"), statuses(login)
    assert sorted(note["args"] for note in begun) == sorted(["--act", act] for act in acts)
    assert set(map(_gpu, begun)) == set(itertools.product(["node1", "node2"], "01"))
    assert_one_at_a_time_on_each_gpu(login)
    assert is_gone(notes(login, "leaves")[0]["child"])
    assert [status["grid"] for status in found] == [{"act": act} for act in acts]
    assert [status["state"] for status in found] == ["completed", "failed", *["completed"] * 10]
    assert len({status["job_id"] for status in found}) == 1
    assert "01-act=crash: failed: rank 0 on node" in done.stdout
    assert "11 completed, 1 failed\n" in done.stdout
    for status in found:
        (seen,) = (note for note in begun if note["act"] == status["grid"]["act"])
        (placed,), slot = status["placement"], status["slot"]
        assert (slot["host"], *slot["gpus"]) == _gpu(seen) == _gpu(placed)
        assert (slot["cores"], slot["threads"]) == (seen["cores"], seen["threads"])
        assert [uuid[4] for uuid in placed["seen_on"]] == ["5" if seen["act"] == "stray" else seen["gpu"]]
        assert placed["ok"] == (seen["act"] != "stray")
    assert [line.split()[0] for line in done.stdout.splitlines() if "WRONG" in line] == ["sweep/02-act=stray"]
    assert "[03-act=a_b] [rank 0] this is a b\n" in login.ddpjobs("logs", found[0]["job_id"]).stdout

    write("mended")
    login.ddpjobs("resume", "sweep", "--wait", env=driver.env)
    assert [note["act"] for note in notes(login, "begins")[12:]] == ["crash"]
    assert states_of_attempts()[:3] == [["completed"], ["failed", "completed"], ["completed"]]
    assert "nothing to resume" in login.ddpjobs("resume", "sweep").stdout


def test_a_pack_pauses_at_its_limit_and_when_preempted_and_goes_on_by_itself(login):
    options = "--pack", "--slots", 2, "-p", "preemptible", "-t", "30s", "--dir", "sweep"
    login.ddpjobs("sweep", login.script(TRACKED), "--grid", "mishaps=wait+limit,wait+limit,none", *options)
    wait_until(lambda: len(list(login.folder.glob("sweep/*/waiting-0"))) == 2)
    login.run("srun", "-N", 2, "--exclusive", "true")
    login.ddpjobs("status", "sweep", "--watch")
    assert states_of_attempts() == [["paused", "paused", "completed"]] * 2 + [["completed"]]
    assert ddpjobs.load("sweep/0-mishaps=wait+limit").attempts["reason"].tolist()[:2] == [
        "Slurm preempted the job",
        "the job reached its time limit",
    ]


def test_an_array_is_split_to_fit_the_site_and_each_task_is_a_run_of_its_own(login):
    """The test cluster allows four tasks. The last of an array shares its number with the whole, and is requeued."""
    grid = "mishaps=none,none,none,warning,none"
    said = login.ddpjobs("sweep", login.script(TRACKED), "--grid", grid, "--sbatch", "hold", "--dir", "sweep").stdout
    ids = [status["job_id"] for status in statuses(login)]
    first, second = dict.fromkeys(one.partition("_")[0] for one in ids)
    assert ids == [*(f"{first}_{index}" for index in range(4)), f"{second}_0"]
    assert said.startswith(f"Submitted jobs {first}, {second}: 5 runs of train")

    login.ddpjobs("cancel", ids[0], ids[1], second)
    login.run("scontrol", "release", first)
    login.ddpjobs("status", "sweep", "--watch")
    assert sorted(path.parent.name[0] for path in login.folder.glob("sweep/*/results.h5")) == ["2", "3"]
    assert states_of_attempts() == [[], [], ["completed"], ["paused", "completed"], []]
    assert [status["job_id"] for status in statuses(login)] == ids

    assert ": 3 runs of train" in login.ddpjobs("resume", "sweep").stdout
    login.ddpjobs("cancel", "sweep")
    assert [status["state"] for status in statuses(login)] == [*["cancelled"] * 2, *["completed"] * 2, "cancelled"]
    assert login.run("squeue", "--noheader", "--name", "train").stdout == ""


def test_a_pack_that_cannot_start_says_why_and_one_that_waits_can_be_cancelled(login):
    words = "sweep", login.script(ON_A_GPU), "--grid", "act=a,b", "--pack", "--dir", "sweep"
    assert "invalid partition" in login.refusal(*words, "-p", "nope")
    login.ddpjobs(*words, "--setup", "test -e mended", "--wait", code=1)
    assert {status["reason"] for status in statuses(login)} == {"a setup line failed with code 1: test -e mended"}
    login.ddpjobs("resume", "sweep", "--sbatch", "hold")
    login.ddpjobs("cancel", "sweep/0-act=a")
    assert [status["state"] for status in statuses(login)] == ["cancelled", "pending"]
    login.ddpjobs("cancel", "sweep")
    assert login.run("squeue", "--noheader", "--name", "train").stdout == ""


def test_a_local_pack_in_an_allocation_uses_its_nodes(login):
    words = "sweep", login.script(ON_A_GPU), "--grid", "act=a,b", "--local", "--device", "cpu", "--dir", "sweep"
    login.run("salloc", "-N", 2, "--gpus-per-node", 1, "ddpjobs", *words)
    assert sorted(map(_gpu, notes(login, "begins"))) == [("node1", "0"), ("node2", "0")]


def test_a_hang_and_a_killed_supervisor_leave_the_other_runs_alone(here):
    sweep = ddpjobs.sweep(here.script(ON_A_GPU), {"act": ["hang", "hang-2", "a"]}, local=True, slots=2, wait=False)
    hanging, killed, last = sweep.runs
    try:
        wait_until(lambda: len(notes(here, "begins")) == 2)
        assert "is running" in here.ddpjobs("resume", killed.dir, code=2).stderr
        kill(read_manifest(killed.folder).holder.pid)
        assert last.wait() == "completed"
        assert [run.state for run in sweep.runs] == ["running", "failed", "completed"]
        assert is_gone(next(note["pid"] for note in notes(here, "begins") if note["act"] == "hang-2"))
        assert "a second pack would take the same" in here.ddpjobs("resume", sweep.dir, code=2).stderr
    finally:
        sweep.cancel(now=True)
    assert (hanging.state, sweep.state, hanging.grid, last.results().grid) == (
        *("cancelled", "failed"),
        *({"act": "hang"}, {"act": "a"}),
    )
    assert len(statuses(here, "runs")) == 3


def test_an_exclusive_gpu_has_one_run_at_a_time_and_none_while_a_stranger_holds_it(here, driver):
    near = max(os.sched_getaffinity(0) & set(range(32)))
    write(driver.folder / "near-3", str(1 << near))
    write(driver.folder / "mode-6", "2")
    with subprocess.Popen(["sleep", "600"]) as stranger:
        try:
            driver.give(f"on-{socket.gethostname()}-3-{stranger.pid}")
            options = "--local", "--slots", 3, "--share-gpus", "--device", "cpu", "--dir", "sweep"
            env = driver.env | {"CUDA_VISIBLE_DEVICES": "6,3", "OMP_NUM_THREADS": "64"}
            command = here.start("ddpjobs", "sweep", here.script(ON_A_GPU), "--grid", "act=a,b", *options, env=env)
            assert "1 slot instead of 3" in command.stderr.readline()
            assert f"process {stranger.pid} " in command.stderr.readline()
            assert not notes(here, None)
        finally:
            stranger.kill()
    assert command.wait() == 0
    assert_one_at_a_time_on_each_gpu(here)
    assert [(note["gpu"], near in note["cores"]) for note in notes(here, "begins")] == [("3", True)] * 2
    assert all(note["threads"] <= len(note["cores"]) for note in notes(here, "begins"))


def test_sigterm_pauses_a_local_pack_of_two_rank_runs_and_resume_goes_on(here):
    options = "--local", "--slots", 1, "-n", 2, "--dir", "sweep"
    command = here.start("ddpjobs", "sweep", here.script(TRACKED), "--grid", "mishaps=wait,none", *options)
    wait_until((here.folder / "sweep/0-mishaps=wait/waiting-0").exists)
    command.send_signal(signal.SIGTERM)
    assert command.wait() == 75
    assert statuses(here)[1]["reason"] == "the pack ended before this run got a slot"
    assert ddpjobs.resume("sweep/0-mishaps=wait").state == "completed"
    assert states_of_attempts() == [["paused", "completed"], []]


def test_what_one_run_was_resumed_with_does_not_pass_to_the_others(here):
    script = here.script(FAILS_WITH_ITS_OPTION)
    here.ddpjobs("sweep", script, "--grid", "x=1,-1e-3", "--local", "--name", "exp", "--dir", "sweep", code=1)
    here.ddpjobs("resume", "sweep/0-x=1", "--env", "ONLY=first", code=1)
    assert "0-x=1 is left out" in here.ddpjobs("resume", "sweep", code=1).stderr
    assert here.ddpjobs("logs", "sweep/1-x=-1e-3").stdout.count("got -1e-3 None") == 2
    assert [status["name"] for status in statuses(here)] == ["exp x=1", "exp x=-1e-3"]


def test_a_small_pack_takes_every_core_and_a_second_one_warns(here):
    first = ddpjobs.sweep(here.script(ON_A_GPU), {"act": "hang"}, local=True, wait=False)
    try:
        wait_until(lambda: notes(here, "begins"))
        assert notes(here, "begins")[0]["cores"] == sorted(os.sched_getaffinity(0))
        assert "another pack" in here.ddpjobs("sweep", here.script(""), "--grid", "a=1", "--local").stderr
    finally:
        first.cancel(now=True)


def test_the_names_keep_the_order_in_which_they_were_typed(here):
    words = "--grid", "a=1", "b=2", "--grid=c=3", "--local", "--dry-run"
    assert here.ddpjobs("sweep", here.script(""), *words).stdout == "0-a=1-b=2-c=3\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "the grid is empty"),
        (["--grid", "lr="], "lr has no values"),
        (["--grid", "lr"], "NAME=A,B"),
        (["--grid", "lr=1,,2"], "an empty value"),
        (["--grid", "=1"], "not a valid option name"),
        (["--grid", "lr=1", "--grid", "lr=2"], "names lr twice"),
        (["--grid", "lr=1", "b=2", "--", "--b=3"], "--b is given twice"),
        (["--grid", "lr=1", "--pack", "--slots", 3, "--gpus-per-node", 2], "3 slots of 1 rank would share 2 GPUs"),
        (["--grid", "lr=1", "--local", "--slots", 2, "--env", "CUDA_VISIBLE_DEVICES=4"], "--share-gpus"),
        (["--grid", "lr=1", "--local", "-N", 2], "only this machine"),
        (["--grid", *(f"{name}=1,2,3,4,5,6,7" for name in "abcde")], "more than 10,000 points"),
    ],
)
def test_a_wrong_sweep_is_refused_before_anything_is_written(here, words, message):
    assert message in here.refusal("sweep", here.script(""), *words)


def test_a_pack_asks_for_no_node_or_gpu_that_it_cannot_fill(here):
    options = "--pack", "-N", 4, "--gpus-per-node", "a100:8", "-c", 6, "--dry-run"
    script = here.ddpjobs("sweep", here.script(""), "--grid", "a=1,2,3", *options).stdout
    for line in ("nodes=1", "ntasks-per-node=3", "gpus-per-node=a100:3", "cpus-per-task=6"):
        assert f"#SBATCH --{line}\n" in script
    assert not (here.folder / "runs").exists()
