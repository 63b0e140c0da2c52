"""The exception for mistakes that the user can fix."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """An invalid request. The message names the cause and the fix, and is shown without a traceback."""


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence, with a space before it, that names the nearest known word. Empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""
