"""The logger for all of ddpjobs's messages. `--verbose`, or DDPJOBS_VERBOSE=1, adds the DEBUG messages."""

import contextlib
import functools
import logging
import os
import sys
from types import TracebackType

from ddpjobs.util.text import printable

VERBOSE = "DDPJOBS_VERBOSE"


class _Logger(logging.Logger):
    """Ignores `logging.disable` and `dictConfig`, with which a script would also hide why its job is stopping."""

    def isEnabledFor(self, level: int) -> bool:
        return level >= self.getEffectiveLevel()

    def handle(self, record: logging.LogRecord) -> None:
        self.callHandlers(record)


class _StderrHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time. A closed or full log must not fail a job."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "ddpjobs: debug: " if record.levelno <= logging.DEBUG else "ddpjobs: "
        with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):
            lines = map(printable, self.format(record).split("\n"))
            sys.stderr.write(prefix + "\n".join(lines) + "\n")
            sys.stderr.flush()


log = logging.getLogger("ddpjobs")
log.__class__ = _Logger
log.addHandler(_StderrHandler())
log.setLevel(logging.INFO if os.environ.get(VERBOSE, "0") in ("", "0") else logging.DEBUG)
log.propagate = False  # A script's own handlers would print each message a second time.


def set_verbose() -> None:
    """Shows DEBUG messages in this process and in every process that it starts."""
    os.environ[VERBOSE] = "1"
    log.setLevel(logging.DEBUG)


class suppress_and_log(contextlib.suppress):
    """`contextlib.suppress` that logs each swallowed error at DEBUG, once for each line and message."""

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, tb: TracebackType | None) -> bool:
        suppressed = bool(super().__exit__(kind, error, tb))
        if suppressed and kind and tb and log.isEnabledFor(logging.DEBUG):
            place = f"{tb.tb_frame.f_globals.get('__name__')}.{tb.tb_frame.f_code.co_name}, line {tb.tb_lineno}"
            _debug_once(f"{place}: ignored {kind.__name__}: {error}")
        return suppressed


@functools.lru_cache(1024)
def _debug_once(message: str) -> None:
    log.debug(message)
