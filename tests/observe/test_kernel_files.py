"""Properties of the code that reads /proc, /sys, cgroups and the kernel's reports on sockets."""

import errno
import math
import os
import shutil
import socket
import struct
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjobs.observe.system import processes, tcp_counters
from ddpjobs.observe.system.node_counters import NodeCounters
from ddpjobs.observe.system.processes import ProcessTree
from ddpjobs.observe.system.tcp_counters import TcpCounters
from ddpjobs.store.schema import PROCESSES
from ddpjobs.util import process
from ddpjobs.util.cgroups import cpu_quota, oom_counter, oom_kills

PERIOD = 100_000
counts = st.integers(0, 2**64 - 1)


def lay_out(files):
    """A folder that holds these files and no others."""
    shutil.rmtree(root := Path("root").absolute(), ignore_errors=True)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else f"{text}\n".encode())
    return root


def escaped(path):
    return str(path).replace("\\", "\\134").replace(" ", "\\040")


groups = st.sampled_from(["user.slice", "docker", "job 7", "a:b", "run\\x2dr1.scope"])


@given(st.lists(st.tuples(groups, st.none() | st.integers(1000, 9 * PERIOD)), max_size=3), st.booleans(), st.data())
def test_the_cpu_quota_is_the_least_of_the_groups_that_are_mounted(levels, is_v2, data):
    names, hidden = [name for name, _ in levels], data.draw(st.integers(0, len(levels)))
    quotas = [None, *(quota for _, quota in levels)][hidden:]
    mount = f"{escaped('/' + '/'.join(names[:hidden]))} {escaped(Path('root/the cpus').absolute())} rw shared:9"
    files = {
        "self/cgroup": f"5:cpuset:/elsewhere\n{'0:' if is_v2 else '4:cpu,cpuacct'}:/{'/'.join(names)}",
        "self/mountinfo": f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 {mount} - cgroup{'2' * is_v2} none rw,cpu",
    }
    for depth, quota in enumerate(quotas):
        folder = "/".join(["the cpus", *names[hidden : hidden + depth]])
        v1 = {f"{folder}/cpu.cfs_quota_us": quota or -1, f"{folder}/cpu.cfs_period_us": PERIOD}
        files |= {f"{folder}/cpu.max": f"{quota or 'max'} {PERIOD}"} if is_v2 else v1
    wanted = min((math.ceil(quota / PERIOD) for quota in quotas if quota), default=None)
    assert cpu_quota(lay_out(files) / "self") == wanted


@given(st.sampled_from(["self/cgroup", "self/mountinfo", "cpu.max"]), st.binary(max_size=8), st.integers(0, 30))
def test_a_damaged_cgroup_file_gives_a_usable_quota_or_none(name, noise, place):
    mount = f"2 1 0:9 / {escaped(Path('root').absolute())} rw - cgroup2 cgroup rw\n".encode()
    files = {"self/cgroup": b"0::/\n", "self/mountinfo": mount, "cpu.max": b"200000 100000\n"}
    files[name] = files[name][:place] + noise + files[name][place + len(noise) + 1 :]
    quota = cpu_quota(lay_out(files) / "self")
    assert quota is None or quota >= 1


def test_kills_for_memory_are_those_of_the_nearest_group_that_counts_them():
    files = {
        "self/cgroup": "0::/job/step/task",
        "self/mountinfo": f"2 1 0:9 / {escaped(Path('root').absolute())} rw - cgroup2 cgroup rw",
        "job/memory.events": "oom 9\noom_kill 7",
        "job/step/memory.events": "oom 3\noom_kill 2\noom_group_kill 0",
    }
    assert oom_kills(oom_counter(lay_out(files) / "self")) == 2


@pytest.mark.parametrize(("slurms", "quota", "cpus"), [("", None, None), ("8", None, 8), ("8", 2, 2), ("4(x2)", 6, 6)])
def test_a_node_has_the_fewer_of_slurms_cpus_and_its_quota(monkeypatch, slurms, quota, cpus):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", slurms)
    monkeypatch.setattr(process, "cpu_quota", lambda: quota)
    assert process.node_cpus() == cpus


@given(st.lists(st.sampled_from([b")", b"(", b" ", b"\n", b"7", b"\xff", b"R"]), max_size=15), st.integers(0, 10**6))
def test_a_process_knows_its_age_whatever_its_name(name, seconds):
    start = str(5 * os.sysconf("SC_CLK_TCK")).encode()
    root = lay_out({"stat": b"9 (%s) S %s %s 0 0\n" % (b"".join(name), b" ".join([b"1"] * 18), start)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "Path", lambda _: root / "stat")
        patch.setattr(process, "time", SimpleNamespace(CLOCK_BOOTTIME=7, clock_gettime=lambda _: 5 + seconds))
        assert process.process_age() == seconds


@given(st.tuples(counts, counts, counts) | st.sampled_from([(), (5,), ("n/a", "n/a")]))
def test_a_process_is_sampled_whatever_its_schedstat_holds(words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "_read", lambda path: " ".join(map(str, words)) * path.endswith("schedstat"))
        row = ProcessTree({os.getpid(): 0}, {})._row(psutil.Process(), 0, (0, 0))
    found = dict(zip((column.name for column in PROCESSES.columns), row, strict=True))
    wanted = [word / 1e9 for word in words[:2]] if len(words) == 3 else [math.nan] * 2
    assert [found["running_seconds"], found["queued_seconds"]] == pytest.approx(wanted, nan_ok=True)


@given(st.integers(10**6, 2**38), st.floats(0, 1), st.lists(st.floats(0, 1), max_size=5))
def test_cpu_energy_is_right_through_any_number_of_wraps(most, start, gains):
    zone, counter, used = "powercap/intel-rapl:0", int(start * most), 0
    root = lay_out({f"{zone}/name": "package-0", f"{zone}/max_energy_range_uj": most, f"{zone}/energy_uj": counter})
    node = NodeCounters("host", root)
    for gain in gains:
        used += int(gain * most)
        (root / zone / "energy_uj").write_text(f"{(counter + used) % (most + 1)}\n")
        assert next(node.sample())[1][2] == used / 1e6


@given(st.lists(st.tuples(st.sampled_from(["counts", "restarts", "is silent"]), st.integers(1, 10**9)), max_size=6))
def test_network_bytes_survive_a_card_that_vanishes_and_a_port_that_restarts_or_is_silent(events):
    port, words, moved, unread = "infiniband/mlx5_0/ports/1/counters", 10**15, 0, 0
    root = lay_out({"net/veth0/type": 1, f"{port}/port_xmit_data": words, f"{port}/port_rcv_data": 7})
    cards = {"veth0": SimpleNamespace(bytes_sent=10**12, bytes_recv=10**12)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(psutil, "net_io_counters", lambda **_: cards)
        next((node := NodeCounters("host", root)).sample())
        cards.clear()
        for event, gain in events:
            if event == "restarts" and words >= 10**15:
                words = unread = 0
            words, unread = words + gain, unread + gain
            (root / port / "port_xmit_data").write_text("N/A (no PMA)\n" if event == "is silent" else f"{words}\n")
            if event != "is silent":
                moved, unread = moved + 4 * unread, 0
            assert next(node.sample())[1][3:] == (moved, 0)


def attribute(kind, payload):
    return struct.pack("=HH", 4 + len(payload), kind) + payload + bytes(-len(payload) % 4)


def message(kind, body):
    return struct.pack("=IHHII", 16 + len(body), kind, 2, 0, 0) + body


def report(inode, sent, received, others, size):
    """An inet_diag_msg, whose tcp_info of so many bytes comes after other attributes."""
    tcp_info = (bytes(120) + struct.pack("=QQ", sent, received)).ljust(size, b"\xff")[:size]
    attributes = b"".join(attribute(*other) for other in [*others, (2, tcp_info)])
    return message(20, bytes(68) + struct.pack("=I", inode) + attributes)


def counters_from(*datagrams):
    ahead = iter(datagrams)

    class Kernel(socket.socket):
        def __init__(self, *_):
            super().__init__(socket.AF_UNIX)
            self.send, self.recv = len, lambda _: next(ahead)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "socket", Kernel)
        return list(tcp_counters._counters(socket.AF_INET))


attributes = st.lists(st.tuples(st.integers(3, 30), st.binary(max_size=9)), max_size=3)
reports = st.tuples(st.integers(1, 2**32 - 1), counts, counts, attributes, st.sampled_from([104, 136, 232, 280]))


@given(st.lists(st.lists(reports, min_size=1, max_size=3), max_size=3))
def test_socket_reports_of_any_kernel_are_read_across_datagrams(datagrams):
    answers = [b"".join(report(*one) for one in datagram) for datagram in datagrams]
    wanted = [one[:3] for datagram in datagrams for one in datagram if one[-1] >= 136]
    assert counters_from(*answers, message(3, bytes(4))) == wanted
    with pytest.raises(OSError, match="does not report"):
        counters_from(*answers, message(2, bytes(20)))


@given(reports, st.integers(16, 400))
def test_a_socket_report_that_is_cut_short_gives_its_figures_or_nothing(one, length):
    assert counters_from(report(*one)[:length], message(3, bytes(4))) in ([], [one[:3]])


def test_a_socket_that_gives_way_to_a_file_while_it_is_looked_at_ends_no_count(monkeypatch):
    ask = os.getxattr
    with socket.socket(socket.AF_UNIX) as fleeting, open(os.devnull) as file:

        def late(path, name):
            if path.endswith(f"/{fleeting.fileno()}"):
                os.dup2(file.fileno(), fleeting.fileno())
            return ask(path, name)

        monkeypatch.setattr(os, "getxattr", late)
        assert list(TcpCounters().update([os.getpid()])) == [os.getpid()]


def test_a_kernel_that_names_no_sockets_protocol_gives_no_count(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(os, "getxattr", refuse)
    with socket.socket(socket.AF_UNIX), pytest.raises(OSError, match="not supported"):
        TcpCounters().update([os.getpid()])
