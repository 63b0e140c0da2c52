"""Temporary directories that leave nothing behind, not even the parent directories made for them."""

import os
import shutil
import tempfile
from pathlib import Path

from ddpjobs.util.log import suppress_and_log


class ScratchDir:
    """A new directory inside `parent`, which is created if necessary. Raises OSError."""

    def __init__(self, parent: Path) -> None:
        self._made = [path for path in (parent, *parent.parents) if not os.path.exists(path)]
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self.path = Path(tempfile.mkdtemp(prefix="doctor-", dir=parent))
        except OSError:
            self._remove_parents()
            raise

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._remove_parents()

    def _remove_parents(self) -> None:
        for path in self._made:
            with suppress_and_log(OSError):
                path.rmdir()
