"""From the stacks of a job that hangs: which rank is the odd one, and at which line."""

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

# A stack that ends in one of these is waiting for another rank.
_COLLECTIVES = re.compile(
    r"/torch/(distributed/|nn/parallel/|autograd/(graph|__init__)\.py)"
    r"|/ddpjobs/(rank/runtime/(mpi|vote_channel)|observe/torch/patches)\.py"
)
# These wait in C, for MPI or for a GPU that may be in a collective, and so leave no frame.
_WAITING_CALL = re.compile(r"\b(MPI|comm)\.|\.(item|cpu|tolist)\(\)|synchronize\(")
_MACHINERY = re.compile(r"/ddpjobs/(observe/torch/patches|rank/(__main__|main|script/run_script))\.py$|^<frozen runpy")
_MODULE_CALLS = ("_call_impl", "_wrapped_call_impl")
_SHOWN_GROUPS = 8
_STUCK = {"stopped": "it is stopped", "disk-sleep": "it is stuck in the kernel, as on a disk or in a driver"}


@dataclass(frozen=True)
class _Group:
    stack: Stack
    """Empty for ranks that gave none."""
    ranks: list[int]

    @property
    def suspicion(self) -> tuple[int, int]:
        """The least is the odd one: a rank that cannot answer, or else one that waits for no other, or else the few."""
        return 0 if not self.stack else 2 if self.waits else 1, len(self.ranks)

    @property
    def waits(self) -> bool:
        file, line, _ = self.stack[-1]
        return bool(_COLLECTIVES.search(file) or _WAITING_CALL.search(linecache.getline(file, line)))


class Hang:
    def __init__(self, answers: Mapping[int, Stacks | None], code: Path, seconds: float) -> None:
        """`answers` has every rank. None stands for a monitor that did not answer."""
        self._answers, self._code, self._seconds = answers, code, seconds
        ranks = defaultdict(list)
        for rank, answer in answers.items():
            ranks[main_stack(answer.own) if answer else ()].append(rank)
        self._groups = sorted((_Group(*group) for group in ranks.items()), key=lambda group: group.suspicion)

    @property
    def node_is_lost(self) -> bool:
        """Whether some monitors answered and others did not. They answer whatever their ranks do."""
        return len({answer is None for answer in self._answers.values()}) == 2

    def reason(self) -> str:
        odd, *others = self._groups
        remedy = "If that wait is meant to take so long, raise hang_timeout."
        if others and odd.stack and (odd.waits or odd.suspicion == others[0].suspicion):
            pair = " and ".join(f"{self._who(group)} at {self._where(group.stack)}" for group in (odd, others[0]))
            what = f"the ranks {'wait in different collectives' if odd.waits else 'stand at different lines'}, {pair}"
            remedy = "Make each such call, job.save too, on every rank and in one order." if odd.waits else remedy
        elif not odd.stack:
            what = f"{self._who(odd)} gave no stack: {self._why_silent(odd)}"
        else:
            verb = "hangs" if len(odd.ranks) == 1 else "hang"
            what = f"{self._who(odd)} {verb} at {self._where(odd.stack)}"
        return f"no progress for {format_duration(self._seconds)}: {what}. {remedy}"

    def report(self) -> str:
        """Each distinct stack once, the odd one first."""
        lines = []
        for group in self._groups[:_SHOWN_GROUPS]:
            if not group.stack:
                lines.append(f"{self._who(group)} gave no stack: {self._why_silent(group)}")
                continue
            waits = ", waiting for other ranks" * group.waits
            lines += [f"{self._who(group)}{waits}:", *self._listing(group.stack)]
            if group is self._groups[0] and (answer := self._answers[group.ranks[0]]):
                for child in dict.fromkeys(map(main_stack, answer.children)):
                    if worker := _in_a_workers_fetch(child):
                        lines += [f"a loader's worker of rank {group.ranks[0]}:", *self._listing(worker)]
        if hidden := self._groups[_SHOWN_GROUPS:]:
            lines.append(f"and {len(hidden)} more stacks, in the files rank-*.stacks.json")
        return "\n".join(lines)

    def _who(self, group: _Group) -> str:
        hosts = {answer.host for rank in group.ranks if (answer := self._answers[rank])}
        return name_ranks(group.ranks) + (f" on {hosts.pop()}" if len(hosts) == 1 else "")

    def _why_silent(self, group: _Group) -> str:
        answer = self._answers[group.ranks[0]]
        return _STUCK.get(answer.status, f"its state is {answer.status}") if answer else "the node does not answer"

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
    starts = [rank for number, rank in enumerate(ranks) if not number or ranks[number - 1] != rank - 1]
    ends = [rank for number, rank in enumerate(ranks, 1) if number == len(ranks) or ranks[number] != rank + 1]
    runs = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(runs[:8])}{' and more' * (len(runs) > 8)}"
