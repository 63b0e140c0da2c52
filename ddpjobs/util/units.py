"""Formats numbers, units and lists for messages."""

import itertools
from collections.abc import Iterable, Sequence

from ddpjobs.util.durations import format_duration

MAX_LISTED = 6


def figure(value: float) -> str:
    """Three significant digits, or all digits before the decimal point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}" if abs(value) >= 1e-3 else f"{value:.2g}"


def seconds(value: float) -> str:
    if abs(value) < 0.9995:
        return f"{figure(round(value * 1000, 3))} ms" if value else "0 s"
    return f"{figure(value)} s" if value < 59.95 else format_duration(value)


def joules(value: float) -> str:
    return f"{figure(value / 3.6e6)} kWh" if value >= 3.6e6 else _scaled(value, ("J", "kJ"), 1e4)


def size(value: float) -> str:
    return _scaled(value, ("B", "kB", "MB", "GB"))


def bit_rate(bytes_per_second: float) -> str:
    return _scaled(bytes_per_second * 8, ("bit/s", "kbit/s", "Mbit/s", "Gbit/s"))


def share(value: float) -> str:
    return f"{value:.0%}" if value >= 0.0095 or not value else f"{value:.1%}"


def part_of_step(part: float, step: float) -> str:
    return f"{seconds(part)} of each {seconds(step)} step ({share(part / step)})"


def times(speedup: float) -> str:
    return f"{speedup:.2f}x" if speedup < 10 else f"{speedup:.0f}x"


def _scaled(value: float, units: Sequence[str], first_limit: float = 999.5) -> str:
    power = 0
    while power < len(units) - 1 and abs(value) >= (999.5 if power else first_limit):
        value, power = value / 1000, power + 1
    return f"{figure(value)} {units[power]}"


def listed(words: Iterable[str], most: int = MAX_LISTED) -> str:
    """`a, b and c`, or the first few `and 5 more`."""
    words = list(words)
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ranks(numbers: Iterable[int]) -> str:
    """`rank 3`, `ranks 0 and 1`, or `ranks 0-7 and 12`."""
    groups = itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    words = [word for run in runs for word in (map(str, run) if len(run) < 3 else [f"{run[0]}-{run[-1]}"])]
    noun = "ranks" if sum(map(len, runs)) > 1 else "rank"
    return f"{noun} {listed(words)}" if runs else "no rank"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def clause(text: str) -> str:
    return text[:1].lower() + text[1:]
