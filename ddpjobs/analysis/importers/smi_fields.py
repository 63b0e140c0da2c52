"""The fields of nvidia-smi that are imported, and their names in a header, however someone has respelled them."""

import re
from collections.abc import Callable

from ddpjobs.analysis.importers import smi_cells

SOURCES: dict[str, tuple[Callable[[str, str], float], tuple[str, ...]]] = {
    "power": (smi_cells.watts, ("power.draw", "power.draw.average", "power.draw.instant")),
    "power_limit": (smi_cells.watts, ("enforced.power.limit", "power.limit")),
    "utilization": (smi_cells.measure, ("utilization.gpu",)),
    "temperature": (smi_cells.measure, ("temperature.gpu",)),
    "memory": (smi_cells.whole_number, ("memory.used",)),
    "memory_total": (smi_cells.whole_number, ("memory.total",)),
    "sm_clock": (smi_cells.whole_number, ("clocks.sm", "clocks.graphics", "clocks.gr")),
    "max_sm_clock": (smi_cells.whole_number, ("clocks.max.sm", "clocks.max.graphics", "clocks.max.gr")),
    "memory_clock": (smi_cells.whole_number, ("clocks.memory", "clocks.mem")),
    "throttle": (smi_cells.bits, ("clocks_event_reasons.active",)),
    "compute_mode": (smi_cells.compute_mode, ("compute_mode",)),
    "mig": (smi_cells.switch, ("mig.mode.current",)),
}
"""For each column of /gpus, how its cells are read, and the fields that give it, the best first."""
REASONS = {
    "clocks_event_reasons.gpu_idle": 0x1,
    "clocks_event_reasons.applications_clocks_setting": 0x2,
    "clocks_event_reasons.sw_power_cap": 0x4,
    "clocks_event_reasons.hw_slowdown": 0x8,
    "clocks_event_reasons.sync_boost": 0x10,
    "clocks_event_reasons.sw_thermal_slowdown": 0x20,
    "clocks_event_reasons.hw_thermal_slowdown": 0x40,
    "clocks_event_reasons.hw_power_brake_slowdown": 0x80,
}
POWER_FIELDS = (*SOURCES["power"][1], *SOURCES["power_limit"][1])
IMPORTED = (
    *("timestamp", "uuid", "name", "index", "serial", "hostname", "pci.bus_id", *REASONS),
    *(field for _, fields in SOURCES.values() for field in fields),
)

_BY_LETTERS = {re.sub("[._]", "", field): field for field in IMPORTED}
_DOTTED = re.compile(r"[# ]*(power|utilization|memory|clocks\w*|temperature|enforced)\.[\w.]+ *([\[(].*)?", re.I)
_UNIT = re.compile(r"[\[(] *(.*?) *[\])]")
_UNITS = "w", "mib", "mhz", "%"
_OTHER_UNITS = "mw", "kw", "gib", "gb", "kib", "kb", "b", "bytes", "ghz", "khz", "hz", "f", "°f"


def header_in(row: list[str]) -> list[str] | None:
    """The names in it, with those that are imported as nvidia-smi spells them today. None if the row is no header."""
    if any("--query" in cell for cell in row):
        return None
    names = [_name(cell) for cell in row]
    # Others' tables have a `memory_used` too. So it takes one name as nvidia-smi has it, or one with its unit.
    has_units = any(name in IMPORTED and _unit(cell) in _UNITS for name, cell in zip(names, row, strict=True))
    return names if has_units or any(map(_DOTTED.fullmatch, row)) else None


def in_another_unit(header: list[str]) -> str | None:
    """The first cell that names an imported field, and a unit that someone has converted it to."""
    return next((cell for cell in header if _name(cell) in IMPORTED and _unit(cell) in _OTHER_UNITS), None)


def _name(cell: str) -> str:
    letters = re.sub(r"[\W_]", "", cell.lower().partition("[")[0].partition("(")[0])
    letters = letters.removeprefix("gpu").replace("throttle", "event").replace("clockscurrent", "clocks")
    return _BY_LETTERS.get(letters, letters)


def _unit(cell: str) -> str:
    return match[1].lower() if (match := _UNIT.search(cell[:200])) else ""
