"""What Slurm's commands print, in the forms of the releases 22.05, 24.11 and 26.05."""

import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjobs.cluster import slurm
from ddpjobs.config.gres import count_gpus
from tests.support import write

IDS = st.integers(1, 2**26).map(str)
LINE = st.text(st.characters(exclude_characters="\n"))
NAMES = st.text("abCLUSTER019_.-", min_size=1)
TYPES = st.sampled_from(["", ":a100", ":1g.5gb", ":2080", ":(null)"])
OTHERS = st.sampled_from(["nic:1", "gpumem:10G", "vgpu:3", "shard:2(0/4,2/4)", "mps:100(IDX:0)", "tmp:gpu:5"])
REASONS = st.sampled_from(["None", "Priority", "ReqNodeNotAvail, UnavailableNodes:n[1,2],gpu-a[7-8]"])
BANNER = st.sampled_from(["", "CLUSTER: other\n"])  # Wherever SLURM_CLUSTERS is set.


def answering(text):
    return mock.patch.object(slurm, "_call", return_value=text)


def record(job_id, *lines):
    return "".join([f"JobId={job_id} JobName=x GRES=gpu:9\n", *(f"   {line}\n" for line in lines), "\n"])


@given(st.dictionaries(IDS, st.tuples(st.sampled_from(["PENDING", "RUNNING"]), REASONS, LINE)), st.booleans(), BANNER)
def test_each_listed_job_is_found_by_both_its_ids_whatever_its_path_holds(listed, in_an_array, banner):
    names = {number: f"7_{number}" if in_an_array else number for number in listed}
    with answering(banner + "".join(f"{n}|{names[n]}|{'|'.join(job)}\n" for n, job in listed.items())):
        assert slurm.jobs(names.values()) == listed | {names[number]: job for number, job in listed.items()}


@pytest.mark.parametrize(
    ("states", "facts"),
    [
        ("PENDING CONFIGURING EXPEDITING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT", (1, 0, 0)),
        ("RUNNING RESIZING SIGNALING", (0, 1, 0)),
        ("BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT", (0, 0, 1)),
        ("COMPLETING STAGE_OUT STOPPED SUSPENDED SOME_NEW_STATE", (0, 0, 0)),
    ],
)
def test_a_job_is_over_only_in_a_state_that_is_known_to_be_final(states, facts):
    jobs = [slurm.QueuedJob(state, "", "") for state in states.split()]
    assert {(job.is_waiting, job.is_running, job.is_over) for job in jobs} == {facts}


@given(st.integers(0, 400 * 86400), BANNER)
def test_the_time_left_is_read_in_each_of_its_lengths_and_for_the_right_task(seconds, banner):
    days, hours, minutes = seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60
    left = f"{days}-{hours:02}:{minutes:02}" if days else f"{hours}:{minutes:02}" if hours else f"{minutes}"
    with answering(f"{banner}71|9:59|N/A\n7|{left}:{seconds % 60:02}|N/A\n"):
        assert slurm.seconds_left("7") == seconds


@given(
    st.lists(st.tuples(TYPES, st.integers(1, 16)), max_size=3),
    st.lists(OTHERS, max_size=2),
    st.sampled_from([("gres:", ":{}"), ("gres/", ":{}"), ("gres/", "={}"), ("", ":{}(IDX:0,2-3)"), ("", "(CNT:{})")]),
    st.randoms(use_true_random=False),
)
def test_gpus_are_counted_in_each_spelling_and_nothing_else_is(gpus, others, spelling, random):
    prefix, amount = spelling
    entries = [f"gpu{kind}{amount.format(count)}" for kind, count in gpus] + others
    random.shuffle(entries)
    assert count_gpus(",".join(prefix + entry for entry in entries)) == (sum(count for _, count in gpus) or None)


@pytest.mark.parametrize(
    ("asked", "held", "each"),
    [
        ("gres:gpu:1", ["gpu:4(IDX:0-3)"], 1),  # --exclusive
        ("gres/gpu", ["gpu:1(IDX:3)"], 1),
        ("gres/gpu:a100", ["gpu:a100:1(IDX:3)"], 1),
        ("gres/nic:1", ["gpu:2(IDX:0,3),nic:1", "gpu:2(IDX:1-2),nic:1"], 2),
        ("", ["gpu:2(IDX:0-1)", "gpu:1(IDX:0)"], None),
        ("", [""], 0),
    ],
)
def test_a_step_has_the_gpus_asked_for_by_the_node_or_else_those_that_each_node_holds(asked, held, each):
    lines = [f"  Nodes=a,b[01,03] CPU_IDs=0,2-3 Mem=0 GRES={gres}" for gres in held] + [f"TresPerNode={asked}"]
    with answering(record(71, "TresPerNode=gres/gpu:8") + record(7, *lines)):
        assert slurm.gpus_per_node("7") == each


@pytest.mark.parametrize(("when", "preempted"), [("None", False), ("1798512156", True)])
def test_a_job_in_its_grace_time_is_known_to_be_preempted(when, preempted):
    with answering(record(7, f"PreemptEligibleTime=1798512107 PreemptTime={when}")):
        assert slurm.is_preempted("7") is preempted


@given(NAMES, st.integers(0, 4_000_001), st.none() | st.integers(1, 10**6))
def test_the_configuration_gives_the_clusters_name_and_the_lower_limit_of_an_array(name, size, tasks):
    scheduler = "bf_continue" + (f",max_array_tasks={tasks}" if tasks else "")
    settings = {"ClusterName": name, "MaxArraySize": size, "SchedulerParameters": scheduler}
    with answering("Configuration data as of 1\n" + "".join(f"{key:23} = {v}\n" for key, v in settings.items())):
        assert (slurm.cluster_name(), slurm.largest_array()) == (name, min(size, tasks or size))


@given(st.lists(NAMES | NAMES.map("{}*".format)), BANNER)
def test_the_partitions_are_listed_without_the_clusters_banner(names, banner):
    with answering(banner + "".join(f"{name}\n" for name in names)):
        assert slurm.partitions() == names


@given(st.lists(LINE.filter(lambda name: "ours" not in name)), st.sampled_from(["7.0", "7_3.12", None]))
def test_only_the_step_with_our_name_is_signalled(others, ours):
    steps = [f"7.{100 + number}|{name}\n" for number, name in enumerate(others)] + [f"{ours}|ours\n"] * bool(ours)
    with answering("".join(steps)) as call:
        assert slurm.signal_step("7", "ours", 15) is bool(ours)
    assert call.call_args_list[1:] == [mock.call("scancel", "--signal=15", ours)] * bool(ours)


@given(st.text("\n |:=,()_-0123456789gpu") | st.text())
def test_an_answer_that_makes_no_sense_tells_nothing(answer):
    with answering(answer):
        assert "x" not in slurm.jobs(["x"]) or "x|" in answer
        assert (slurm.cluster_name(), slurm.largest_array()) == (None, 1001)
        assert (slurm.gpus_per_node("7"), slurm.is_preempted("7"), slurm.seconds_left("x")) == (None, False, None)
    assert count_gpus(answer) is None or "gpu" in answer


def test_slurm_is_asked_without_the_users_filters_and_on_the_cluster_that_sbatch_uses(monkeypatch):
    write("bin/sinfo", '#!/bin/sh\necho "$SLURM_CLUSTERS$SINFO_PARTITION$SQUEUE_USERS$SCANCEL_NAME"').chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"))
    for name in ("SBATCH_CLUSTERS", "SINFO_PARTITION", "SQUEUE_USERS", "SCANCEL_NAME"):
        monkeypatch.setenv(name, name.lower())
    assert slurm.partitions() == ["sbatch_clusters"]
