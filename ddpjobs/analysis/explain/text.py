"""An explanation in words, on one screen."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from ddpjobs.analysis.model.steady_steps import MIN_STEPS
from ddpjobs.analysis.model.types import EnergyAccount, Explanation, Finding, WhatIf
from ddpjobs.config.states import State
from ddpjobs.util import units
from ddpjobs.util.text import counted

IN_FULL, WITH_FIX = 2, 4
"""Further findings lose their evidence, and then their fix. `--json` and the report have all."""
MAX_REASONS = 3
MIN_SHARE = 0.005

TIME_NAMES = {"startup": "start-up and exit", "wait": "waiting for other ranks", "data": "waiting for data"}
_DEATHS: dict[str, str] = {
    State.FAILED: "The run failed before its end.",
    State.TIMEOUT: "The run was ended at its time limit, unfinished.",
}


class Paragraph(NamedTuple):
    label: str
    text: str


def headline(explanation: Explanation) -> str:
    if death := _DEATHS.get(explanation.state):
        found = explanation.findings
        return f"{death} Its steps show {title(found[0], explanation)}." if found else death
    if explanation.findings:
        return f"{title(explanation.findings[0], explanation)}."
    if not explanation.steps:
        return "No step is on record, so it is too short to judge."
    if explanation.too_short:
        return f"Too short to judge: it has {counted(explanation.steps, 'step')}, and needs {MIN_STEPS} after warm-up."
    if explanation.step_time is None:
        return "Nothing was found, but most causes cannot be seen without watching."
    if not explanation.healthy:
        return "None of the known causes was found, but time is lost."
    if explanation.state == State.UNKNOWN:
        return "Its steps are healthy. The files do not say how the run ended."
    return "Healthy: no cause that was checked costs enough to act on."


def title(finding: Finding, explanation: Explanation) -> str:
    who = "all ranks" if len(finding.ranks) == explanation.ranks > 1 else units.ranks(finding.ranks)
    text = finding.cause + (f", {who}" if finding.ranks else "")
    costs = [units.seconds(finding.lost_seconds)] if finding.lost_seconds else []
    if costs and explanation.wall_seconds:
        costs[0] += f" ({units.share(min(1, (finding.lost_seconds or 0) / explanation.wall_seconds))} of the run)"
    costs += [units.joules(finding.lost_joules)] if finding.lost_joules else []
    return f"{text}: costs {' and '.join(costs)}" if costs else text


def short(explanation: Explanation) -> list[Paragraph]:
    """For the end of a run."""
    more = [_fix(finding) for finding in explanation.findings] + [Paragraph("Note", n) for n in explanation.notes]
    return [Paragraph("Verdict", headline(explanation)), *more[: not explanation.healthy]]


def paragraphs(explanation: Explanation) -> list[Paragraph]:
    """An empty one stands for a blank line."""
    blocks = [list(_accounts(explanation))]
    in_full = IN_FULL - bool(explanation.what_if)
    for place, finding in enumerate(explanation.findings):
        blocks += [[]] * (place <= in_full)
        blocks[-1].append(Paragraph(f"{place + 1}.", title(finding, explanation)))
        blocks[-1] += [Paragraph("", finding.evidence)] * (place < in_full) + [_fix(finding)] * (place < WITH_FIX)
    if not explanation.findings or explanation.state in _DEATHS:
        blocks.append([Paragraph("Verdict", headline(explanation))])
    if explanation.what_if:
        blocks.append([Paragraph("What if", _what_if(explanation.what_if))])
    blocks.append([Paragraph("Note", note) for note in explanation.notes] + _not_checked(explanation))
    return [paragraph for block in blocks if block for paragraph in (Paragraph("", ""), *block)][1:]


def _accounts(explanation: Explanation) -> Iterator[Paragraph]:
    e = explanation
    facts = [counted(e.steps, "step")] * bool(e.steps) + [f"on {counted(e.ranks, 'rank')}"] * bool(e.steps and e.ranks)
    facts += [f"over {e.nodes} nodes"] * ((e.nodes or 0) > 1) + [f"in {units.seconds(e.wall_seconds)}"] * (
        e.wall_seconds > 0
    )
    facts += [f"and {e.attempts} attempts"] * (e.attempts > 1)
    state = "imported" if e.state == State.UNKNOWN else f"{e.state} ({e.reason})" if e.reason else e.state
    yield Paragraph("Run", f"{e.name}: {', '.join(filter(None, [state, ' '.join(facts)]))}")
    if e.step_seconds:
        rate = f", {units.figure(e.samples_per_second)} samples/s" if e.samples_per_second else ""
        parts = f": {_shares(e.step_time, with_seconds=False)}" if e.step_time else ""
        yield Paragraph("Step", f"{units.seconds(e.step_seconds)}{rate}{parts}")
    if e.wall_seconds and (e.steps or e.time.other < e.wall_seconds):
        yield Paragraph("Time", _shares(msgspec.structs.asdict(e.time), with_seconds=True))
    if e.energy:
        yield Paragraph("Energy", _energy(e.energy))
    if e.transports and not e.steps:
        yield Paragraph("Network", units.listed(e.transports))


def _shares(parts: dict[str, float], *, with_seconds: bool) -> str:
    total = sum(parts.values())
    return ", ".join(
        f"{TIME_NAMES.get(name, name)} {units.seconds(seconds) if with_seconds else units.share(seconds / total)}"
        for name, seconds in sorted(parts.items(), key=lambda part: -part[1])
        if seconds >= MIN_SHARE * total > 0
    )


def _energy(energy: EnergyAccount) -> str:
    text = f"{units.joules(energy.joules)} on {counted(len(energy.by_gpu), 'GPU')}"
    if energy.joules_per_sample:
        text += f", {units.figure(energy.joules_per_sample)} J a sample"
    if waiting := energy.estimated_waiting_joules:
        text += f"; about {units.joules(waiting)} ({units.share(waiting / energy.joules)}) while waiting"
        most = max(energy.by_gpu.values(), key=lambda gpu: gpu.estimated_waiting_joules or 0)
        if len(energy.by_gpu) > 1:
            text += f", most on rank {most.rank} ({units.joules(most.estimated_waiting_joules or 0)})"
    return text


def _fix(finding: Finding) -> Paragraph:
    gain = f"({units.times(finding.predicted_speedup)} as fast) " if finding.predicted_speedup else ""
    return Paragraph("Fix", gain + finding.fix)


def _what_if(answer: WhatIf) -> str:
    asked = " ".join(f"{key}={value}" for key, value in answer.changes.items())
    figures = f"{units.times(answer.speedup)} as fast ({units.times(answer.low)} to {units.times(answer.high)})"
    return " ".join([f"{asked}: {figures}, with a step of {units.seconds(answer.step_seconds)}.", *answer.notes])


def _not_checked(explanation: Explanation) -> list[Paragraph]:
    by_reason = defaultdict(list)
    for cause, why in explanation.not_checked.items():
        by_reason[why].append(cause)
    text = "; ".join(f"{', '.join(causes)} ({why})" for why, causes in by_reason.items())
    if len(by_reason) > MAX_REASONS:
        text = f"{', '.join(explanation.not_checked)}; --json says why"
    return [Paragraph("Not checked", text)] if text else []
