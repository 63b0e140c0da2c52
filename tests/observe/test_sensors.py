"""The sampler, in a process of its own as in a job, with the real pynvml on a double of the driver."""

import json
import logging
import math
import os
import socket
import sys
from collections import defaultdict
from types import SimpleNamespace

import pandas as pd
import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjobs.cluster import gpu_vendors
from ddpjobs.cluster.gpu_binding import granted_gpus
from ddpjobs.cluster.gpu_vendors.nvidia import Nvidia
from ddpjobs.config.settings import Settings
from ddpjobs.observe.gpu.sensors import Energy
from ddpjobs.observe.record_pipe import RecordReceiver, RecordSender
from ddpjobs.observe.system import processes
from ddpjobs.observe.system.node_counters import NodeCounters
from ddpjobs.observe.system.sampler import Sampler, Task
from ddpjobs.observe.system.tcp_counters import TcpCounters
from ddpjobs.rank.profiling.gpu_assignment import GpuAssignment, gpus_to_sample
from ddpjobs.store.schema import GPU_PROCESSES, GPUS, PROCESSES, SPANS
from ddpjobs.util.log import log
from tests.doubles.nvml import number_of, scripted_joules
from tests.support import wait_until, write


def boards(here, driver, entries, cudas_order=()):
    program = "import json, ddpjobs.cluster.gpu_vendors as vendors; library = vendors.gpu_vendor().open_library()\n"
    program += f"print(json.dumps(library.find({entries}, {cudas_order})))"
    return json.loads(here.run("python", "-c", program, env=driver.env).stdout)


class Sampling:
    def __init__(self, gpus=(), period=0.05):
        self._rows = defaultdict(list)
        self._receiver = RecordReceiver(lambda table, row: self._rows[table].append(row))
        task = Task(
            receiver=self._receiver.address,
            period=period,
            host="host",
            ranks=[(0, os.getpid(), 0)],
            gpus=gpus,
            whole_node=True,
        )
        self.stop = Sampler(task).stop

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def __getitem__(self, table):
        self._receiver.collect(wait=False, last=False)
        return pd.DataFrame(self._rows[table], columns=[column.name for column in table.columns])

    def take(self, table, more):
        wanted = len(self[table]) + more
        wait_until(lambda: len(self[table]) >= wanted)


@pytest.fixture
def gpus(here, driver, monkeypatch):
    """For a sampler's task."""
    for name, value in driver.env.items():
        monkeypatch.setenv(name, value)
    return [(*board, 0) for board in boards(here, driver, [*"01234567"]).values()]


def test_entries_are_matched_to_boards_by_number_by_uuid_and_by_mig_slice(here, driver, gpus):
    driver.give("mig-5", "lost-6")
    slice_of_5 = gpus[5][0].replace("GPU", "MIG")
    found = boards(here, driver, ["1", "GPU-3", gpus[4][0], slice_of_5, "6", "9", "GPU-", "MIG-0"])
    assert [(number_of(uuid), is_mig) for uuid, is_mig in found.values()] == [(1, 0), (3, 0), (4, 0), (5, 1)]
    (driver.folder / "libcuda.so.1").symlink_to(driver.library / "libnvidia-ml.so.1")
    assert boards(here, driver, ["0"], ["0"]) == {"0": [*gpus[7][:2]]}


def test_each_gpu_gives_what_it_can_and_a_lost_one_costs_one_warning(driver, gpus, capfd):
    driver.give("no-counter-1", "bare-2", "mig-3")
    write(driver.folder / "pids-0", f"{os.getpid()} 1")
    gpus[3] = gpus[3][0], True, 0
    with Sampling(gpus[:6]) as sampling:
        sampling.take(GPUS, 60)
        driver.give("reset-4", "lost-5")
        sampling.take(GPUS, 120)
    whole, no_counter, bare, mig, reset, lost = (samples for _, samples in sampling[GPUS].groupby("uuid"))
    for samples in (whole, no_counter, mig, reset, lost.dropna()):
        (uuid, *_), times = samples["uuid"], samples["time"]
        assert samples["energy"].iloc[-1] == pytest.approx(scripted_joules(uuid, times.min(), times.max()), rel=0.01)
    assert whole.iloc[0]["power_limit":].tolist() == [400, 90, 30 << 30, 80 << 30, 1200, 1410, 1593, 70, 4, 3]
    assert bare.loc[:, "energy":].fillna(-1).eq(-1).all(axis=None)
    assert mig["utilization"].isna().all()
    assert lost.iloc[-1][["energy", "power"]].isna().all()
    assert sampling[GPU_PROCESSES][["pid", "rank"]].drop_duplicates().values.tolist() == [[os.getpid(), 0], [1, -1]]
    (warning,) = capfd.readouterr().err.splitlines()
    assert f"{gpus[5][0]} on host (GPU is lost)" in warning


def test_old_new_odd_and_sliced_gpus_give_what_they_have_beside_a_lost_one(driver, gpus, capfd):
    driver.give("lost-0", "old-1", "new-2", "odd-3", "mig-4")
    for number in range(1, 5):
        write(driver.folder / f"pids-{number}", f"1 {os.getpid()}")
    with Sampling([*gpus[1:4], (gpus[4][0], True, 0)]) as sampling:
        sampling.take(GPUS, 8)
    old, new, odd, mig = (samples.iloc[-1] for _, samples in sampling[GPUS].groupby("uuid"))
    assert (old["memory"], new["memory"], mig["memory"]) == (31 << 30, 30 << 30, -1)
    assert (old["throttle"], new["throttle"], old["temperature"]) == (4, 4, 70)
    assert new["temperature"] == 70 or not hasattr(pynvml, "nvmlDeviceGetTemperatureV")
    assert (odd["name"], odd["sm_clock"], math.isnan(odd["memory_clock"])) == ("", 1200, True)
    seen_on = set(map(number_of, sampling[GPU_PROCESSES].query("rank == 0")["uuid"]))
    assert seen_on == {2, 3, 4} | ({1} if hasattr(pynvml, "nvmlDeviceGetComputeRunningProcesses_v2") else set())
    assert not capfd.readouterr().err


def test_with_verbose_the_sampler_says_why_a_gpus_field_is_missing(driver, gpus, monkeypatch, capfd):
    driver.give("no-counter-0")
    monkeypatch.setenv("DDPJOBS_VERBOSE", "1")
    with Sampling(gpus[:1]) as sampling:
        sampling.take(GPUS, 2)
    assert capfd.readouterr().err.count(f"TotalEnergyConsumption for {gpus[0][0]}: Not Supported") == 1


def test_with_verbose_each_missing_file_of_the_kernel_is_named(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError("refused")

    caplog.set_level(logging.DEBUG, "ddpjobs")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(TcpCounters, "update", refuse)
    monkeypatch.setattr(processes, "_read", lambda _: "")
    processes._debug_once.cache_clear()
    write("powercap/intel-rapl:0/name", "package-0")
    NodeCounters("host", tmp_path)
    tree = processes.ProcessTree({os.getppid(): 0}, {})
    tree.find_new_processes()
    assert list(tree.sample())
    assert all(name in caplog.text for name in ("RAPL", "max_energy_range_uj", "TCP", "schedstat", "task_delayacct"))


def test_a_second_vendor_needs_only_its_entry_in_the_list(monkeypatch):
    other = SimpleNamespace(count_installed=lambda: 2, visible=lambda env: tuple(env.get("OTHER_GPUS", "")))
    monkeypatch.setattr(Nvidia, "count_installed", lambda _: 0)
    monkeypatch.setattr(gpu_vendors, "VENDORS", (*gpu_vendors.VENDORS, other))
    assert granted_gpus(Settings(), {"OTHER_GPUS": "35", "CUDA_VISIBLE_DEVICES": "0"}, lambda: 0) == ("3", "5")


def test_a_pack_surveys_an_old_gpu_beside_a_lost_one(here, driver):
    driver.give("lost-0", "old-1")
    write(driver.folder / "pids-2", "7 8")
    told = here.run("python", "-m", "ddpjobs.observe.gpu.query", "0", "1", "2", env=driver.env).stdout
    assert json.loads(told) == [["1", 3, [], []], ["2", 3, [], [7, 8]]]


@given(st.lists(st.tuples(st.sampled_from(["fine", "reset", "no counter", "nothing"]), st.integers(1, 9)), min_size=1))
def test_energy_at_a_steady_power_is_right_through_resets_and_gaps(readings):
    energy, now, since = Energy(), 0, -1000
    energy.update(now, (now - since) * 300, 300)
    for how, seconds in readings:
        now += seconds
        since = now if how == "reset" and since < 0 else since
        counter = (now - since) * 300 if how in ("fine", "reset") else math.nan
        joules = energy.update(now, counter, math.nan if how == "nothing" else 300)
        assert math.isnan(joules) if how == "nothing" else joules == 300 * now


@given(st.lists(st.lists(st.sampled_from("abcd"), unique=True, min_size=1), min_size=1, max_size=5))
def test_each_gpu_has_one_sampler_and_that_can_see_it(seen):
    posts = [
        GpuAssignment(rank, "host", 1, 0, tuple((gpu, False) for gpu in gpus), gpus[0])
        for rank, gpus in enumerate(seen)
    ]
    duties = [(gpu, post.rank) for post in posts for gpu, *_ in gpus_to_sample(posts, post.rank)]
    assert sorted(gpu for gpu, _ in duties) == sorted({gpu for gpus in seen for gpu in gpus})
    assert all(gpu in seen[rank] for gpu, rank in duties)


def test_a_process_that_the_kernel_holds_is_in_state_d(here):
    """A parent waits so for its child after vfork. This one's child waits to open a pipe."""
    os.mkfifo("pipe")
    program = (
        "import os; os.posix_spawn('/bin/true', ['true'], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, 'pipe', 0, 0)])"
    )
    held = here.start(sys.executable, "-c", program)
    with Sampling() as sampling:
        wait_until(lambda: "D" in sampling[PROCESSES].query(f"pid == {held.pid}")["state"].tolist())
        sampling.take(PROCESSES, 6)
        os.close(os.open("pipe", os.O_WRONLY))
    samples = sampling[PROCESSES]
    assert samples.query(f"pid == {held.pid}").iloc[-1][["parent", "role"]].tolist() == [os.getpid(), "child"]
    assert held.pid in samples["parent"].tolist()


def test_tcp_bytes_are_counted_once_and_outlast_their_socket(here):
    traffic, pid = TcpCounters(), os.getpid()
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        heir = here.start("sleep", "60", pass_fds=[client.fileno()])
        with server.accept()[0] as served:
            before = traffic.update([pid, heir.pid])[pid]
            client.sendall(b"x" * 5000)
            served.sendall(served.recv(5000, socket.MSG_WAITALL)[:70])
            client.recv(70)
            wait_until(lambda: traffic.update([pid, heir.pid])[pid][0] >= before[0] + 5070)
            assert traffic.update([pid, heir.pid])[heir.pid] == (0, 0)
    assert traffic.update([pid])[pid] == pytest.approx((before[0] + 5070, before[1] + 5070), abs=2)


def test_rapl_counts_packages_and_memory_once_and_through_a_wrap(tmp_path):
    def count(microjoules):
        for zone, name in {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "psys"}.items():
            for file, text in {"name": name, "energy_uj": microjoules, "max_energy_range_uj": 9_999_999}.items():
                write(f"powercap/intel-rapl:{zone}/{file}", f"{text}\n")
        for way in ("xmit", "rcv"):
            write(f"infiniband/mlx5_0/ports/1/counters/port_{way}_data", f"{10**8 - microjoules}")

    assert math.isnan(next(NodeCounters("host", tmp_path).sample())[1][2])
    count(8_000_000)
    node = NodeCounters("host", tmp_path)
    assert next(node.sample())[1][2:] == (0, 0, 0)
    count(1_000_000)
    assert next(node.sample())[1][2:] == (6, 28_000_000, 28_000_000)


@given(st.text(st.characters(codec=None), max_size=20), st.sampled_from([1, 5000]))
def test_any_name_comes_through_the_pipe(name, times):
    rows = []
    receiver = RecordReceiver(lambda _, row: rows.append(row))
    RecordSender(receiver.address).add(SPANS, (name * times, 0, -1, 1.5, 0.25, 7))
    receiver.collect(wait=False, last=False)
    ((came, *rest),) = rows
    assert rest == [0, -1, 1.5, 0.25, 7]
    assert came.encode("utf-16", "surrogatepass").startswith(name.encode("utf-16", "surrogatepass"))


def test_a_child_never_waits_for_a_full_pipe(capsys):
    rows = []
    receiver = RecordReceiver(lambda _, row: rows.append(row))
    sender = RecordSender(receiver.address)
    for _ in range(1000):
        sender.add(SPANS, ("x" * 2000, 0, -1, 1.5, 0.25, 7))
    receiver.collect(wait=False, last=False)
    assert 0 < len(rows) < 1000
    assert len(capsys.readouterr().err.splitlines()) == 1
