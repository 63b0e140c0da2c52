"""How a rank ends: its failure record, a traceback without ddpjobs's frames, and its exit code if it has no monitor."""

import ctypes
import gc
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from ddpjobs.store.control_files import Failure
from ddpjobs.util.errors import UsageError
from ddpjobs.util.faulthandler_dumps import Frame
from ddpjobs.util.log import log
from ddpjobs.util.resources import is_library

RANK_EXITED = "another rank has already finished its script"

_PACKAGE = Path(__file__).parents[2]
_TORCH_WRAPPERS = str(_PACKAGE / "observe/torch")
_FILE_CALLS = [
    str(_PACKAGE / "rank" / name)
    for name in ("script/file_calls.py", "own_checkpoints/watcher.py", "own_checkpoints/overwrite_guard.py")
]
_LOST_PEER = re.compile(
    f"Connection (closed|reset)|Broken pipe|remote process exited|Failed to recv|{RANK_EXITED}", re.IGNORECASE
)
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid \d+\) (is killed by signal: [^.]*|exited unexpectedly[^.]*)\.")
"""torch raises this from a signal handler, so at any line. Inside a save, it would pass for the save's own error."""
_INNER_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n((?: .*\n)+)(?=\S)")
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_MAX_ERROR, _MAX_FRAMES = 1500, 100


class Paused(SystemExit):
    """Exits the script, so that code after the loop does not run as if training had finished."""


def failure_of(rank: int, error: BaseException) -> Failure:
    if isinstance(error, UsageError) and (dead := _DEAD_WORKER.search(str(error))):
        error = RuntimeError(dead[0]).with_traceback(error.__traceback__)
    if isinstance(error, UsageError):
        return Failure(rank=rank, summary=str(error), kind="refusal")
    text = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0].strip()
    frames = traceback.walk_tb(error.__traceback__)
    stack = [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    line = text.partition("\n")[0][:300]
    if inner := list(_INNER_TRACEBACK.finditer(text)):  # That of a DataLoader worker, or of a process of mp.spawn.
        stack += [Frame(file, int(number), name) for file, number, name in _FRAME.findall(inner[-1][1])]
        text = text[inner[-1].end() :]
        line = f"{line.rstrip('.: ')}: " + text.partition("\n")[0][:300]
    lost_peer = isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
    return Failure(
        rank=rank,
        summary=f"exited with code 1: {_storable(line)}",
        kind="disconnected" if lost_peer else "own",
        error=_storable(text[:_MAX_ERROR]),
        stack=tuple(frame._replace(file=_storable(frame.file)) for frame in stack[-_MAX_FRAMES:]),
    )


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def exit_failure(rank: int, code: object) -> Failure | None:
    """The failure for an argument of `sys.exit`, or None if that means success."""
    if code is None or (isinstance(code, int) and code % 256 == 0):
        return None
    detail = f"{code % 256}" if isinstance(code, int) else f"1: {str(code).strip().partition(chr(10))[0][:300]}"
    return Failure(rank=rank, summary=f"exited with code {detail}")


def print_usage_error(error: UsageError) -> None:
    """Shows the message and the user's line, instead of a traceback."""
    log.error("%s%s", error, user_line(error, "\n  "))


def user_line(error: BaseException, separator: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not is_library(frame.filename)]
    return f"{separator}at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""


def user_traceback(error: BaseException) -> TracebackType | None:
    """The traceback from the script's first frame on, as plain Python would show it."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((f"{_PACKAGE}/", "<frozen")):
        frames = frames.tb_next
    kept = frames
    while kept and kept.tb_next:  # Plain Python would not show our wrappers.
        file = kept.tb_next.tb_frame.f_code.co_filename
        if file in _FILE_CALLS or (file.startswith(_TORCH_WRAPPERS) and kept.tb_next.tb_next):
            kept.tb_next = kept.tb_next.tb_next
        else:
            kept = kept.tb_next
    return frames


def on_system_exit(observe: Callable[[SystemExit, object], None]) -> None:
    """Calls `observe` with the SystemExit that ends the process and its code, before the exit handlers run.

    No hook sees that exception. But the interpreter reads its `code`, and so that attribute is watched.
    """
    (attributes,) = gc.get_referents(vars(SystemExit))  # The dictionary behind the read-only view.
    member = attributes["code"]

    def read(request: SystemExit) -> object:
        code = member.__get__(request)
        if sys._getframe().f_back is None:  # The reader is the interpreter itself.
            observe(request, code)
        return code

    def exit(code: object = None, /) -> NoReturn:
        raise SystemExit(code)  # Python 3.11's own may hand the interpreter the bare code, and make no exception.

    sys.exit = exit
    attributes["code"] = property(read, member.__set__, member.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def exit_with(code: int) -> None:
    """Sets the code from an exit handler. Python finishes shutting down, and then libc calls `_exit(code)`."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(code), None)
