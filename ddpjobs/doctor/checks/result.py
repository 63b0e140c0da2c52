"""The outcome of one check, and the words that several checks share."""

import json
from collections.abc import Iterable, Mapping
from enum import StrEnum

import msgspec

ASK = "ask the cluster's administrators"
_MAX_NAMED = 4


class CheckStatus(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    NOT_CHECKED = "not checked"


class Check(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    status: CheckStatus
    detail: str
    fix: str | None = None
    template: str | None = None
    """The TOML that `fix` speaks of."""
    figures: dict[str, float] = {}


def toml(keys: Mapping[str, object], table: str | None = None) -> str:
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
    return "\n".join([f"[{table}]", *lines] if table else lines)


def named(words: Iterable[str]) -> str:
    """Each once, and no more than fit on a line."""
    names = list(dict.fromkeys(words))
    rest = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def rate(bits_per_second: float) -> str:
    return (
        f"{bits_per_second / 1e9:.3g} Gbit/s" if bits_per_second >= 9.995e8 else f"{bits_per_second / 1e6:.3g} Mbit/s"
    )
