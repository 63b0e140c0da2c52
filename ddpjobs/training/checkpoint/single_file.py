"""The checkpoint back end in which rank 0 writes one file. It is verified before it counts, and before a resume."""

import errno
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ddpjobs.store import checkpoints
from ddpjobs.store.checkpoints import Checkpoint
from ddpjobs.store.manifest import check_format
from ddpjobs.store.run_dir import AFTER_LOOP, RunFolder
from ddpjobs.training.checkpoint.backend import SaveGroup
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import is_disk_full, replacing
from ddpjobs.util.log import suppress_and_log

OWN_KEY = "ddpjobs"
"""A checkpoint is a dict with each tracked object's state under its name, and all the rest under this key."""
FORMAT = 2
"""The version of a checkpoint's contents. Format 1 holds only the objects that were given names."""

THEN_RESUME = ", then run ddpjobs resume."
"""How the message of a failed save ends."""

_DIRECTORY_FLAG = 0x10


class SingleFileBackend:
    """A `CheckpointBackend`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def save(self, group: SaveGroup, number: int, step: int, contents: Callable[[], Mapping[str, Any]]) -> Checkpoint:
        return group.broadcast(lambda: self._save(number, step, contents()))

    def damage(self, group: SaveGroup, path: Path) -> str | None:
        return group.broadcast(lambda: _damage(path))

    def load(self, group: SaveGroup, path: Path) -> dict[str, Any]:
        return group.agree(lambda: read_checkpoint(path))

    def delete(self, path: Path) -> None:
        path.unlink()

    def _save(self, number: int, step: int, contents: Mapping[str, Any]) -> Checkpoint:
        checkpoint = Checkpoint(number, step, self._folder.checkpoint(number, step))
        write_checkpoint(self._folder, checkpoint.path, contents)
        with suppress_and_log(OSError):  # The file counts without its record.
            checkpoints.commit(self._folder, checkpoint)
        return checkpoint


def write_checkpoint(folder: RunFolder, path: Path, contents: Mapping[str, Any]) -> None:
    with refusing_failed_save(folder, path):
        folder.checkpoints.mkdir(exist_ok=True)
        with replacing(path) as temporary, temporary.open("wb") as file:
            torch_save(contents, file)
            drop_from_cache(file)
            if damage := _verify(temporary):
                raise OSError(f"the file was damaged when it was read back ({damage})")
    checkpoints.sync_directory(folder.checkpoints)


@contextmanager
def refusing_failed_save(folder: RunFolder, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        latest = checkpoints.latest_checkpoint(folder)
        intact = f"The last checkpoint, {latest.path.name}, is intact. " if latest else ""
        fix = "Free some space" if is_disk_full(error) else "Make sure that the directory can be written"
        raise UsageError(f"cannot save {path}: {error.strerror or error}. {intact}{fix}{THEN_RESUME}") from None


def drop_from_cache(file: BinaryIO) -> None:
    """Syncs a file that is being written, so that the next read shows what the disk has."""
    file.flush()
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def torch_save(contents: Mapping[str, Any], file: BinaryIO) -> None:
    # From torch 2.6, a script can turn off the checksums.
    checksums_were_off = not getattr(torch.serialization, "get_crc32_options", lambda: True)()
    if checksums_were_off:
        torch.serialization.set_crc32_options(True)
    try:
        with failed_write_as_os_error():
            torch.save(dict(contents), file)
    finally:
        if checksums_were_off:
            torch.serialization.set_crc32_options(False)


@contextmanager
def failed_write_as_os_error() -> Iterator[None]:
    """After a write has failed, torch.save complains of its position in the file."""
    try:
        yield
    except RuntimeError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):
            cause = cause.__context__
        raise cause or OSError(str(error).partition("\n")[0]) from None


def link_checkpoint(path: Path, link: Path) -> bool:
    """Makes hard links, which outlast pruning, to a file or to a directory's. False if the file system has none."""
    try:
        if path.is_dir():
            shutil.rmtree(link, ignore_errors=True)
            shutil.copytree(path, link, copy_function=os.link)
        else:
            link.unlink(missing_ok=True)
            os.link(path, link)
    except OSError:
        return False
    return True


def _damage(path: Path) -> str | None:
    """zipfile and torch report a failed read as a bad file. So damage counts if it stays after a read of all bytes."""
    if not _verify(path):
        return None
    try:
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
    except OSError as error:
        raise unreadable_error(path, error) from None
    return _verify(path)


def _last_resort(path: Path) -> str:
    """No older checkpoint can stand in for the end of a loop."""
    if any(one.name.startswith(AFTER_LOOP) for one in (path, path.parent)):
        return "start a new run"
    return "move it away to resume from the previous checkpoint, if the run has one"


def unreadable_error(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"cannot read the checkpoint {path}: {error.strerror}. The file may be intact. Resume when it is readable"
        f" again, or {_last_resort(path)}."
    )


def _verify(path: Path) -> str | None:
    """torch writes a CRC-32 of each record, and never reads it."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            # torch would read a record that is flagged as a directory without an error, and get rubbish.
            if archive.testzip() or any(record.external_attr & _DIRECTORY_FLAG for record in archive.infolist()):
                return "wrong checksum"
        torch._C.PyTorchFileReader(str(path))  # torch reads some header fields that zipfile does not.
        return None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        for cause in (error, error.__context__):
            # EINVAL is a seek to where a damaged header points.
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
                raise unreadable_error(path, cause) from None
        return "truncated or overwritten"


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The tensors are memory-mapped, so the ranks of a node share them, and what is unused is never read."""
    try:
        try:
            contents: dict[str, Any] = torch.load(path, weights_only=True, map_location="cpu", mmap=True)
        except RuntimeError:  # Some file systems have no mmap.
            contents = torch.load(path, weights_only=True, map_location="cpu")
        found = contents[OWN_KEY]["format"]
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOENT, errno.EINVAL):
            raise unreadable_error(path, error) from None
        detail = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        raise UsageError(
            f"cannot load the checkpoint {path} ({detail}). Restore it from a backup, or {_last_resort(path)}."
        ) from None
    check_format(found, path, FORMAT)
    return contents
