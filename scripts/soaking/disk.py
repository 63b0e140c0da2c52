"""A small disk in memory that only the soak's own processes see, so that filling it harms no one."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_OPTIONS = "size=48m,nr_inodes=2000"
_OUTER_NAMESPACE = "DDPJOBS_SOAK_OUTER_NAMESPACE"
_UNSHARE = ["unshare", "--map-root-user", "--mount"]


def enter_own_namespace() -> None:
    """Starts this program again, in a mount namespace of its own. Its mounts go when it ends, however that is."""
    present = os.readlink("/proc/self/ns/mnt")
    if os.environ.get(_OUTER_NAMESPACE, present) != present:
        return
    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"]).returncode:
        sys.exit(f"The soak needs a mount namespace, and `{' '.join(_UNSHARE)}` fails here.")
    os.execvpe("unshare", [*_UNSHARE, sys.executable, *sys.argv], os.environ | {_OUTER_NAMESPACE: present})


class Disk:
    def __init__(self, path: Path) -> None:
        self.path, self._filler = path.resolve(), path / "filler"
        path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", _OPTIONS, "tmpfs", path], check=True)
        self._filler.mkdir()

    def fill_bytes(self, *, spare: int) -> None:
        with _until_full(), (self._filler / "bytes").open("ab", buffering=0) as file:
            while file.write(bytes(1 << 20)):
                pass
        if spare:
            os.truncate(self._filler / "bytes", max(0, (self._filler / "bytes").stat().st_size - spare))

    def fill_files(self, *, spare: int) -> None:
        """As when a quota of files is used up. A folder cannot be made then, nor on most disks that lack bytes."""
        with _until_full():
            for number in itertools.count():
                (self._filler / str(number)).touch()
        for number in range(spare):
            (self._filler / str(number)).unlink(missing_ok=True)

    def make_room(self) -> None:
        for path in self._filler.iterdir():
            path.unlink()

    def copy_to(self, target: Path) -> None:
        shutil.copytree(self.path, target, ignore=shutil.ignore_patterns(self._filler.name))

    def remove(self) -> None:
        subprocess.run(["umount", "--lazy", self.path], check=True)
        self.path.rmdir()


@contextmanager
def _until_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
