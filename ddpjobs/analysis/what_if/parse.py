"""Parses the KEY=VALUE arguments of `--what-if`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ddpjobs.util.errors import UsageError, did_you_mean

_RATE = re.compile(r"(\d{1,12}(?:\.\d*)?|\.\d+) *([kKmMgGtT]?)((?i:bits?(?:/s)?|byte/s)|b(?:ps|/s)?|B(?:/s)?|bE)")
_MAX_COUNT = 65_536


@dataclass(frozen=True, kw_only=True)
class WhatIfChanges:
    bandwidth: float | None = None
    """The link's rate, in bytes per second."""
    compress: str | None = None
    accumulate: int | None = None
    workers: int | None = None
    servers: int | None = None
    stragglers: str | None = None
    nodes: int | None = None


def _rate(text: str) -> float:
    if not (match := _RATE.fullmatch(text)) or not float(match[1]):
        raise ValueError("a rate with a unit (such as 400Mbit, 100Gbit or 50MB/s)")
    in_bytes = match[3] in ("B", "B/s") or match[3].lower() == "byte/s"
    return float(float(match[1]) * 1000 ** " kmgt".index(match[2].lower() or " ") / (1 if in_bytes else 8))


def _count(low: int, high: int = _MAX_COUNT) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch("[0-9]{1,9}", text) and low <= int(text) <= high):
            raise ValueError(f"a whole number from {low} to {high:,}")
        return int(text)

    return parse


def _one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(" or ".join(words))
        return text.lower()

    return parse


_PARSERS: dict[str, Callable[[str], Any]] = {
    "bandwidth": _rate,
    "compress": _one_of("fp16", "bf16"),
    "accumulate": _count(1),
    "workers": _count(0, 1024),
    "servers": _count(1, 1024),
    "stragglers": _one_of("none"),
    "nodes": _count(1),
}
_ALIASES = {"samplers": "workers", "num_workers": "workers", "straggler": "stragglers"}
_EXAMPLES = "bandwidth=400Mbit, compress=fp16, accumulate=4, workers=4, stragglers=none or nodes=1"


def as_typed(what_if: Mapping[str, object] | Iterable[str] | str) -> dict[str, str]:
    """Each key with its value as text. One string may hold several `KEY=VALUE`, separated by commas or spaces."""
    if isinstance(what_if, Mapping):
        words = [f"{key}={value}" for key, value in what_if.items()]
    else:
        texts = [what_if] if isinstance(what_if, str) else what_if
        words = [word for text in texts for word in re.split(r"[,\s]+(?=[\w-]+ *=)", text.strip())]
    typed: dict[str, str] = {}
    for word in words:
        key, _, value = (part.strip() for part in word.partition("="))
        key = _ALIASES.get(key := key.lower().replace("-", "_"), key)
        if key not in _PARSERS:
            raise UsageError(f"unknown what-if key {key!r}.{did_you_mean(key, _PARSERS)} Examples: {_EXAMPLES}.")
        if typed.setdefault(key, value) != value:
            raise UsageError(f"what-if {key} was given twice. Predict {typed[key]} and {value} one at a time.")
    return typed


def parse_changes(typed: Mapping[str, str]) -> WhatIfChanges:
    values = {}
    for key, text in typed.items():
        try:
            values[key] = _PARSERS[key](text)
        except ValueError as error:
            raise UsageError(f"what-if {key} must be {error}, not {text!r}.") from None
    return WhatIfChanges(**values)
