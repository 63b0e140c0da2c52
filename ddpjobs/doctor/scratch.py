"""Folders that the doctor makes for a moment."""

import os
import shutil
import tempfile
from pathlib import Path

from ddpjobs.util.log import suppress_and_log


class Scratch:
    """A new folder inside `parent`, which is made too if need be. It raises OSError, and then leaves nothing."""

    def __init__(self, parent: Path) -> None:
        self._made = [path for path in (parent, *parent.parents) if not os.path.exists(path)]
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self.path = Path(tempfile.mkdtemp(prefix="doctor-", dir=parent))
        except OSError:
            self._remove_parents()
            raise

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._remove_parents()

    def _remove_parents(self) -> None:
        for path in self._made:
            with suppress_and_log(OSError):
                path.rmdir()
