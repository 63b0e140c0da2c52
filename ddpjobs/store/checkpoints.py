"""Which checkpoints a run can resume from. This needs no torch, so the supervisor and the commands can ask too.

A back end writes a checkpoint's data, and then commits it by writing a small record, resume-N-step-S.json. A record
counts only while its data exists. A file resume-N-step-S.pt and a directory resume-N-step-S.dcp count even without a
record, because they get that name only once they are complete. So users can move, copy or delete those and ignore the
records.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ddpjobs.store.manifest import read_record, write_record
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log, suppress_and_log

SINGLE_FILE = "single-file"
SHARDED = "sharded"
SHARDED_SUFFIX = ".dcp"
FRAMEWORK_FILES = "files"
"""The directory, inside a checkpoint of Trainer or Lightning, that has the framework's own files."""
FRAMEWORK_CONTENTS = "contents.json"
_FILE_NAME = re.compile(r"resume-(\d+)-step-(\d+)\.(pt|dcp)")
_RECORD_NAME = re.compile(r"resume-(\d+)-step-\d+\.json")
_RECORDS = "resume-*-step-*.json"


@dataclass(frozen=True, order=True)
class Checkpoint:
    number: int
    """Counts the run's saves, so the newest has the highest number."""
    step: int
    path: Path
    backend: str = SINGLE_FILE

    @property
    def is_a_frameworks(self) -> bool:
        return (self.path / FRAMEWORK_FILES).is_dir()


class _CommitRecord(msgspec.Struct, kw_only=True):
    format: int = 1
    number: int
    step: int
    path: str
    """Relative to checkpoints/ if the data is in there, so that the run can be moved."""
    backend: str


class FileStamp(msgspec.Struct):
    size: int
    inode: int
    modified_ns: int


class CheckpointContents(msgspec.Struct, kw_only=True):
    """Of a checkpoint of Trainer or Lightning."""

    format: int = 1
    call: int
    """Counts the script's calls of `train` or `fit`, from 0."""
    is_finished: bool
    """Whether it is from the end of that call."""
    ranks: int
    files: dict[str, FileStamp] = {}
    links: list[str] = []
    """The files that the script also has a name for, and so may overwrite or delete."""
    is_self_contained: bool = True


def list_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """The checkpoints that the run can resume from, oldest first."""
    found = {
        checkpoint.path: checkpoint
        for path, checkpoint in _readable_records(folder).items()
        if path == _record_path(folder, checkpoint) and os.path.exists(checkpoint.path)  # A renamed record is void.
    }
    for path in folder.checkpoints.glob("resume-*"):
        if checkpoint := named_checkpoint(path):
            found.setdefault(path, checkpoint)
    return sorted(found.values())


def named_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint that a file or directory is by its name alone."""
    if not (match := _FILE_NAME.fullmatch(path.name)):
        return None
    return Checkpoint(int(match[1]), int(match[2]), path, SHARDED if path.suffix == SHARDED_SUFFIX else SINGLE_FILE)


def latest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    return max(list_checkpoints(folder), default=None)


def report_unreadable_records(folder: RunFolder, usable: Checkpoint | None) -> None:
    """Call it before a resume from `usable`. An unreadable record may hide a newer checkpoint, or the only one."""
    known = {checkpoint.number for checkpoint in list_checkpoints(folder)}
    for path in sorted(set(folder.checkpoints.glob(_RECORDS)) - _readable_records(folder).keys(), reverse=True):
        name = _RECORD_NAME.fullmatch(path.name)
        if not name or int(name[1]) in known or (usable and int(name[1]) < usable.number):
            continue
        problem = f"the record {path} is damaged, unreadable or from a newer ddpjobs, so its checkpoint cannot be used"
        if not usable:
            raise UsageError(
                f"{problem}, and the run has no intact older one. Restore the record from a backup, or move it away to"
                " train from the start."
            )
        log.warning(f"{problem}. Using {usable.path.name} instead.")


def next_number(folder: RunFolder) -> int:
    """The number for a new checkpoint. Deletes the records of lost data, which could vouch for a half-written one.

    If a record or its data's directory cannot be read, the checkpoint may be intact. So that record keeps its number.
    """
    for path, checkpoint in _readable_records(folder).items():
        with suppress_and_log(OSError):
            if checkpoint.path.name not in os.listdir(checkpoint.path.parent):
                path.unlink()
    names = (_RECORD_NAME.fullmatch(path.name) for path in folder.checkpoints.glob(_RECORDS))
    taken = [int(name[1]) for name in names if name] + [checkpoint.number for checkpoint in list_checkpoints(folder)]
    return max(taken, default=0) + 1


def commit(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Call it once all of the checkpoint's data is on disk."""
    path = checkpoint.path
    if path.is_relative_to(folder.checkpoints):
        path = path.relative_to(folder.checkpoints)
    record = _CommitRecord(number=checkpoint.number, step=checkpoint.step, path=str(path), backend=checkpoint.backend)
    write_record(_record_path(folder, checkpoint), record)
    sync_directory(folder.checkpoints)


def uncommit(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Call it before deleting the checkpoint's data."""
    _record_path(folder, checkpoint).unlink(missing_ok=True)


def verified_contents(directory: Path) -> CheckpointContents:
    """Raises if a framework's checkpoint is damaged."""
    contents = read_record(directory / FRAMEWORK_CONTENTS, CheckpointContents)
    for name, stamp in contents.files.items():
        try:
            status = (directory / name).stat()
        except FileNotFoundError:
            raise UsageError(f"{name} is missing") from None
        # In a copy of the run, the file has another inode and time, and is no longer the script's.
        is_shared = name in contents.links and (status.st_ino == stamp.inode or (directory / name).is_symlink())
        if status.st_size != stamp.size or (is_shared and status.st_mtime_ns != stamp.modified_ns):
            raise UsageError(f"{name} was truncated or overwritten")
    return contents


def sync_directory(path: Path) -> None:
    """A new checkpoint's name must be on disk before an older checkpoint is deleted."""
    with suppress_and_log(OSError):
        directory = os.open(path, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _record_path(folder: RunFolder, checkpoint: Checkpoint) -> Path:
    return folder.checkpoint(checkpoint.number, checkpoint.step).with_suffix(".json")


def _readable_records(folder: RunFolder) -> dict[Path, Checkpoint]:
    """The checkpoint that each record describes, by the record's path."""
    found = {}
    for path in folder.checkpoints.glob(_RECORDS):
        with suppress_and_log(UsageError):
            record = read_record(path, _CommitRecord)
            found[path] = Checkpoint(record.number, record.step, folder.checkpoints / record.path, record.backend)
    return found
