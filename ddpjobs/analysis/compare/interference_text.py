"""The slow-downs of a comparison in words."""

from itertools import groupby
from typing import NamedTuple

from ddpjobs.analysis.compare.text import is_side_by_side
from ddpjobs.analysis.compare.types import Comparison, Slowdown
from ddpjobs.analysis.explain.text import Paragraph
from ddpjobs.analysis.model.types import Finding
from ddpjobs.util import units
from ddpjobs.util.text import counted

_CAUSES = {
    "cores": "a lack of cores",
    "shared-gpu": "a shared GPU",
    "host-sync": "host syncs",
    "disk-wait": "disk waits",
    "gpu-throttled": "throttling",
}


class SlowdownText(NamedTuple):
    headline: str
    causes: list[Finding]
    notes: list[str]
    not_checked: str


def slowdowns(comparison: Comparison) -> list[SlowdownText]:
    """Of many runs, the slowest with each cause stands for the others, and what a setting may explain is left out."""
    found = [(run.label, run.slowdown) for run in comparison.runs if run.slowdown]
    if is_side_by_side(comparison):
        return [_told(label, slowdown, 0) for label, slowdown in found]
    alike: dict[str, list[tuple[str, Slowdown]]] = {}
    for label, slowdown in sorted(found, key=lambda one: -one[1].factor):
        if slowdown.causes or not slowdown.differs_in:
            alike.setdefault(slowdown.causes[0].cause if slowdown.causes else "", []).append((label, slowdown))
    return [_told(*slowest, len(others)) for slowest, *others in alike.values()]


def _told(label: str, slowdown: Slowdown, others: int) -> SlowdownText:
    work = "as many samples" if slowdown.differs_in else "the same work"
    headline = f"{label} takes {slowdown.factor:.2f} times as long as {slowdown.against} for {work}"
    notes, differing = list(slowdown.notes), units.listed(slowdown.differs_in)
    if slowdown.causes:
        headline += f", because of {units.listed(_CAUSES[cause.cause] for cause in slowdown.causes)}."
        notes += [f"The two differ in {differing}, which may have its part in that."] * bool(differing)
    elif differing:
        headline += f". No sign of a neighbour was found, so that is unexplained, unless by {differing}."
    else:
        headline += ". That is unexplained: none of the causes that could be checked accounts for it."
    if others:
        headline += f" The same holds for {counted(others, 'other run')}, to a lesser degree."
    # A cause that is known by exclusion is only as sure as the checks of the others.
    is_sure = bool(slowdown.causes) and all(cause.cause != "host-sync" for cause in slowdown.causes)
    return SlowdownText(headline, slowdown.causes, notes, "" if is_sure else _grouped(slowdown.not_checked))


def _grouped(not_checked: dict[str, str]) -> str:
    by_reason = groupby(sorted(not_checked, key=not_checked.__getitem__), not_checked.__getitem__)
    return "; ".join(f"{', '.join(causes)} ({why})" for why, causes in by_reason)


def paragraphs(told: SlowdownText) -> list[Paragraph]:
    found = [Paragraph("Slow-down", told.headline)]
    for cause in told.causes:
        share = units.share(cause.figures["share"])
        found += [Paragraph("Cause", f"{cause.cause}, {share} of it. {cause.evidence}"), Paragraph("Fix", cause.fix)]
    found += [Paragraph("Note", note) for note in told.notes]
    return found + [Paragraph("Not checked", told.not_checked)] * bool(told.not_checked)
