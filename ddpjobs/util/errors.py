"""The one error that is the user's to fix."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A wrong request. The message names the cause and the remedy, and needs no traceback."""


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence, with a space before it, that names the nearest known word. Empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""
