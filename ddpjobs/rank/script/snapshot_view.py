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

_MAX_TOLD = 20
_REFRESH = "To use it as it is now: ddpjobs resume --refresh-code."


class _Pair(NamedTuple):
    inner: str
    """The path within either tree."""
    original: str
    twin: str
    by_twin: bool
    """Whether the script named the twin."""


class Corrections(NamedTuple):
    more: list[os.DirEntry[str]]
    is_gone: Callable[[str], bool]


class SnapshotView:
    def __init__(
        self, folder: RunFolder, source: str | None, record: SnapshotRecord, attempt: int, since: float, *, speaks: bool
    ) -> None:
        """A change `since` that time is the job's own. The one that `speaks` says which edits the job does not see."""
        self._folder, self._source, self._record, self._attempt, self._since = folder, source, record, attempt, since
        self._code, self._told = str(folder.code), set[str]() if speaks else None
        self._named_apart = {os.path.basename(path) for path in (*record.outside, *record.withheld)}
        self._began = time.time() - process_age()
        self._place_of = functools.lru_cache(4096)(self._find_place)

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(SnapshotView, speaks=False), (
            self._folder,
            self._source,
            self._record,
            self._attempt,
            self._since,
        )

    def to_read(self, path: str) -> str:
        if self._is_apart(path) and (copy := self._apart(os.path.realpath(path))):
            return copy
        if not (pair := self._pair(path)):
            return path
        if not _is_plain_file(pair.twin):
            self._record_if_edited(pair)
            return path
        copied = self._record.copied.get(pair.inner)
        if copied and stamp_of(pair.original) not in (copied, None) and stamp_of(pair.twin) == copied:
            if self._is_jobs_output(pair):
                self._release(pair)
                self._put_on_record(pair)
                return path
            self._tell(pair.original, pair.twin)
        return path if pair.by_twin else pair.twin

    def before_write(self, path: str, *, keeps: bool) -> None:
        """`keeps`: the file is changed or appended to, and not written anew."""
        if self._is_apart(path):
            self._release_apart(os.path.realpath(path))
        self.make_way(path)
        if not (pair := self._pair(path, to_change=True)):
            return
        if not pair.by_twin:
            self._release(pair)
        elif is_link_to(pair.twin, pair.original):
            if not keeps:
                os.unlink(pair.twin)  # What a run writes beside its script is its own.
        elif os.lstat(pair.twin).st_nlink > 1:  # The runs of a sweep share it.
            with replacing(Path(pair.twin), durable=False) as temporary:
                shutil.copy2(pair.twin, temporary)

    def make_way(self, path: str) -> None:
        """For something new, whose folder the script may have made by the other path."""
        if pair := self._pair(path.rstrip("/"), to_change=True):
            if pair.by_twin and not os.path.isdir(os.path.dirname(pair.twin)):
                self.instead_of(os.path.dirname(pair.twin))
            elif not pair.by_twin and os.path.isdir(os.path.dirname(pair.twin)):
                os.makedirs(os.path.dirname(pair.original), exist_ok=True)

    def to_remove(self, path: str, *, is_moved: bool = False) -> str:
        """For a file or a folder that is deleted or renamed."""
        pair = self._pair(os.path.normpath(path), to_change=True) if os.path.basename(path) not in (".", "..") else None
        if not pair or pair.by_twin or os.path.islink(pair.twin) or not os.path.exists(pair.twin):
            return path
        if not os.path.lexists(pair.original):
            return pair.twin
        for entry in entries_of(Path(pair.twin)):
            inside = _Pair(f"{pair.inner}/{entry}", f"{pair.original}/{entry}", f"{pair.twin}/{entry}", False)
            if _is_plain_file(inside.twin) and stamp_of(inside.twin) == self._record.copied.get(inside.inner):
                self._release(inside)
            elif _is_plain_file(inside.twin) and is_moved:  # The script's own file goes along.
                os.makedirs(os.path.dirname(inside.original), exist_ok=True)
                shutil.move(inside.twin, inside.original)
        self._release(pair)
        return path

    def after_removal(self, path: str) -> None:
        """It is gone by the other path too."""
        if not (pair := self._pair(path.rstrip("/"), to_change=True)) or os.path.basename(pair.inner) in (".", ".."):
            return
        self._place_of.cache_clear()
        if pair.by_twin:
            if os.path.lexists(pair.original):
                mark_removed(self._folder, pair.original)
        elif is_link_to(pair.twin, pair.original):
            os.unlink(pair.twin)
        elif not os.path.lexists(pair.original):
            shutil.rmtree(pair.twin)

    def to_look_at(self, path: str) -> str:
        """The twin, for an original that the script has deleted by that path."""
        pair = self._pair(path.rstrip("/"))
        return pair.twin if pair and not pair.by_twin and is_removed(self._folder, pair.original) else path

    def corrections(self, folder: str) -> Corrections | None:
        """For a listing, so that it shows what the script has done by the other path."""
        if not (pair := self._pair(os.path.join(folder, "."))):
            return None
        source, code = os.path.dirname(pair.original), os.path.dirname(pair.twin)
        if pair.by_twin:
            names = set(os.listdir(source)) - set(os.listdir(code)) if os.stat(source).st_ctime >= self._began else ()
            for name in names:
                if Path(name).suffix not in CODE and not self._folder.path.is_relative_to(f"{source}/{name}"):
                    self.instead_of(f"{code}/{name}")
            return None
        with os.scandir(code) as entries:
            own = [entry for entry in entries if entry.name != "__pycache__" and not entry.is_symlink()]
        own = [
            entry
            for entry in own
            if not os.path.lexists(original := f"{source}/{entry.name}") or is_removed(self._folder, original)
        ]
        return Corrections(own, lambda name: is_removed(self._folder, f"{source}/{name}"))

    def is_link(self, path: str) -> bool:
        """Whether it is a link that stands for the original."""
        return bool((pair := self._pair(path)) and pair.by_twin and is_link_to(pair.twin, pair.original))

    def instead_of(self, missing: str) -> str | None:
        """For a file that has left the source tree since the snapshot, or has come to it while the job runs."""
        path = os.path.abspath(missing)
        if not (self._source and path.startswith(f"{self._code}/")):
            if self._is_apart(path) and (name := self._record.outside.get(os.path.realpath(path))):
                return str(self._folder.snapshot_state / name)
            pair = self._pair(path)
            return pair.twin if pair and os.path.exists(pair.twin) and not os.path.islink(pair.twin) else None
        while not os.path.lexists(os.path.dirname(path)):
            path = os.path.dirname(path)
        pair = self._pair(path, to_change=True)
        if pair and os.lstat(pair.original).st_ctime >= self._began and not is_removed(self._folder, pair.original):
            with suppress_and_log(FileExistsError):
                os.symlink(pair.original, pair.twin)
            return missing
        return None

    def original_of(self, folder: str) -> str | None:
        """For a folder of the snapshot."""
        pair = self._pair(os.path.join(folder, "."))
        return os.path.dirname(pair.original) if pair and pair.by_twin else None

    def _pair(self, path: str, *, to_change: bool = False) -> _Pair | None:
        """A folder of the snapshot may since have become a link. A change through that would hit the original."""
        folder, name = os.path.split(path)
        place_of = self._find_place if to_change else self._place_of
        if not self._source or not name or not (place := place_of(os.path.join(os.getcwd(), folder))):
            return None
        inner = os.path.join(place[0], name)
        return _Pair(inner, os.path.join(self._source, inner), os.path.join(self._code, inner), place[1])

    def _find_place(self, folder: str) -> tuple[str, bool] | None:
        """A folder's path within either tree, and whether it is the snapshot's. None unless both trees may have it."""
        as_spelled = [] if ".." in folder.split("/") else [folder]  # Its links may lead out of the tree.
        for path in map(Path, (*as_spelled, os.path.realpath(folder))):
            by_twin = path.is_relative_to(self._code)
            root = self._code if by_twin else self._source or ""
            if by_twin or (path.is_relative_to(root) and not path.is_relative_to(self._folder.path)):
                inner = "".join(f"{part}/" for part in path.relative_to(root).parts)
                twin = os.path.join(self._code, inner).rstrip("/")
                if os.path.realpath(twin) == twin:
                    return inner, by_twin
        return None

    def _is_jobs_output(self, pair: _Pair) -> bool:
        """JSON or text that is no configuration, and that this job, one that it waited for, or an earlier run wrote."""
        path = Path(pair.inner)
        if path.suffix not in MAYBE_DATA or is_configuration(path) or pair.inner in self._record.named:
            return False
        return os.stat(pair.original).st_ctime >= self._since or _mark_of(pair.original).exists()

    def _release(self, pair: _Pair) -> None:
        """The original counts from now on. What was submitted is kept beside the record."""
        if _is_plain_file(pair.twin):
            with suppress_and_log(OSError):
                (kept := self._folder.snapshot_state / "replaced" / pair.inner).parent.mkdir(
                    parents=True, exist_ok=True
                )
                os.link(pair.twin, kept, follow_symlinks=False)
            with suppress_and_log(OSError):
                (mark := _mark_of(pair.original)).parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        elif os.path.lexists(pair.twin) or not os.path.isdir(os.path.dirname(pair.twin)):
            return
        os.symlink(pair.original, temporary := f"{pair.twin}.{os.urandom(6).hex()}")
        os.replace(temporary, pair.twin)

    def _record_if_edited(self, pair: _Pair) -> None:
        """For what was taken for data, and has changed between the submission and the attempt."""
        if os.path.splitext(pair.inner)[1] in CONFIG and self._told is not None and len(self._told) < _MAX_TOLD:
            status, path = os.stat(pair.original), Path(pair.original)
            is_edited = self._record.taken < status.st_mtime < self._since and status.st_size <= MAX_CONFIG_BYTES
            if is_edited and pair.original not in self._told and not (is_named_as_secret(path) or has_secrets(path)):
                self._told.add(pair.original)
                log.warning(
                    f"{path} has changed since the run was submitted. It counts as data, so the job reads it as it is."
                )
                self._put_on_record(pair)

    def _put_on_record(self, pair: _Pair) -> None:
        (copy := self._folder.attempt_logs(self._attempt) / "read" / pair.inner).parent.mkdir(0o700, True, True)
        with replacing(copy, durable=False) as temporary:
            shutil.copy2(pair.original, temporary)

    def _is_apart(self, path: str) -> bool:
        """Whether it may be a named configuration outside the tree, or one that was not copied for its secrets."""
        return bool(self._named_apart) and (os.path.basename(path) in self._named_apart or os.path.islink(path))

    def _apart(self, original: str) -> str | None:
        if self._release_mark(original).exists():
            return None
        if name := self._record.outside.get(original):
            self._tell(original, copy := str(self._folder.snapshot_state / name))
            return copy
        if (digest := self._record.withheld.get(original)) and digest != digest_without_secrets(Path(original)):
            raise UsageError(
                f"{original} has changed since the run was submitted, and the run has no copy of it, for it holds"
                f" secrets. {_REFRESH}"
            )
        return None

    def _release_apart(self, original: str) -> None:
        if original in self._record.outside or original in self._record.withheld:
            self._release_mark(original).touch()

    def _release_mark(self, original: str) -> Path:
        return self._folder.snapshot_state / f"written-{_mark_of(original).name}"

    def _tell(self, original: str, copy: str) -> None:
        if self._told is not None and original not in self._told:
            self._told.add(original)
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


def _mark_of(original: str) -> Path:
    """It says to the user's later runs that scripts write this file, so a change of it is no edit."""
    return state_folder() / "written" / hashlib.sha256(os.fsencode(original)).hexdigest()[:32]
