"""Reads the logs of a run, also while they grow."""

import os
from collections.abc import Container, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ddpjobs.store.control_files import Failures
from ddpjobs.store.manifest import read_manifest
from ddpjobs.store.run_dir import RunFolder

MAX_LINE_BYTES = 1 << 20
"""Output that goes on for longer without a line break is shown in pieces."""


class LogLine(NamedTuple):
    attempt: int | None
    rank: int | None
    """Both are None in the launcher's log."""
    text: str


def labelled(line: LogLine) -> str:
    if line.rank is None:
        return f"[launcher] {line.text}"
    return f"[rank {line.rank}{f', attempt {line.attempt}' if line.attempt else ''}] {line.text}"


class Tail:
    """Follows one file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.unfinished = b""

    def new_lines(self, *, to_the_end: bool = False) -> Iterator[str]:
        try:
            file = self._path.open("rb")
        except OSError:
            return
        with file:
            end = os.fstat(file.fileno()).st_size  # A rank may write faster than anyone reads.
            file.seek(self._offset)
            while self._offset < end and (chunk := file.read(MAX_LINE_BYTES)):
                self._offset += len(chunk)
                *lines, rest = (self.unfinished + chunk).split(b"\n")
                self.unfinished = rest[rest.rfind(b"\r", 0, -1) + 1 :]
                if len(self.unfinished) > MAX_LINE_BYTES:
                    lines, self.unfinished = [*lines, self.unfinished], b""
                yield from map(_shown, lines)
        if to_the_end and self.unfinished:
            yield _shown(self.unfinished)
            self.unfinished = b""


class LogReader:
    """Each call of `read` yields the lines that are new since the last."""

    def __init__(
        self, folder: RunFolder, ranks: Container[int] | None = None, *, launcher: bool = False, since: int = 0
    ) -> None:
        """`ranks`: whose logs to read; None is all. `launcher`: the launcher's too. `since`: the first attempt."""
        self._folder = folder
        self._ranks = ranks
        self._launcher = launcher
        self._since = since
        self._failed_first: dict[int, int] = {}
        self._tail = cache(Tail)
        self._secrets = read_manifest(folder).secrets

    def read(self, *, to_the_end: bool = False) -> Iterator[LogLine]:
        """`to_the_end` also yields a last line that has no line break yet. A rank that has failed comes first."""
        logs: list[tuple[int | None, int | None, Path]] = []
        if self._launcher:
            logs.append((None, None, self._folder.launcher_log))
        found = [log for log in self._folder.list_rank_logs() if log[0] >= self._since]
        for number in {log[0] for log in found} - self._failed_first.keys():
            if (first := Failures(self._folder, number).first) and first.kind in ("own", "refusal"):
                self._failed_first[number] = first.rank
        found.sort(key=lambda log: (log[0], log[1] != self._failed_first.get(log[0])))
        logs += [log for log in found if self._ranks is None or log[1] in self._ranks]
        for attempt, rank, path in logs:
            for text in self._tail(path).new_lines(to_the_end=to_the_end):
                yield LogLine(attempt, rank, self._secrets.in_output(text))

    def unfinished(self, attempt: int, rank: int) -> str:
        """The line that a rank is still writing, such as its own progress bar."""
        return self._secrets.in_output(_shown(self._tail(self._folder.rank_log(attempt, rank)).unfinished))


def _shown(line: bytes) -> str:
    """What a terminal would be left showing: a progress bar redraws itself after each carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
