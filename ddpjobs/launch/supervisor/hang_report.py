"""Finds, from the stacks of a job that hangs, which rank is most likely the cause, and at which line."""

import linecache
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddpjobs.store.control_files import Stacks
from ddpjobs.util.durations import format_duration
from ddpjobs.util.faulthandler_dumps import Stack, main_stack
from ddpjobs.util.resources import is_library
from ddpjobs.util.text import listed_numbers

# A stack that ends in one of these is waiting for another rank.
_COLLECTIVES = re.compile(
    r"/torch/(distributed/|nn/parallel/|autograd/(graph|__init__)\.py)"
    r"|/ddpjobs/(rank/runtime/(mpi|control_plane)|observe/torch/(patches|timers|wrapping|workers))\.py"
)
# These wait in C, for MPI or for a GPU that may be in a collective, and so leave no frame.
_WAITING_CALL = re.compile(r"\b(MPI|comm)\.|\.(item|cpu|tolist)\(\)|synchronize\(")
_MACHINERY = re.compile(
    r"/ddpjobs/(observe/torch/(patches|timers|wrapping|workers)|rank/(__main__|main|script/run_script))\.py$"
    r"|^<frozen runpy"
)
_MODULE_CALLS = ("_call_impl", "_wrapped_call_impl")
_SHOWN_GROUPS = 8
_STUCK = {
    "stopped": "the process is stopped",
    "disk-sleep": "the process is stuck in the kernel, probably on a disk or in a driver",
}


@dataclass(frozen=True)
class _Group:
    stack: Stack
    """Empty for ranks that gave none."""
    ranks: list[int]

    @property
    def suspicion(self) -> tuple[int, int]:
        """Lowest for the likely cause: ranks that cannot answer, then ranks that wait for no other, then the fewest."""
        return 0 if not self.stack else 2 if self.waits else 1, len(self.ranks)

    @property
    def waits(self) -> bool:
        file, line, _ = self.stack[-1]
        return bool(_COLLECTIVES.search(file) or _WAITING_CALL.search(linecache.getline(file, line)))


class Hang:
    def __init__(self, answers: Mapping[int, Stacks | None], code: Path, seconds: float) -> None:
        """`answers` has every rank. None stands for a monitor that did not answer."""
        self._answers = answers
        self._code = code
        self._seconds = seconds
        ranks = defaultdict(list)
        for rank, answer in answers.items():
            ranks[main_stack(answer.own) if answer else ()].append(rank)
        self._groups = sorted((_Group(*group) for group in ranks.items()), key=lambda group: group.suspicion)

    @property
    def node_is_lost(self) -> bool:
        """Whether some monitors answered and others did not. They answer whatever their ranks do."""
        return len({answer is None for answer in self._answers.values()}) == 2

    def reason(self) -> str:
        suspect, *others = self._groups
        fix = "If a pause this long is expected, raise hang_timeout."
        if others and suspect.stack and (suspect.waits or suspect.suspicion == others[0].suspicion):
            pair = " and ".join(f"{self._who(group)} at {self._where(group.stack)}" for group in (suspect, others[0]))
            what = f"the ranks are stuck at different lines, {pair}"
            if suspect.waits:
                what = f"the ranks wait in different collectives, {pair}"
                fix = "Every rank must call the same collectives in the same order, including job.save."
        elif not suspect.stack:
            what = f"{self._who(suspect)} gave no stack: {self._why_silent(suspect)}"
        else:
            verb = "hangs" if len(suspect.ranks) == 1 else "hang"
            what = f"{self._who(suspect)} {verb} at {self._where(suspect.stack)}"
        return f"no progress for {format_duration(self._seconds)}: {what}. {fix}"

    def report(self) -> str:
        """Each distinct stack once, the likely cause first."""
        lines = []
        for group in self._groups[:_SHOWN_GROUPS]:
            if not group.stack:
                lines.append(f"{self._who(group)} gave no stack: {self._why_silent(group)}")
                continue
            waits = ", waiting for other ranks" if group.waits else ""
            lines += [f"{self._who(group)}{waits}:", *self._listing(group.stack)]
            if group is self._groups[0] and (answer := self._answers[group.ranks[0]]):
                for child in dict.fromkeys(map(main_stack, answer.children)):
                    if worker := _in_a_workers_fetch(child):
                        lines += [f"a DataLoader worker of rank {group.ranks[0]}:", *self._listing(worker)]
        if hidden := self._groups[_SHOWN_GROUPS:]:
            lines.append(f"and {len(hidden)} more stacks, in the files rank-*.stacks.json")
        return "\n".join(lines)

    def _who(self, group: _Group) -> str:
        hosts = {answer.host for rank in group.ranks if (answer := self._answers[rank])}
        return name_ranks(group.ranks) + (f" on {hosts.pop()}" if len(hosts) == 1 else "")

    def _why_silent(self, group: _Group) -> str:
        answer = self._answers[group.ranks[0]]
        return (
            _STUCK.get(answer.status, f"the process state is {answer.status}") if answer else "the node does not answer"
        )

    def _where(self, stack: Stack) -> str:
        theirs = [frame for frame in stack if Path(frame.file).is_relative_to(self._code) or not is_library(frame.file)]
        frame = (theirs or stack)[-1]
        source = linecache.getline(frame.file, frame.line).strip()[:100]
        return f"{self._short(frame.file)}:{frame.line}" + (f" ({source})" if source else "")

    def _listing(self, stack: Stack) -> list[str]:
        lines = []
        for frame in stack:
            if not (_MACHINERY.search(frame.file) or frame.function in _MODULE_CALLS):
                lines.append(f'  File "{self._short(frame.file)}", line {frame.line}, in {frame.function}')
                if not is_library(frame.file) and (source := linecache.getline(frame.file, frame.line).strip()):
                    lines.append(f"    {source}")
        return lines

    def _short(self, file: str) -> str:
        return file.removeprefix(f"{self._code}/").rpartition("-packages/")[2]


def _in_a_workers_fetch(stack: Stack) -> Stack:
    """The frames below the worker's loop, if it is loading a batch. The others are its parent's, from the fork."""
    starts = [number for number, frame in enumerate(stack) if frame.file.endswith("/data/_utils/fetch.py")]
    return stack[starts[0] :] if starts else ()


def name_ranks(ranks: Sequence[int]) -> str:
    """As `rank 3` or `ranks 0-2, 4`."""
    spans = listed_numbers(ranks).split(",")
    listed = ", ".join(spans[:8]) + (" and more" if len(spans) > 8 else "")
    return f"ranks {listed}" if len(ranks) > 1 else f"rank {listed}"
