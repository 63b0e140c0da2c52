"""Time limits as Slurm and people write them."""

import math
import re

from ddpjobs.config.errors import UsageError

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WITH_UNITS = re.compile("".join(rf"(?:(?P<{unit}>\d{{1,9}}(?:\.\d+)?) *{unit} *)?" for unit in _SECONDS))
# Slurm's six forms: m, m:s, h:m:s, d-h, d-h:m and d-h:m:s.
_SLURM_FORMS = [
    re.compile(re.sub("([dhms])", r"(?P<\1>\\d{1,9})", form))
    for form in ("m", "m:s", "h:m:s", "d-h", "d-h:m", "d-h:m:s")
]


def parse_limit(text: str) -> float:
    """The seconds in a time limit. As in Slurm, `UNLIMITED` and zero mean none, which is infinity."""
    word = text.strip().lower()
    if word in ("unlimited", "infinite"):
        return math.inf
    for form in (*_SLURM_FORMS, _WITH_UNITS):
        if word and (match := form.fullmatch(word)):
            return sum(float(n) * _SECONDS[unit] for unit, n in match.groupdict().items() if n) or math.inf
    raise UsageError(
        f"{text!r} is not a time limit. Write 90s, 45m or 1h30m, or as Slurm does: 30 (minutes), 1:30:00 or 2-12."
    )


def slurm_limit(seconds: float) -> str:
    """The value of sbatch's `--time`: whole minutes, rounded up."""
    return "UNLIMITED" if math.isinf(seconds) else str(math.ceil(seconds / 60))


def format_duration(seconds: float) -> str:
    """A short form for people, in the two largest units: `4.2s`, `3m05s`, `2h10m`, `1d04h`."""
    if round(seconds, 1) < 60:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    large, small = "dh" if whole >= 86400 else "hm" if whole >= 3600 else "ms"
    count, rest = divmod(whole, _SECONDS[large])
    return f"{count}{large}{rest // _SECONDS[small]:02d}{small}"
