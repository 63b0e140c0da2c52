"""Stops a run in a sweep from using another run's checkpoints. Each run claims its own in the sweep's directory.

Caches, downloads and logs may be shared, so a checkpoint is recognised by its contents, name and time of writing.
"""

import hashlib
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ddpjobs.config.secrets import words_of
from ddpjobs.store.control_files import Failure, write_failure
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import SweepFolder
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log

_RESUMING = {"ckpt", "ckpts", "checkpoint", "checkpoints", "last", "latest", "resume", "state", "snapshot", "distcp"}
_WEIGHTS = {"model", "weights", "best", "final", "optimizer", "epoch", "step", "safetensors"}
_PROGRESS_KEY = re.compile(r"(global_?|last_|start_)?(step|epoch|iter(ation|_num)?)s?|optim\w*|\w*state_dict")
_MAX_PARTS = 30
_TEXT = (".log", ".txt", ".csv", ".tsv", ".jsonl", ".yaml", ".yml", ".lock", ".png", ".pdf", ".py", ".pyc", ".md")
_CACHE = re.compile(r"(?i)(^|[/._-])cache[ds]?($|[/._-])|/hub/|/torchinductor|/\.triton/|^/(proc|sys)/")


class CheckpointOwners:
    def __init__(self, folder: RunFolder, attempt: int, rank: int) -> None:
        self._folder = folder
        self._attempt = attempt
        self._rank = rank
        self._claims = SweepFolder(folder.path.parent).checkpoint_owners
        self._own: set[str] = set()
        self.has_trained = False
        """Weights that are written before the first backward pass were downloaded or converted."""

    def before_read(self, path: str, *, by_torch: bool = False) -> None:
        if by_torch or _words(path) & (_RESUMING | _WEIGHTS):
            self._check(os.path.realpath(path), "load")

    def before_write(self, path: str, contents: object = None) -> None:
        """`contents` is what torch.save was given."""
        self._check(path := os.path.realpath(path), "overwrite")
        if self._is_checkpoint(path, contents):
            self._claim(path)

    def before_move(self, source: str, target: str) -> None:
        source, target = os.path.realpath(source), os.path.realpath(target)
        self.before_write(target)
        for path in [path for path in self._own if f"{path}/".startswith(f"{source}/")]:
            self._own.discard(path)
            self._claim_path(path).unlink(missing_ok=True)
            self._claim(target + path.removeprefix(source))

    def before_removal(self, path: str) -> None:
        for parent, _, names in os.walk(path := os.path.realpath(path)):
            for name in names:
                self._check(os.path.join(parent, name), "delete")
        self._check(path, "delete")

    def _is_checkpoint(self, path: str, contents: object) -> bool:
        if Path(path).is_relative_to(self._folder.path) or path.endswith(_TEXT):
            return False
        keys = [key for key in contents if isinstance(key, str)] if isinstance(contents, Mapping) else []
        if any(map(_PROGRESS_KEY.fullmatch, keys)):
            return True
        if _CACHE.search(path):
            return False
        words = _words(path)
        is_named_as_weights = words & _WEIGHTS and not path.endswith(".json")
        return bool(words & _RESUMING or (self.has_trained and (_has_weights(contents) or is_named_as_weights)))

    def _claim(self, path: str) -> None:
        """Creating a symlink is atomic, so if two runs claim a path at once, one of them sees the other."""
        self._claims.mkdir(exist_ok=True)
        try:
            os.symlink(self._folder.path.name, self._claim_path(path))
        except FileExistsError:
            if (owner := self._owner(path)) and self._is_writing(path):
                raise self._conflict_error(path, owner, "overwrite") from None
            if owner:  # Its file is gone, or is on another node's disk.
                self._claim_path(path).unlink()
                os.symlink(self._folder.path.name, self._claim_path(path))
        self._own.add(path)

    def _is_writing(self, path: str) -> bool:
        """Whether the other run's file exists, or appears within a moment."""
        for _ in range(10):
            if os.path.exists(path):
                return True
            time.sleep(0.02)
        return False

    def _check(self, path: str, verb: str) -> None:
        if path not in self._own and (owner := self._owner(path)) and os.path.exists(path):
            raise self._conflict_error(path, owner, verb)

    def _owner(self, path: str) -> str | None:
        """The other run that has claimed this path, if any."""
        with suppress_and_log(OSError), suppress(FileNotFoundError):
            if (name := os.readlink(self._claim_path(path))) != self._folder.path.name:
                return name
        return None

    def _claim_path(self, path: str) -> Path:
        return self._claims / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]

    def _conflict_error(self, path: str, owner: str, verb: str) -> UsageError:
        """Also records the failure, so that the run fails even if the script catches the error."""
        error = UsageError(
            f"the script tried to {verb} {path}, a checkpoint of run {owner} in the same sweep. Give each run its own"
            " output directory by using {dir} in the script's arguments, as in --output_dir {dir}/out."
        )
        write_failure(self._folder, self._attempt, Failure(rank=self._rank, summary=str(error), kind="refusal"))
        return error


def _has_weights(contents: object, depth: int = 3) -> bool:
    """Whether it is or contains a module, a parameter, or the `state_dict` of a module or an optimizer."""
    if hasattr(contents, "state_dict") or hasattr(contents, "_metadata") or getattr(contents, "requires_grad", False):
        return True
    if not depth or not isinstance(contents, Mapping | list | tuple):
        return False
    keys = contents if isinstance(contents, Mapping) else ()
    parts = islice(contents.values() if isinstance(contents, Mapping) else contents, _MAX_PARTS)
    is_named = any(str(key).endswith(("weight", "model", "param_groups")) for key in islice(keys, _MAX_PARTS))
    return is_named or any(_has_weights(part, depth - 1) for part in parts)


def _words(path: str) -> set[str]:
    """The words in a file's name, and in its directory's name unless that is the working directory."""
    folder, name = os.path.split(os.path.abspath(path))
    words = words_of(name) + (words_of(os.path.basename(folder)) if folder != os.getcwd() else [])
    return {word.rstrip("0123456789") for word in words}
