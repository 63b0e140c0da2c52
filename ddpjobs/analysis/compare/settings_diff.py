"""How the settings of several runs differ."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ddpjobs.analysis.model.types import Explanation
from ddpjobs.store.results import Results

_FLAG = re.compile(r"--?[^\W\d][^=\s]*(=.*)?", re.DOTALL)
_OVERRIDE = re.compile(r"[+~]*[^\W\d][\w./-]*=.*", re.DOTALL)
_SEED = re.compile(r"(.*[\W_])?seed=?")
_SHOWN_ELSEWHERE = ("name", "nodes", "ntasks_per_node")
"""The label and the counts of nodes and ranks already show these."""

Topic = Mapping[str, str | None] | None
"""One group of a run's settings. None if they were not recorded, such as an imported run's arguments."""


def differences(runs: Sequence[tuple[Results, Explanation]]) -> dict[str, list[str | None]]:
    """Each setting that differs, with its value in each run. None where it was not set, or is not known."""
    found: dict[str, list[str | None]] = {}
    for topics in zip(*(_topics(*run) for run in runs), strict=True):
        known = [topic for topic in topics if topic is not None]
        for key in dict.fromkeys(key for topic in known for key in topic):
            if len({topic.get(key) for topic in known}) > 1:
                values = ((topic or {}).get(key) for topic in topics)
                found[encodable(key)] = [value and encodable(value) for value in values]
    return found


def differences_in_work(one: Results, other: Results) -> list[str]:
    """The settings that differ and may change a step's work or its hardware. A seed does not."""
    ours, theirs = _work(one), _work(other)
    differing = (key for key in ours | theirs if ours.get(key) != theirs.get(key))
    return [encodable(key) for key in differing if not _SEED.fullmatch(key)]


def _work(results: Results) -> dict[str, object]:
    attrs = results.attrs
    return {
        "script": os.path.basename(attrs.get("script", "")),
        **by_flag(attrs.get("arguments") or []),
        "GPU": _gpu_models(results),
        "torch": (attrs.get("versions") or {}).get("torch"),
        "commit": attrs.get("git_commit"),
    }


def _gpu_models(results: Results) -> str:
    return ", ".join(sorted(set(results.gpus["name"].unique()) - {""}))


def by_flag(arguments: Sequence[str]) -> dict[str, str]:
    """`--lr 1`, `--lr=1` and Hydra's `lr=1` under their names, and what comes before any flag as `arguments`."""
    values: defaultdict[str, list[str]] = defaultdict(list)
    key, wants_value = "arguments", False
    for word in arguments:
        name, equals, value = word.partition("=")
        if word == "--":
            key, wants_value = "arguments", False
        elif _FLAG.fullmatch(word):
            values[name] += [value] if equals else []
            key, wants_value = "arguments" if equals else name, not equals
        elif _OVERRIDE.fullmatch(word) and not wants_value:
            values[f"{name}="].append(value)
        else:
            values[key].append(word)
            wants_value = False
    return {key: _words(words) if words else "yes" for key, words in values.items()}


def encodable(text: str) -> str:
    """A command line may hold bytes that are not UTF-8, which JSON cannot."""
    return text.encode(errors="backslashreplace").decode()


def _topics(results: Results, explanation: Explanation) -> list[Topic]:
    attrs = results.attrs
    settings, versions = attrs.get("settings") or {}, attrs.get("versions") or {}
    launched = bool(attrs.get("script"))
    return [
        _one("ranks", explanation.ranks),
        _one("nodes", explanation.nodes),
        _one("script", attrs.get("script")),
        by_flag(attrs.get("arguments") or []) if launched else None,
        _template_keys(settings) if launched else None,
        _one("GPU", _gpu_models(results)),
        *(_one(package, versions.get(package)) for package in ("ddpjobs", "python", "torch", "mpi4py", "numpy")),
        _one("commit", (attrs.get("git_commit") or "")[:12]),
    ]


def _one(key: str, value: object) -> Topic:
    return {key: str(value)} if value else None


def _template_keys(settings: Mapping[str, Any]) -> Topic:
    flat: dict[str, object] = {}
    for key, value in settings.items():
        flat |= {f"{key}.{name}": entry for name, entry in value.items()} if isinstance(value, dict) else {key: value}
    return {key: _text(value) for key, value in flat.items() if key not in _SHOWN_ELSEWHERE}


def _text(value: object) -> str | None:
    if isinstance(value, list):
        return "; ".join(map(str, value)) or None
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _words(words: list[str]) -> str:
    return words[0] if len(words) == 1 and words[0] else shlex.join(words)
