"""Runs a checking process, and ends it if it falls silent."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ddpjobs.store.doctor_records import MARK, Records
from ddpjobs.util.durations import format_duration
from ddpjobs.util.process import describe_exit, die_with_parent, is_readable

_GRACE_SECONDS = 10.0


class ProbeOutput(NamedTuple):
    records: Records
    trouble: str
    """Empty if the process ended well."""


def module(name: str, *args: str) -> list[str]:
    return [sys.executable, "-u", "-P", "-m", f"ddpjobs.{name}", *args]


def listen_to(
    command: Sequence[str], env: Mapping[str, str], timeout: float, echo: Callable[[str], None] = lambda line: None
) -> ProbeOutput:
    """`timeout` is the longest wait for the next record."""
    try:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: die_with_parent(signal.SIGTERM),
        )
    except OSError as error:
        return ProbeOutput(Records([]), f"cannot start {command[0]}: {error.strerror}")
    assert process.stdout
    lines: list[str] = []
    unfinished, end, output = b"", time.monotonic() + timeout, process.stdout.fileno()
    try:
        while (left := end - time.monotonic()) > 0:
            has_ended = process.poll() is not None
            if chunk := os.read(output, 1 << 16) if is_readable(output, 0 if has_ended else min(left, 0.2)) else b"":
                *whole, unfinished = (unfinished + chunk).split(b"\n")
                for line in (raw.decode(errors="replace") for raw in whole if raw):
                    lines.append(line)
                    echo(line)
                    end = time.monotonic() + timeout if MARK in line else end
            elif has_ended:
                break
            else:
                time.sleep(0.01)
        code = process.poll()
    finally:
        _end(process)
        process.stdout.close()
    records = Records([*lines, unfinished.decode(errors="replace")])
    if code is None:
        return ProbeOutput(records, f"nothing happened for {format_duration(timeout)}")
    return ProbeOutput(records, (records.last_words() or f"it {describe_exit(code)}") if code else "")


def _end(process: subprocess.Popen[bytes]) -> None:
    """srun and mpiexec answer SIGTERM by ending their tasks. A process inside a driver may outlast SIGKILL."""
    for ask in (process.terminate, process.kill):
        ask()
        try:
            process.wait(_GRACE_SECONDS)
            return
        except subprocess.TimeoutExpired:
            continue
