"""Counters of a whole node: the energy of its CPUs, and the bytes on its network cards."""

import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from ddpjobs.store.schema import NODES, Row, Table
from ddpjobs.util.log import log, suppress_and_log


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


class _Growth:
    """The sum of what some counters have gained. Each may be unreadable for a time, vanish, or restart from zero."""

    def __init__(self) -> None:
        self._last: dict[str, int] = {}
        self._total = 0

    def update(self, readings: Mapping[str, int]) -> int:
        for name, reading in readings.items():
            last, self._last[name] = self._last.get(name, reading), reading
            self._total += reading - last if reading >= last else reading
        return self._total


class NodeCounters:
    def __init__(self, host: str, classes: Path = Path("/sys/class")) -> None:
        self._host, self._zones = host, []
        # A package's counter includes its cores', and `psys` includes all.
        reason = f"{classes}/powercap has no RAPL counter"
        try:
            folders = sorted(classes.glob("powercap/intel-rapl:*"))
            self._zones = [_Zone(one) for one in folders if (one / "name").read_text().startswith(("package", "dram"))]
        except (OSError, ValueError) as error:
            reason = f"the RAPL counters cannot be read ({error}). Most kernels let only root read them"
        if not self._zones:
            log.debug(f"CPU energy is not recorded on {host}: {reason}.")
        # A bridge or a bond would count its members' bytes again, and so would IP over InfiniBand.
        self._cards = {
            card.name for card in classes.glob("net/*") if _is_ethernet(card) and not any(card.glob("lower_*"))
        }
        self._ports = sorted(classes.glob("infiniband/*/ports/*/counters"))
        if not (self._cards or self._ports):
            log.debug(f"Network traffic is not counted on {host}: {classes} lists no Ethernet or InfiniBand device.")
        self._sent, self._received = _Growth(), _Growth()

    def sample(self) -> Iterator[tuple[Table, Row]]:
        joules = sum(zone.joules() for zone in self._zones) if self._zones else math.nan
        now, cards = time.time(), psutil.net_io_counters(pernic=True, nowrap=False)
        sent = {name: card.bytes_sent for name, card in cards.items() if name in self._cards}
        received = {name: card.bytes_recv for name, card in cards.items() if name in self._cards}
        for port in self._ports:  # RDMA bypasses the kernel. Its counters are in words of four bytes.
            with suppress_and_log(OSError, ValueError):
                sent[str(port)] = 4 * _number(port / "port_xmit_data")
                received[str(port)] = 4 * _number(port / "port_rcv_data")
        yield NODES, (now, self._host, joules, self._sent.update(sent), self._received.update(received))


def _is_ethernet(card: Path) -> bool:
    with suppress_and_log(OSError, ValueError):
        return _number(card / "type") == 1
    return False


def _number(path: Path) -> int:
    return int(path.read_bytes())
