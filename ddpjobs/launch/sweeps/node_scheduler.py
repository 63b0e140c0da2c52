"""The process that fills one node's slots. Whenever one is free, it claims the next run and starts its supervisor."""

import argparse
import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from ddpjobs.cluster.env import without_tasks
from ddpjobs.cluster.job_end import END_TIME, JobEnd
from ddpjobs.config.states import Outcome, State
from ddpjobs.launch.commands.shell import python_module
from ddpjobs.launch.exit_reason import PACK_TELLS, PACK_WARNS, Evidence, judge_unseen
from ddpjobs.launch.supervisor.main import SlotAssignment
from ddpjobs.launch.supervisor.worker_group import say
from ddpjobs.launch.sweeps.node_resources import find_node_resources, hold, survey
from ddpjobs.launch.sweeps.slots import count_slots, plan_slots
from ddpjobs.store import control_files
from ddpjobs.store.attempts import finalise
from ddpjobs.store.manifest import Slot, read_manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import PackFolder
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.process import Stopwatch, adopt_orphans
from ddpjobs.util.text import counted

POLL_SECONDS = 0.2
BUSY_GPU_SECONDS = 3.0
"""How often an exclusive GPU that has a process on it is looked at again."""
LATE_SHARE = 0.1
"""A run that begins when more of the pack's time is gone is late, and gets another start if the limit cuts it short."""
LAST_START_SHARE, LAST_START_SECONDS = 0.25, 120.0
"""No late run begins with less time left than both of these."""
CANNOT_PACK = "ddpjobs: cannot pack: "
PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

_MARK = "DDPJOBS_SLOT"
"""By this variable, what a run has left behind is known."""
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class _PackedRun(NamedTuple):
    folder: RunFolder
    supervisor: "subprocess.Popen[bytes]"
    attempt: int


class NodeScheduler:
    def __init__(self, folder: PackFolder, start: str, time_spent: Stopwatch, signals: list[int]) -> None:
        """`start` tells this start of the pack from those before a requeue. `signals` fills as they come."""
        self._signals = signals
        self._pack, self._claims, self._time = folder.read(), folder.claims(start), time_spent
        self._began, self._is_closing = time_spent.spent, False
        self._waiting = deque(map(folder.run, self._pack.runs))
        self._tenants: dict[Slot, _PackedRun] = {}
        self._busy_until: dict[Slot, float] = {}
        job_id = os.environ.get("SLURM_JOB_ID")
        self._job_end, self._next_question = JobEnd(job_id, time.monotonic) if job_id else None, 0.0
        self._slots, self._exclusive = self._plan(folder.sweep.read().size)

    def _plan(self, points: int) -> tuple[list[Slot], set[str]]:
        pack, settings = self._pack, self._pack.settings
        room = find_node_resources(settings)
        if not room.gpus and (settings.gpu_count or settings.device == "cuda"):
            raise UsageError(f"GPUs were asked for, but {room.host} shows none. Check CUDA_VISIBLE_DEVICES.")
        wanted = pack.slots or count_slots(settings, pack.ranks, len(room.gpus))
        if room.gpus and wanted and not settings.share_gpus:
            usable = sum(not gpu.is_prohibited for gpu in room.gpus)
            wanted = max(1, min(wanted, usable // pack.ranks))
        # By the whole grid, so that a run that is resumed alone keeps its threads, and so its bits.
        most = None if settings.slots else -(-points // pack.nodes)
        slots = plan_slots(room, wanted, pack.ranks, settings.cpus_per_task, most)
        if not slots:
            raise UsageError(
                f"the compute mode of the GPUs of {room.host} lets no run of {counted(pack.ranks, 'rank')} use them."
                " See nvidia-smi -q -d COMPUTE, and ask for other GPUs or fewer ranks."
            )
        tell(f"{room.host} has {counted(len(slots), 'slot')}")
        if len(slots) < (pack.slots or 0):
            warn(f"{room.host} runs {len(slots)} at once, not {pack.slots}: its GPUs' compute mode allows no more.")
        if len(slots) * pack.ranks > room.cpus:
            ranks = len(slots) * pack.ranks
            warn(f"{ranks} ranks share {counted(room.cpus, 'core')} on {room.host}, and will slow each other.")
        if "SLURM_JOB_ID" not in os.environ and not hold(slots):
            warn(
                f"another pack has some of these cores or GPUs of {room.host}, and the two will slow each other."
                " Divide the machine between them with taskset and CUDA_VISIBLE_DEVICES."
            )
        return slots, {gpu.entry for gpu in room.gpus if gpu.is_exclusive}

    def run(self, at_each_look: Callable[[], None] = lambda: None) -> None:
        adopt_orphans()
        while True:
            at_each_look()
            self._time.tick()
            while self._signals:
                number, self._is_closing = self._signals.pop(0), True
                for packed_run in self._tenants.values():
                    packed_run.supervisor.send_signal(number)
            for slot, packed_run in list(self._tenants.items()):
                if packed_run.supervisor.poll() is not None:
                    self._vacate(slot)
            for slot in self._slots:
                if slot not in self._tenants and self._has_next() and self._is_free(slot):
                    self._fill(slot)
            if not (self._tenants or self._has_next()):
                return
            time.sleep(POLL_SECONDS)

    def _has_next(self) -> bool:
        while self._waiting and not self._wants_a_slot(self._waiting[0]):
            self._waiting.popleft()
        overdue = self._time.spent >= self._pack.settings.limit_seconds
        return bool(self._waiting) and not (self._is_closing or self._signals or overdue)

    def _wants_a_slot(self, run: RunFolder) -> bool:
        with suppress_and_log(UsageError):  # It has been deleted.
            manifest = read_manifest(run)
            is_ours = manifest.pack == self._pack.id and manifest.state.active
            return is_ours and not (self._claims / run.path.name).exists()
        return False

    def _is_free(self, slot: Slot) -> bool:
        """A process that is still on an exclusive GPU, ours or a stranger's, would make the next run fail."""
        if self._exclusive.isdisjoint(slot.gpus):
            return True
        if time.monotonic() < self._busy_until.get(slot, 0.0):
            return False
        if held := next((gpu for gpu in survey(slot.gpus) if gpu.is_exclusive and gpu.pids), None):
            if slot not in self._busy_until:
                warn(
                    f"GPU {held.entry} of {slot.host} is exclusive, and process {held.pids[0]} has it. Its slot waits."
                )
            self._busy_until[slot] = time.monotonic() + BUSY_GPU_SECONDS
            return False
        self._busy_until.pop(slot, None)
        return True

    def _fill(self, slot: Slot) -> None:
        gone, left = self._time.spent - self._began, self._seconds_left()
        is_late = gone > LATE_SHARE * (gone + left)
        if is_late and left < min(LAST_START_SHARE * (gone + left), LAST_START_SECONDS):
            self._is_closing = True
        while self._has_next():
            run = self._waiting.popleft()
            with suppress_and_log(FileExistsError):  # Another node was quicker.
                (self._claims / run.path.name).mkdir(parents=True)
                self._start(run, SlotAssignment(slot=slot, spent=self._time.spent, is_late=is_late))
                return

    def _seconds_left(self) -> float:
        left = self._pack.settings.limit_seconds - self._time.spent
        if not self._job_end:
            return left
        if time.monotonic() >= self._next_question:
            self._job_end.ask_slurm()
            self._next_question = time.monotonic() + self._job_end.seconds_to_next_question()
        return min(left, self._job_end.seconds_left())

    def _start(self, run: RunFolder, turn: SlotAssignment) -> None:
        slot, seen = turn.slot, read_manifest(run)
        options = f"--parent={os.getpid()}", f"--turn={msgspec.json.encode(turn).decode()}"
        try:
            with run.launcher_log.open("ab") as log:
                supervisor = subprocess.Popen(
                    python_module("launch.supervisor", run.path, *options),
                    env=self._environment(slot),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # What a run sends to its process group reaches no other.
                    preexec_fn=lambda: os.sched_setaffinity(0, slot.cores),
                )
        except (OSError, subprocess.SubprocessError) as error:
            with suppress_and_log(OSError):
                finalise(run, seen, Outcome(State.FAILED, f"it could not be started: {error}"))
            return
        self._tenants[slot] = _PackedRun(run, supervisor, len(seen.attempts))
        tell(f"{run.path.name} begins on {slot}")

    def _environment(self, slot: Slot) -> dict[str, str]:
        env = without_tasks(os.environ) | {"CUDA_VISIBLE_DEVICES": ",".join(slot.gpus), _MARK: self._mark(slot)}
        for name in set(_THREAD_COUNTS) - self._pack.settings.env.keys():  # A shell's own were meant for a whole node.
            if name in env or name == "OMP_NUM_THREADS":
                env[name] = str(slot.threads)
        env.pop(END_TIME, None)
        if self._job_end and (left := self._job_end.seconds_left()) < math.inf:  # So that no run need ask.
            env[END_TIME] = str(int(time.time() + left))
        return env

    def _mark(self, slot: Slot) -> str:
        return f"{self._pack.id} {slot.number}"

    def _vacate(self, slot: Slot) -> None:
        run, _, attempt = self._tenants.pop(slot)
        self._sweep_up(slot)
        halt = control_files.read_halt(run, attempt)
        self._is_closing |= bool(halt and halt.cause == "limit")
        with suppress_and_log(UsageError, OSError):
            seen = read_manifest(run)
            started, never_began = seen.state is State.RUNNING, len(seen.attempts) == attempt
            if seen.state.active and (started or never_began) and not (self._is_closing or self._signals):
                evidence = Evidence.gather(run, len(seen.attempts) - 1)
                seen = finalise(run, seen, judge_unseen(evidence, started=started, slurm_state=None))
            tell(f"{run.path.name} is {seen.state}")

    def _sweep_up(self, slot: Slot) -> None:
        """Ends what the slot's last run has left behind, which would keep its GPU and its cores from the next."""
        supervisors, leftovers = {packed_run.supervisor.pid for packed_run in self._tenants.values()}, []
        for process in psutil.Process().children(recursive=True):
            with suppress_and_log(psutil.Error):
                if process.pid in supervisors:
                    continue
                if process.status() == psutil.STATUS_ZOMBIE:
                    leftovers += [process] * (process.ppid() == os.getpid())
                elif process.environ().get(_MARK) == self._mark(slot):
                    process.kill()
                    leftovers.append(process)
        psutil.wait_procs(leftovers, timeout=BUSY_GPU_SECONDS)


def tell(news: str) -> None:
    say(f"{PACK_TELLS} {news}")


def warn(message: str) -> None:
    say(f"{PACK_WARNS}{message}")


def catch_signals(caught: list[int]) -> None:
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: caught.append(number))


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=lambda text: PackFolder(Path(text)))
    parser.add_argument("start")
    parser.add_argument("spent", type=float, help="the seconds of the pack's time that are gone")
    options, caught = parser.parse_args(), list[int]()
    catch_signals(caught)
    try:
        NodeScheduler(options.folder, options.start, Stopwatch(options.spent), caught).run()
    except UsageError as error:
        say(f"{CANNOT_PACK}{error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
