"""What the messages of several parts have in common."""

import itertools
import sys
from collections.abc import Iterable
from contextlib import suppress


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number > 1)}"


def listed_numbers(numbers: Iterable[int]) -> str:
    """As taskset writes them: `0-3,8`."""
    runs = itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def tell_user(message: str) -> None:
    """A log that is closed or full must not fail a job."""
    with suppress(OSError, ValueError):
        print(f"ddpjobs: {message}", file=sys.stderr, flush=True)
