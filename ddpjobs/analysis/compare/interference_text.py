"""Puts the slow-downs of a Comparison into words."""

from typing import NamedTuple

from ddpjobs.analysis.compare.text import is_side_by_side
from ddpjobs.analysis.compare.types import Comparison, Slowdown
from ddpjobs.analysis.explain.text import Paragraph, group_by_reason
from ddpjobs.analysis.model.types import Finding
from ddpjobs.util import units
from ddpjobs.util.text import counted

_CAUSES = {
    "cores": "a lack of CPU cores",
    "shared-gpu": "a shared GPU",
    "host-sync": "host syncs",
    "disk-wait": "waits for storage",
    "gpu-throttled": "GPU throttling",
}


class SlowdownText(NamedTuple):
    headline: str
    causes: list[Finding]
    notes: list[str]
    not_checked: str


def slowdowns(comparison: Comparison) -> list[SlowdownText]:
    """Among many runs, only the slowest with each cause is shown, and none that a differing setting may explain."""
    found = [(run.label, run.slowdown) for run in comparison.runs if run.slowdown]
    if is_side_by_side(comparison):
        return [_describe(label, slowdown, 0) for label, slowdown in found]
    by_cause: dict[str, list[tuple[str, Slowdown]]] = {}
    for label, slowdown in sorted(found, key=lambda one: -one[1].factor):
        if slowdown.causes or not slowdown.differs_in:
            by_cause.setdefault(slowdown.causes[0].cause if slowdown.causes else "", []).append((label, slowdown))
    return [_describe(*slowest, len(others)) for slowest, *others in by_cause.values()]


def _describe(label: str, slowdown: Slowdown, others: int) -> SlowdownText:
    work = "the same number of samples" if slowdown.differs_in else "the same work"
    headline = f"{label} takes {slowdown.factor:.2f} times as long as {slowdown.against} for {work}"
    if slowdown.causes:
        headline += f", because of {units.listed(_CAUSES[cause.cause] for cause in slowdown.causes)}."
    else:
        headline += ". The slow-down is unexplained: none of the causes that could be checked accounts for it."
    if slowdown.differs_in:
        headline += f" The runs differ in {units.listed(slowdown.differs_in)}, which may contribute."
    if others:
        headline += f" The same applies, less strongly, to {counted(others, 'other run')}."
    # host-sync is found by exclusion, so it is only as certain as the checks of the other causes.
    is_certain = bool(slowdown.causes) and all(cause.cause != "host-sync" for cause in slowdown.causes)
    not_checked = "" if is_certain else group_by_reason(slowdown.not_checked)
    return SlowdownText(headline, slowdown.causes, slowdown.notes, not_checked)


def paragraphs(text: SlowdownText) -> list[Paragraph]:
    found = [Paragraph("Slow-down", text.headline)]
    for cause in text.causes:
        title = f"{cause.cause}: {units.share(cause.figures['share'])} of the slow-down."
        found += [Paragraph("Cause", f"{title} {cause.evidence}"), Paragraph("Fix", cause.fix)]
    found += [Paragraph("Note", note) for note in text.notes]
    return [*found, Paragraph("Not checked", text.not_checked)] if text.not_checked else found
