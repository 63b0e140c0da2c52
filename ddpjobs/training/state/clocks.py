"""Recognises timestamps. They mean nothing in another process, so they are not restored."""

import time

from ddpjobs.training.state import frames
from ddpjobs.util.process import process_age

_CLOCKS = {"time": (), "time_ns": (), "perf_counter": ("perf_counter", "monotonic", "default_timer")}
_PROCESS_START = time.monotonic() - process_age()


def clock_of(value: object) -> str | None:
    """The name of the `time` function that may have returned this value during this process's life."""
    if not isinstance(value, int | float) or value < 1:
        return None
    for clock, mentions in _CLOCKS.items():
        age = (getattr(time, clock)() - value) / (1e9 if clock.endswith("_ns") else 1)
        is_likely = not mentions or (type(value) is float and frames.script_mentions(*mentions))
        if 0 <= age <= time.monotonic() - _PROCESS_START + 1 and is_likely:
            return clock
    return None
