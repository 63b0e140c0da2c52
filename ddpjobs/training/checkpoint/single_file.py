"""Checkpoint files: written whole or not at all, and checked before they are trusted."""

import errno
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ddpjobs.store.manifest import check_format
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import remove_drafts, replacing
from ddpjobs.util.log import suppress_and_log

OWN_KEY = "ddpjobs"
"""A checkpoint is a dict of each tracked object's state by its name, and of all the rest under this key."""
FORMAT = 2
"""That of checkpoints. Format 1 holds only what was named."""

_FOLDER_FLAG = 0x10


def write_checkpoint(folder: RunFolder, path: Path, contents: Mapping[str, Any]) -> None:
    try:
        folder.checkpoints.mkdir(exist_ok=True)
        with replacing(path) as temporary, temporary.open("wb") as file, _with_checksums():
            _save(contents, file)
    except OSError as error:
        kept = [path.name for _, _, path in folder.list_checkpoints()][-1:]
        raise UsageError(
            f"cannot save {path}: {error.strerror or error}. "
            + (f"The last checkpoint, {kept[0]}, is intact. " if kept else "")
            + "Make room there, or mend what else keeps it from being written, and go on with ddpjobs resume."
        ) from None
    with suppress_and_log(OSError):  # The new name must be on the disk before an older checkpoint is deleted.
        directory = os.open(folder.checkpoints, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _save(contents: Mapping[str, Any], file: BinaryIO) -> None:
    try:
        torch.save(dict(contents), file)
    except RuntimeError as error:  # After a write has failed, torch complains of its position in the file.
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):
            cause = cause.__context__
        raise cause or OSError(str(error).partition("\n")[0]) from None


@contextmanager
def _with_checksums() -> Iterator[None]:
    """From torch 2.6, a script can turn them off."""
    were_off = not getattr(torch.serialization, "get_crc32_options", lambda: True)()
    if were_off:
        torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        if were_off:
            torch.serialization.set_crc32_options(False)


def link_checkpoint(path: Path, link: Path) -> bool:
    """Gives it a second name, which outlasts pruning. False if the file system cannot."""
    try:
        link.unlink(missing_ok=True)
        os.link(path, link)
    except OSError:
        return False
    return True


def next_checkpoint(folder: RunFolder, step: int) -> Path:
    return folder.checkpoint(max((number for number, _, _ in folder.list_checkpoints()), default=0) + 1, step)


def prune(folder: RunFolder, keep: int) -> None:
    for _, _, path in folder.list_checkpoints()[:-keep]:
        with suppress_and_log(OSError):
            path.unlink()


def newest_whole(folder: RunFolder, warn: Callable[[str], None]) -> Path | None:
    """The checkpoint to go on from. Newer ones that are damaged are set aside, and drafts that a kill left deleted."""
    remove_drafts(folder.checkpoints, "*.pt")
    damaged: dict[Path, str] = {}
    for _, _, path in reversed(folder.list_checkpoints()):
        if damage := _damage(path):
            damaged[path] = damage
            continue
        for torn, damage in damaged.items():
            warn(f"the checkpoint {torn.name} is damaged ({damage}), so the run goes on from {path.name}.")
            with suppress_and_log(OSError):
                torn.rename(f"{torn}.damaged")
        return path
    for torn, damage in damaged.items():
        raise UsageError(
            f"the checkpoint {torn} is damaged ({damage}), and there is no whole one before it."
            " Restore it from a backup, or move the resume-*.pt files away to train from the start."
        )
    return None


def _damage(path: Path) -> str | None:
    """zipfile and torch report a failed read as a bad file. So damage counts if it stays after a read of all bytes."""
    if not _flaw(path):
        return None
    try:
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
    except OSError as error:
        raise _unreadable(path, error) from None
    return _flaw(path)


def _unreadable(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"cannot read the checkpoint {path}: {error.strerror}. It may well be intact. Resume once it can be read,"
        " or move it away to use the one before it."
    )


def _flaw(path: Path) -> str | None:
    """torch writes a CRC-32 of each record, and never reads it."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            # torch would read a record that is flagged as a folder without an error, and get rubbish.
            if archive.testzip() or any(record.external_attr & _FOLDER_FLAG for record in archive.infolist()):
                return "a checksum is wrong"
        torch._C.PyTorchFileReader(str(path))  # torch reads some header fields that zipfile does not.
        return None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        for cause in (error, error.__context__):
            # EINVAL is a seek to where a damaged header points.
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
                raise _unreadable(path, cause) from None
        return "it is cut short or overwritten"


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Its tensors are mapped from the file, so the ranks of a node share them, and what is unused is never read."""
    try:
        try:
            contents: dict[str, Any] = torch.load(path, weights_only=True, map_location="cpu", mmap=True)
        except RuntimeError:  # Some file systems map nothing.
            contents = torch.load(path, weights_only=True, map_location="cpu")
        found = contents[OWN_KEY]["format"]
    except OSError as error:
        raise _unreadable(path, error) from None
    except Exception as error:
        detail = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        raise UsageError(
            f"{path} does not load as a checkpoint of ddpjobs ({detail}). Move it away to use the one before it."
        ) from None
    check_format(found, path, FORMAT)
    return contents
