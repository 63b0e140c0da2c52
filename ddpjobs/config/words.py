"""What the messages of several parts have in common."""

import sys
from contextlib import suppress


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number > 1)}"


def tell_user(message: str) -> None:
    """From inside a job. A log that is closed or full must not fail it."""
    with suppress(OSError, ValueError):
        print(f"ddpjobs: {message}", file=sys.stderr, flush=True)
