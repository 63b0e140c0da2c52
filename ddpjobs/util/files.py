"""File helpers: size-limited reads, atomic writes, permissions, and a lock that works without `flock`."""

import errno
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeGuard

from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log

LOCK_TIMEOUT_SECONDS = 10.0
DEFAULT_MODE = 0o666
PRIVATE_MODE = 0o600


def read_bytes(path: Path, max_megabytes: int) -> bytes:
    """Reads a file that should be small. Raises UsageError if it is too large."""
    limit = max_megabytes << 20
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # A pipe or a device has no size, and may never end.
        if size <= limit and len(data := file.read(-1 if size else limit + 1)) <= limit:
            return data
    raise UsageError(f"{path} is larger than {max_megabytes} MB, the limit. Check that it is the right file.")


def read_text(path: Path, max_megabytes: int = 1) -> str:
    """Reads a UTF-8 or UTF-16 file that a user may have edited. Drops a byte order mark, and turns CRLF into LF."""
    problem = "not UTF-8 text. If the file is Latin-1 or in another encoding, save it as UTF-8."
    try:
        data = read_bytes(path, max_megabytes)
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: {problem}") from None
    if "\0" in text:
        raise UsageError(f"{path} contains NUL bytes, so it is {problem}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def mode_of(*paths: Path) -> int:
    """The mode for a file derived from `paths`: whoever cannot read one of them gets no access."""
    mode = DEFAULT_MODE
    for path in paths:
        with suppress_and_log(OSError), suppress(FileNotFoundError):
            mode &= ~_denied_bits(path.stat().st_mode)
    return mode


def _denied_bits(mode: int) -> int:
    """The rwx bits of the group and of others, for whichever of the two has no read permission."""
    return sum(0o7 << shift for shift in (0, 3) if not mode & 0o4 << shift)


def narrow_folder(folder: Path, mode: int) -> None:
    """Removes access to `folder` from whoever could not read a file with `mode`."""
    denied = _denied_bits(mode)
    with suppress_and_log(OSError):
        if denied and (present := folder.stat().st_mode) & denied:
            folder.chmod(present & ~denied)


@contextmanager
def replacing(path: Path, *, durable: bool = True, mode: int = DEFAULT_MODE) -> Iterator[Path]:
    """Yields a path to write, which atomically replaces `path` if the block succeeds.

    The new file is no more readable than `mode` or the old file.
    """
    temporary = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        temporary.touch(mode & mode_of(path))
        yield temporary
        if durable:
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        with suppress_and_log(OSError):
            temporary.unlink(missing_ok=True)


def remove_temporaries(folder: Path, pattern: str) -> None:
    """Removes the temporary files that a killed `replacing` left behind, for the names that match."""
    for temporary in folder.glob(f".{pattern}.*"):
        with suppress_and_log(OSError):
            temporary.unlink()


def is_disk_full(error: BaseException) -> TypeGuard[OSError]:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def cannot_write(folder: Path, error: OSError) -> UsageError:
    fix = "Free some space" if is_disk_full(error) else "Check the path and its permissions"
    return UsageError(f"cannot write in {folder}: {error.strerror or error}. {fix}, then retry.")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a lock for a few milliseconds' work. The lock is a directory with one uniquely named entry.

    An entry that stays for LOCK_TIMEOUT_SECONDS was left by a killed process. Its age would be quicker to read, but
    the file server's clock is not ours. Waiters remove the entry by name, so none can break a newer lock.
    Of filelock's soft locks, two never break a stale lock on NFS, and one needs hard links and leaves files behind.
    """
    hold = os.urandom(6).hex()
    seen: list[str] = []
    since = 0.0
    while not _try_lock(path, hold):
        with suppress_and_log(FileNotFoundError):
            if (holds := os.listdir(path)) != seen:
                seen, since = holds, time.monotonic()
            elif holds and time.monotonic() - since > LOCK_TIMEOUT_SECONDS:
                (path / holds[0]).rmdir()
        time.sleep(0.005)
    try:
        yield
    finally:
        with suppress_and_log(OSError):
            (path / hold).rmdir()
            path.rmdir()


def _try_lock(lock: Path, hold: str) -> bool:
    """Renaming a directory succeeds only if the target is absent or empty."""
    temporary = lock.with_name(f"{lock.name}.{hold}")
    temporary.mkdir()
    try:
        (temporary / hold).mkdir()
        temporary.rename(lock)
    except OSError as error:
        shutil.rmtree(temporary, ignore_errors=True)
        if (lock / hold).exists():  # NFS may report a failure for a call that it had to send twice.
            return True
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True
