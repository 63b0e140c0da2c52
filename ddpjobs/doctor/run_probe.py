"""Runs a probe process, collects its output, and kills it if it hangs."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ddpjobs.store.doctor_records import DEBUG_PREFIX, RECORD_PREFIX, ProbeLog
from ddpjobs.util.durations import format_duration
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.process import describe_exit, die_with_parent, is_readable

_GRACE_SECONDS = 10.0


class ProbeOutput(NamedTuple):
    records: ProbeLog
    error: str
    """Empty if the process succeeded."""


def log_probe_line(line: str) -> None:
    log.debug(f"probe: {line.removeprefix(DEBUG_PREFIX)}")


def run_probe(
    command: Sequence[str], env: Mapping[str, str], timeout: float, echo: Callable[[str], None] = log_probe_line
) -> ProbeOutput:
    """`timeout` is the longest wait for the next record. `echo` gets each line of output."""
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
        return ProbeOutput(ProbeLog([]), f"cannot start {command[0]}: {error.strerror}")
    assert process.stdout
    lines: list[str] = []
    unfinished = b""
    deadline = time.monotonic() + timeout
    output = process.stdout.fileno()
    try:
        while (left := deadline - time.monotonic()) > 0:
            has_ended = process.poll() is not None
            if chunk := os.read(output, 1 << 16) if is_readable(output, 0 if has_ended else min(left, 0.2)) else b"":
                *whole, unfinished = (unfinished + chunk).split(b"\n")
                for line in (raw.decode(errors="replace") for raw in whole if raw):
                    lines.append(line)
                    echo(line)
                    if RECORD_PREFIX in line:
                        deadline = time.monotonic() + timeout
            elif has_ended:
                break
            else:
                time.sleep(0.01)
        code = process.poll()
    finally:
        _stop(process)
        process.stdout.close()
    records = ProbeLog([*lines, unfinished.decode(errors="replace")])
    if code is None:
        return ProbeOutput(records, f"no progress for {format_duration(timeout)}")
    return ProbeOutput(records, (records.likely_error() or f"the probe {describe_exit(code)}") if code else "")


def _stop(process: subprocess.Popen[bytes]) -> None:
    """srun and mpiexec answer SIGTERM by ending their tasks. A process inside a driver may outlast SIGKILL."""
    for send_signal in (process.terminate, process.kill):
        send_signal()
        with suppress_and_log(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
