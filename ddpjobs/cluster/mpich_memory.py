"""Removes the file through which MPICH 5's ranks on a node share memory.

MPICH itself does so only in MPI_Finalize. So each killed attempt would cost the node 1 MB for each rank until a reboot.
"""

import re
from pathlib import Path

from ddpjobs.util.log import suppress_and_log

_DIRECTORY = Path("/dev/shm")
_FNV_BASIS, _FNV_PRIME = 0x811C9DC5, 0x01000193


def unlink_mapped() -> None:
    """Call it once all ranks have started MPI. The memory stays until the last of them has ended."""
    with suppress_and_log(OSError):
        for name in re.findall(rb" /dev/shm/(mpich_shm_\w+)\n", Path("/proc/self/maps").read_bytes()):
            (_DIRECTORY / name.decode()).unlink(missing_ok=True)


def unlink_named(kvs_name: str) -> None:
    """For ranks that may have been killed inside MPI_Init. The file's name has the FNV-1a hash of PMI's name."""
    world = _FNV_BASIS
    for byte in kvs_name.encode():
        world = (world ^ byte) * _FNV_PRIME % 2**32
    with suppress_and_log(OSError):
        for path in _DIRECTORY.glob(f"mpich_shm_{world:x}_*"):
            path.unlink(missing_ok=True)
