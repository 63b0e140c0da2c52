"""Makes the source tree and the snapshot look like one tree to the script, in which configuration is as submitted.

A script reaches the same file by two paths: the original by the working directory, and its twin by `__file__`. Where
the snapshot has a file of its own, that one is read by both. Where it has a link, the original is.
"""

import functools
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ddpjobs.cluster.env import state_folder
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.snapshot import (
    CODE,
    CONFIG,
    MAX_CONFIG_BYTES,
    MAYBE_DATA,
    SnapshotRecord,
    digest_without_secrets,
    entries_of,
    has_secrets,
    is_configuration,
    is_link_to,
    is_named_as_secret,
    is_removed,
    mark_removed,
    stamp_of,
)
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import replacing
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.process import process_age

_MAX_WARNINGS = 20
_REFRESH = "To use it as it is now: ddpjobs resume --refresh-code."


class _PathPair(NamedTuple):
    relative: str
    """The path within either tree."""
    original: str
    snapshot: str
    via_snapshot: bool
    """Whether the script named the twin."""


class ListingChanges(NamedTuple):
    more: list[os.DirEntry[str]]
    is_gone: Callable[[str], bool]


class SnapshotView:
    def __init__(
        self, folder: RunFolder, source: str | None, record: SnapshotRecord, attempt: int, since: float, *, speaks: bool
    ) -> None:
        """A change `since` that time is the job's own. The one that `speaks` says which edits the job does not see."""
        self._folder, self._source, self._record, self._attempt, self._since = folder, source, record, attempt, since
        self._code, self._warned = str(folder.code), set[str]() if speaks else None
        self._special_names = {os.path.basename(path) for path in (*record.outside, *record.withheld)}
        self._process_start = time.time() - process_age()
        self._locate_cached = functools.lru_cache(4096)(self._locate)

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(SnapshotView, speaks=False), (
            self._folder,
            self._source,
            self._record,
            self._attempt,
            self._since,
        )

    def to_read(self, path: str) -> str:
        if self._is_special_config(path) and (copy := self._special_config_copy(os.path.realpath(path))):
            return copy
        if not (pair := self._pair(path)):
            return path
        if not _is_plain_file(pair.snapshot):
            self._record_if_edited(pair)
            return path
        copied = self._record.copied.get(pair.relative)
        if copied and stamp_of(pair.original) not in (copied, None) and stamp_of(pair.snapshot) == copied:
            if self._is_jobs_output(pair):
                self._release(pair)
                self._save_copy_as_read(pair)
                return path
            self._warn_if_edited(pair.original, pair.snapshot)
        return path if pair.via_snapshot else pair.snapshot

    def before_write(self, path: str, *, keeps_contents: bool) -> None:
        """`keeps_contents`: the file is changed or appended to, and not written anew."""
        if self._is_special_config(path):
            self._release_special_config(os.path.realpath(path))
        self.prepare_parent(path)
        if not (pair := self._pair(path, to_change=True)):
            return
        if not pair.via_snapshot:
            self._release(pair)
        elif is_link_to(pair.snapshot, pair.original):
            if not keeps_contents:
                os.unlink(pair.snapshot)  # What a run writes beside its script is its own.
        elif os.lstat(pair.snapshot).st_nlink > 1:  # The runs of a sweep share it.
            with replacing(Path(pair.snapshot), durable=False) as temporary:
                shutil.copy2(pair.snapshot, temporary)

    def prepare_parent(self, path: str) -> None:
        """For something new, whose folder the script may have made by the other path."""
        if pair := self._pair(path.rstrip("/"), to_change=True):
            if pair.via_snapshot and not os.path.isdir(os.path.dirname(pair.snapshot)):
                self.fallback_for(os.path.dirname(pair.snapshot))
            elif not pair.via_snapshot and os.path.isdir(os.path.dirname(pair.snapshot)):
                os.makedirs(os.path.dirname(pair.original), exist_ok=True)

    def to_remove(self, path: str, *, is_moved: bool = False) -> str:
        """For a file or a folder that is deleted or renamed."""
        pair = self._pair(os.path.normpath(path), to_change=True) if os.path.basename(path) not in (".", "..") else None
        if not pair or pair.via_snapshot or os.path.islink(pair.snapshot) or not os.path.exists(pair.snapshot):
            return path
        if not os.path.lexists(pair.original):
            return pair.snapshot
        for entry in entries_of(Path(pair.snapshot)):
            inside = _PathPair(
                f"{pair.relative}/{entry}", f"{pair.original}/{entry}", f"{pair.snapshot}/{entry}", False
            )
            if _is_plain_file(inside.snapshot) and stamp_of(inside.snapshot) == self._record.copied.get(
                inside.relative
            ):
                self._release(inside)
            elif _is_plain_file(inside.snapshot) and is_moved:  # The script's own file goes along.
                os.makedirs(os.path.dirname(inside.original), exist_ok=True)
                shutil.move(inside.snapshot, inside.original)
        self._release(pair)
        return path

    def after_removal(self, path: str) -> None:
        """It is gone by the other path too."""
        if not (pair := self._pair(path.rstrip("/"), to_change=True)) or os.path.basename(pair.relative) in (".", ".."):
            return
        self._locate_cached.cache_clear()
        if pair.via_snapshot:
            if os.path.lexists(pair.original):
                mark_removed(self._folder, pair.original)
        elif is_link_to(pair.snapshot, pair.original):
            os.unlink(pair.snapshot)
        elif not os.path.lexists(pair.original):
            shutil.rmtree(pair.snapshot)

    def to_stat(self, path: str) -> str:
        """The twin, for an original that the script has deleted by that path."""
        pair = self._pair(path.rstrip("/"))
        return pair.snapshot if pair and not pair.via_snapshot and is_removed(self._folder, pair.original) else path

    def listing_changes(self, folder: str) -> ListingChanges | None:
        """For a listing, so that it shows what the script has done by the other path."""
        if not (pair := self._pair(os.path.join(folder, "."))):
            return None
        source, code = os.path.dirname(pair.original), os.path.dirname(pair.snapshot)
        if pair.via_snapshot:
            names = (
                set(os.listdir(source)) - set(os.listdir(code))
                if os.stat(source).st_ctime >= self._process_start
                else ()
            )
            for name in names:
                if Path(name).suffix not in CODE and not self._folder.path.is_relative_to(f"{source}/{name}"):
                    self.fallback_for(f"{code}/{name}")
            return None
        with os.scandir(code) as entries:
            own = [entry for entry in entries if entry.name != "__pycache__" and not entry.is_symlink()]
        own = [
            entry
            for entry in own
            if not os.path.lexists(original := f"{source}/{entry.name}") or is_removed(self._folder, original)
        ]
        return ListingChanges(own, lambda name: is_removed(self._folder, f"{source}/{name}"))

    def is_link(self, path: str) -> bool:
        """Whether it is a link that stands for the original."""
        return bool((pair := self._pair(path)) and pair.via_snapshot and is_link_to(pair.snapshot, pair.original))

    def fallback_for(self, missing: str) -> str | None:
        """For a file that has left the source tree since the snapshot, or has come to it while the job runs."""
        path = os.path.abspath(missing)
        if not (self._source and path.startswith(f"{self._code}/")):
            if self._is_special_config(path) and (name := self._record.outside.get(os.path.realpath(path))):
                return str(self._folder.snapshot_state / name)
            pair = self._pair(path)
            return (
                pair.snapshot if pair and os.path.exists(pair.snapshot) and not os.path.islink(pair.snapshot) else None
            )
        while not os.path.lexists(os.path.dirname(path)):
            path = os.path.dirname(path)
        pair = self._pair(path, to_change=True)
        if (
            pair
            and os.lstat(pair.original).st_ctime >= self._process_start
            and not is_removed(self._folder, pair.original)
        ):
            with suppress_and_log(FileExistsError):
                os.symlink(pair.original, pair.snapshot)
            return missing
        return None

    def original_of(self, folder: str) -> str | None:
        """For a folder of the snapshot."""
        pair = self._pair(os.path.join(folder, "."))
        return os.path.dirname(pair.original) if pair and pair.via_snapshot else None

    def _pair(self, path: str, *, to_change: bool = False) -> _PathPair | None:
        """A folder of the snapshot may since have become a link. A change through that would hit the original."""
        folder, name = os.path.split(path)
        locate = self._locate if to_change else self._locate_cached
        if not self._source or not name or not (place := locate(os.path.join(os.getcwd(), folder))):
            return None
        relative = os.path.join(place[0], name)
        return _PathPair(relative, os.path.join(self._source, relative), os.path.join(self._code, relative), place[1])

    def _locate(self, folder: str) -> tuple[str, bool] | None:
        """A folder's path within either tree, and whether it is the snapshot's. None unless both trees may have it."""
        as_spelled = [] if ".." in folder.split("/") else [folder]  # Its links may lead out of the tree.
        for path in map(Path, (*as_spelled, os.path.realpath(folder))):
            via_snapshot = path.is_relative_to(self._code)
            root = self._code if via_snapshot else self._source or ""
            if via_snapshot or (path.is_relative_to(root) and not path.is_relative_to(self._folder.path)):
                relative = "".join(f"{part}/" for part in path.relative_to(root).parts)
                snapshot = os.path.join(self._code, relative).rstrip("/")
                if os.path.realpath(snapshot) == snapshot:
                    return relative, via_snapshot
        return None

    def _is_jobs_output(self, pair: _PathPair) -> bool:
        """JSON or text that is no configuration, and that this job, one that it waited for, or an earlier run wrote."""
        path = Path(pair.relative)
        if path.suffix not in MAYBE_DATA or is_configuration(path) or pair.relative in self._record.named:
            return False
        return os.stat(pair.original).st_ctime >= self._since or _written_marker(pair.original).exists()

    def _release(self, pair: _PathPair) -> None:
        """The original counts from now on. What was submitted is kept beside the record."""
        if _is_plain_file(pair.snapshot):
            with suppress_and_log(OSError):
                (kept := self._folder.snapshot_state / "replaced" / pair.relative).parent.mkdir(
                    parents=True, exist_ok=True
                )
                os.link(pair.snapshot, kept, follow_symlinks=False)
            with suppress_and_log(OSError):
                (mark := _written_marker(pair.original)).parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        elif os.path.lexists(pair.snapshot) or not os.path.isdir(os.path.dirname(pair.snapshot)):
            return
        os.symlink(pair.original, temporary := f"{pair.snapshot}.{os.urandom(6).hex()}")
        os.replace(temporary, pair.snapshot)

    def _record_if_edited(self, pair: _PathPair) -> None:
        """For what was taken for data, and has changed between the submission and the attempt."""
        if (
            os.path.splitext(pair.relative)[1] in CONFIG
            and self._warned is not None
            and len(self._warned) < _MAX_WARNINGS
        ):
            status, path = os.stat(pair.original), Path(pair.original)
            is_edited = self._record.taken < status.st_mtime < self._since and status.st_size <= MAX_CONFIG_BYTES
            if is_edited and pair.original not in self._warned and not (is_named_as_secret(path) or has_secrets(path)):
                self._warned.add(pair.original)
                log.warning(
                    f"{path} has changed since the run was submitted. It counts as data, so the job reads it as it is."
                )
                self._save_copy_as_read(pair)

    def _save_copy_as_read(self, pair: _PathPair) -> None:
        (copy := self._folder.attempt_logs(self._attempt) / "read" / pair.relative).parent.mkdir(0o700, True, True)
        with replacing(copy, durable=False) as temporary:
            shutil.copy2(pair.original, temporary)

    def _is_special_config(self, path: str) -> bool:
        """Whether it may be a named configuration outside the tree, or one that was not copied for its secrets."""
        return bool(self._special_names) and (os.path.basename(path) in self._special_names or os.path.islink(path))

    def _special_config_copy(self, original: str) -> str | None:
        if self._released_marker(original).exists():
            return None
        if name := self._record.outside.get(original):
            self._warn_if_edited(original, copy := str(self._folder.snapshot_state / name))
            return copy
        if (digest := self._record.withheld.get(original)) and digest != digest_without_secrets(Path(original)):
            raise UsageError(
                f"{original} has changed since the run was submitted, and the run has no copy of it, for it holds"
                f" secrets. {_REFRESH}"
            )
        return None

    def _release_special_config(self, original: str) -> None:
        if original in self._record.outside or original in self._record.withheld:
            self._released_marker(original).touch()

    def _released_marker(self, original: str) -> Path:
        return self._folder.snapshot_state / f"written-{_written_marker(original).name}"

    def _warn_if_edited(self, original: str, copy: str) -> None:
        if self._warned is not None and original not in self._warned:
            self._warned.add(original)
            with suppress_and_log(OSError):
                if Path(original).read_bytes() != Path(copy).read_bytes():
                    log.warning(f"{original} has changed since the run was submitted. The job reads {copy}. {_REFRESH}")


def outside_snapshots(top: str, found: Iterable[object]) -> Iterator[object]:
    """Of what a search under `top` has found, what is in no run's code/, where each file of the tree is once more."""
    inside = set(_snapshots_around(top + "/"))
    return (path for path in found if inside.issuperset(_snapshots_around(os.fsdecode(path))))  # type: ignore[arg-type]


def _snapshots_around(path: str) -> Iterator[str]:
    start = 0
    while (start := f"/{path}".find("/code/", start) + 1) > 0:
        if os.path.isfile(os.path.join(run := path[: start - 1], "run.json")) and os.path.isdir(f"{run}logs"):
            yield os.path.abspath(run)


def _is_plain_file(path: str) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode)
    except OSError:
        return False


def _written_marker(original: str) -> Path:
    """It says to the user's later runs that scripts write this file, so a change of it is no edit."""
    return state_folder() / "written" / hashlib.sha256(os.fsencode(original)).hexdigest()[:32]
