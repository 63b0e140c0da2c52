"""The result of one check, and helpers for its text."""

import json
from collections.abc import Iterable, Mapping
from enum import StrEnum

import msgspec

from ddpjobs.util.units import bit_rate, listed

ADMINS = "your cluster's administrators"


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
    """The lines of TOML that apply the fix."""
    figures: dict[str, float] = {}


def ok(name: str, detail: str, **figures: float) -> Check:
    return Check(name, CheckStatus.OK, detail, figures=figures)


def warning(name: str, detail: str, fix: str, template: str | None = None, **figures: float) -> Check:
    return Check(name, CheckStatus.WARNING, detail, fix, template, figures)


def failed(name: str, detail: str, fix: str, template: str | None = None, **figures: float) -> Check:
    return Check(name, CheckStatus.FAILED, detail, fix, template, figures)


def not_checked(name: str, why: str) -> Check:
    return Check(name, CheckStatus.NOT_CHECKED, why)


def toml(keys: Mapping[str, object], table: str | None = None) -> str:
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
    return "\n".join([f"[{table}]", *lines] if table else lines)


def short_list(words: Iterable[str]) -> str:
    return listed(dict.fromkeys(words), most=5)


def rate(bits_per_second: float) -> str:
    return bit_rate(bits_per_second / 8)
