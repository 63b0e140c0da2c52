"""Counters of a whole node: the energy of its CPUs, and the bytes on its network cards."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ddpjobs.store.schema import NODES, Row, Table


class _Zone:
    """A RAPL counter, in microjoules. It wraps around within an hour or so."""

    def __init__(self, folder: Path) -> None:
        self._counter = folder / "energy_uj"
        self._range, self._last = _number(folder / "max_energy_range_uj"), _number(self._counter)
        self._total = 0

    def joules(self) -> float:
        last, self._last = self._last, _number(self._counter)
        self._total += (self._last - last) % (self._range + 1)
        return self._total / 1e6


class Node:
    def __init__(self, host: str, classes: Path = Path("/sys/class")) -> None:
        self._host, self._zones = host, []
        # A package's counter includes its cores', and `psys` includes all. Since Linux 5.10, only root may read them.
        with suppress(OSError, ValueError):
            folders = sorted(classes.glob("powercap/intel-rapl:*"))
            self._zones = [_Zone(one) for one in folders if (one / "name").read_text().startswith(("package", "dram"))]
        # A bridge or a bond would count its members' bytes again, and so would IP over InfiniBand.
        self._cards = {
            card.name for card in classes.glob("net/*") if _is_ethernet(card) and not any(card.glob("lower_*"))
        }
        self._ports = sorted(classes.glob("infiniband/*/ports/*/counters"))
        self._first: tuple[int, int] | None = None

    def sample(self) -> Iterator[tuple[Table, Row]]:
        joules = sum(zone.joules() for zone in self._zones) if self._zones else math.nan
        now, cards = time.time(), psutil.net_io_counters(pernic=True, nowrap=False)
        sent = sum(card.bytes_sent for name, card in cards.items() if name in self._cards)
        received = sum(card.bytes_recv for name, card in cards.items() if name in self._cards)
        for port in self._ports:  # RDMA goes round the kernel. Its counters are in words of four bytes.
            with suppress(OSError, ValueError):
                sent += 4 * _number(port / "port_xmit_data")
                received += 4 * _number(port / "port_rcv_data")
        self._first = first = self._first or (sent, received)
        yield NODES, (now, self._host, joules, max(sent - first[0], -1), max(received - first[1], -1))


def _is_ethernet(card: Path) -> bool:
    with suppress(OSError, ValueError):
        return _number(card / "type") == 1
    return False


def _number(path: Path) -> int:
    return int(path.read_bytes())
