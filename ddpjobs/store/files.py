"""Whole-or-nothing writes and a lock, on file systems that are shared and may refuse `flock`."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeGuard

from ddpjobs.config.errors import UsageError

LOCK_PATIENCE_SECONDS = 10.0


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` if the block succeeds."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        yield draft
        if durable:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def remove_drafts(folder: Path, pattern: str) -> None:
    """Those that `replacing` had begun, for the names that match, when its process was killed."""
    for draft in folder.glob(f".{pattern}.*"):
        with suppress(OSError):
            draft.unlink()


def is_lack_of_room(error: BaseException) -> TypeGuard[OSError]:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def cannot_write(folder: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write in {folder}: {error.strerror or error}. Mend that, and try again.")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a lock made of `mkdir`, for a few milliseconds' work.

    A lock that stays the same one for LOCK_PATIENCE_SECONDS was left by a killed process, and is broken.
    Its age would be quicker to read, but the file server's clock is not ours.
    """
    seen, since = None, 0.0
    while True:
        try:
            path.mkdir()
            break
        except FileExistsError:
            with suppress(FileNotFoundError):
                stamp = path.stat().st_mtime_ns
                if stamp != seen:
                    seen, since = stamp, time.monotonic()
                elif time.monotonic() - since > LOCK_PATIENCE_SECONDS:
                    path.rmdir()
            time.sleep(0.005)
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            path.rmdir()
