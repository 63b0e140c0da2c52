"""Parses the KEY=VALUE arguments of `--what-if`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ddpjobs.util.errors import UsageError, did_you_mean

_RATE = re.compile(r"(\d{1,12}(?:\.\d*)?|\.\d+) *([kKmMgGtT]?)((?i:bits?(?:/s)?|byte/s)|b(?:ps|/s)?|B(?:/s)?|bE)")
_WORDS = {"compress": ("fp16", "bf16"), "stragglers": ("none",), "reshard": ("false",)}
_RANGES = {
    "accumulate": (1, 65_536),
    "workers": (0, 1024),
    "servers": (1, 1024),
    "nodes": (1, 65_536),
    "sync_every": (1, 65_536),
}
_ALIASES = {
    "samplers": "workers",
    "num_workers": "workers",
    "dataloader_num_workers": "workers",
    "gradient_accumulation_steps": "accumulate",
    "accumulate_grad_batches": "accumulate",
    "straggler": "stragglers",
    "reshard_after_forward": "reshard",
}
_EXAMPLES = "bandwidth=400Mbit, compress=fp16, accumulate=4, workers=4, stragglers=none or nodes=1"


@dataclass(frozen=True, kw_only=True)
class WhatIfChanges:
    bandwidth: float | None = None
    """The link's rate, in bytes per second."""
    compress: str | None = None
    accumulate: int | None = None
    sync_every: int | None = None
    workers: int | None = None
    servers: int | None = None
    stragglers: str | None = None
    nodes: int | None = None
    reshard: str | None = None


def as_typed(what_if: Mapping[str, object] | Iterable[str] | str) -> dict[str, str]:
    """Each key with its value as text. One string may hold several `KEY=VALUE`, separated by commas or spaces."""
    if isinstance(what_if, Mapping):
        words = [f"{key}={value}" for key, value in what_if.items()]
    else:
        texts = [what_if] if isinstance(what_if, str) else what_if
        words = [word for text in texts for word in re.split(r"[,\s]+(?=[\w-]+ *=)", text.strip())]
    known = [field.name for field in fields(WhatIfChanges)]
    typed: dict[str, str] = {}
    for word in words:
        key, _, value = (part.strip() for part in word.partition("="))
        key = key.lower().replace("-", "_")
        key = _ALIASES.get(key, key)
        if key not in known:
            raise UsageError(f"unknown what-if key {key!r}.{did_you_mean(key, known)} Examples: {_EXAMPLES}.")
        if typed.setdefault(key, value) != value:
            raise UsageError(f"what-if {key} was given twice. Predict {typed[key]} and {value} one at a time.")
    return typed


def parse_changes(typed: Mapping[str, str]) -> WhatIfChanges:
    return WhatIfChanges(**{key: _parse(key, text) for key, text in typed.items()})


def _parse(key: str, text: str) -> Any:
    if key in _WORDS:
        if text.lower() in _WORDS[key]:
            return text.lower()
        expected = " or ".join(_WORDS[key])
    elif key in _RANGES:
        low, high = _RANGES[key]
        if re.fullmatch("[0-9]{1,9}", text) and low <= int(text) <= high:
            return int(text)
        expected = f"a whole number from {low} to {high:,}"
    else:
        if (match := _RATE.fullmatch(text)) and float(match[1]):
            in_bytes = match[3] in ("B", "B/s") or match[3].lower() == "byte/s"
            return float(match[1]) * 1000 ** " kmgt".index(match[2].lower() or " ") / (1 if in_bytes else 8)
        expected = "a rate with a unit (such as 400Mbit, 100Gbit or 50MB/s)"
    raise UsageError(f"what-if {key} must be {expected}, not {text!r}.")
