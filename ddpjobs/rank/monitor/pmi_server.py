"""Lets MPICH start again in a restarted rank. A launcher's own PMI connection serves one MPI_Init only.

Each monitor answers its rank in the PMI-1 protocol, and the monitors exchange the keys through files.
"""

import os
import socket
import threading
import time
from collections.abc import Collection
from pathlib import Path

import msgspec

from ddpjobs.cluster.mpich_memory import unlink_named
from ddpjobs.rank.runtime.launcher_env import LauncherEnv
from ddpjobs.util.files import replacing
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.process import is_readable

_FINALIZE_SECONDS = 10.0


class PmiServer:
    def __init__(self, directory: Path, name: str, launcher_env: LauncherEnv) -> None:
        """`directory` and `name` must be new. MPICH names its shared memory after `name`."""
        self._directory, self._rank, self._size = directory, launcher_env.rank, launcher_env.size
        self._name = name
        self._own_end, self.ranks_end = socket.socketpair()
        self._values: dict[str, str] = {}
        self._unshared: dict[str, str] = {}
        self._barriers = 0
        self._closed = threading.Event()
        self._fixed_answers = {
            "init": "response_to_init pmi_version=1 pmi_subversion=1 rc=0",
            "get_maxes": "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024",
            "get_appnum": "appnum rc=0 appnum=0",
            "get_universe_size": f"universe_size rc=0 size={self._size}",
            "get_my_kvsname": f"my_kvsname rc=0 kvsname={name}",
            "finalize": "finalize_ack rc=0",
        }
        self._thread = threading.Thread(target=self._serve, name="ddpjobs-pmi", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Call it when the rank has ended."""
        unlink_named(self._name)
        self._closed.set()
        self._own_end.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._own_end.close()
        self.ranks_end.close()

    def _serve(self) -> None:
        """After `abort`, an unknown command or an error, it hangs up. MPICH then ends the rank."""
        try:
            with self._own_end.makefile(encoding="ascii") as requests:
                for line in requests:
                    words = (word.partition("=") for word in line.split())
                    if (answer := self._answer({name: value for name, _, value in words})) is None:
                        break
                    self._own_end.sendall(f"cmd={answer}\n".encode())
        except (ConnectionError, InterruptedError):  # The attempt has ended.
            pass
        except OSError as error:
            log.error(f"MPI cannot connect the ranks through {self._directory}: {error.strerror}")
        self._own_end.shutdown(socket.SHUT_RDWR)

    def _answer(self, request: dict[str, str]) -> str | None:
        match request:
            case {"cmd": "put", "key": key, "value": value}:
                self._values[key] = self._unshared[key] = value
                return "put_result rc=0"
            case {"cmd": "get", "key": key} if key in self._values:
                return f"get_result rc=0 value={self._values[key]}"
            case {"cmd": "get"}:  # Without PMI_process_mapping, MPICH has the ranks exchange their host names.
                return "get_result rc=1 msg=key_not_found value=unknown"
            case {"cmd": "barrier_in"}:
                self._barrier()
                return "barrier_out rc=0"
        return self._fixed_answers.get(request.get("cmd", ""))

    def _barrier(self) -> None:
        """Rank 0 gathers every rank's new keys in one file, which all then read."""
        self._directory.mkdir(mode=0o700, exist_ok=True)
        self._barriers += 1
        whole = f"barrier-{self._barriers}"
        self._write(f"{whole}.rank-{self._rank}", self._unshared)
        self._unshared = {}
        if self._rank == 0:
            parts = [f"{whole}.rank-{rank}" for rank in range(self._size)]
            self._write(whole, self._read_when_there(parts))
            for name in (*parts, f"barrier-{self._barriers - 1}"):
                (self._directory / name).unlink(missing_ok=True)
        self._values |= self._read_when_there([whole])

    def _write(self, name: str, values: dict[str, str]) -> None:
        with replacing(self._directory / name, durable=False, mode=0o600) as temporary:
            temporary.write_bytes(msgspec.json.encode(values))

    def _read_when_there(self, names: Collection[str]) -> dict[str, str]:
        """Lists the directory: NFS would remember for a minute that a name was missing."""
        start = time.monotonic()
        values: dict[str, str] = {}
        while not set(names) <= set(os.listdir(self._directory)):
            if self._closed.wait(poll_seconds(start, self._size)):
                raise InterruptedError
        for name in names:
            values |= msgspec.json.decode((self._directory / name).read_bytes(), type=dict[str, str])
        return values


def poll_seconds(start: float, ranks: int) -> float:
    """The pause between two looks at a shared directory. It grows with the wait, and with the ranks that look."""
    return min(ranks / 2000 + (time.monotonic() - start) / 20, 1.0)


def finalize_launchers_connection(descriptor: int) -> None:
    """The first attempt's rank never said that it was done. MPICH's mpiexec would take the exit for a crash."""
    with suppress_and_log(OSError):
        os.write(descriptor, b"cmd=finalize\n")
        if is_readable(descriptor, _FINALIZE_SECONDS):
            os.read(descriptor, 256)
