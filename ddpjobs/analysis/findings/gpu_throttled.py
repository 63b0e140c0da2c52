"""gpu-throttled: power or heat cuts the clock."""

import numpy as np

from ddpjobs.analysis.model.gpus import no_gpu, price, samples_of, short_name
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Rows
from ddpjobs.analysis.model.types import Finding
from ddpjobs.util import units
from ddpjobs.util.text import counted

MIN_CUT, MIN_CUT_BY_POWER = 0.1, 0.2
"""Of the clock. A GPU at full load meets its power limit by design, and gives up some of its boost."""

POWER_CAP = 0x4
REASONS = {POWER_CAP: "its power limit", 0x8: "a hardware slowdown", 0x60: "heat", 0x80: "the power brake"}


def reasons_in(samples: Rows) -> list[str]:
    return [reason for bits, reason in REASONS.items() if (samples["throttle"] & bits).any()]


def gpu_throttled(run: RunData) -> Finding | None:
    gpus = samples_of(run).measured("throttle").measured("sm_clock")
    if not len(gpus):
        raise no_gpu(run, "the GPUs' clocks and the reasons for them are not on record")
    cuts: dict[str, tuple[float, float, Rows]] = {}
    for (uuid,), own in gpus.groups("uuid"):
        full = float(np.fmax(own["max_sm_clock"], own["sm_clock"]).max())
        is_cut = own["throttle"] & sum(REASONS) > 0
        cut = float(((1 - own["sm_clock"] / max(full, 1)) * is_cut).mean())
        by_power = not (own["throttle"] & (sum(REASONS) - POWER_CAP)).any()
        if cut >= (MIN_CUT_BY_POWER if by_power else MIN_CUT) and (own["rank"][0] >= 0 or run.is_imported):
            cuts[uuid] = cut, full, own.take(is_cut)
    if not cuts:
        return None

    pinned = run.per_rank("gpu_uuid")
    shares = {rank: cuts[uuid][0] for rank, uuid in enumerate(pinned) if uuid in cuts}
    uuid = max(cuts, key=lambda uuid: cuts[uuid][0])
    (cut, full, own), (lost, speedup) = cuts[uuid], price(run, shares)
    reasons = reasons_in(own)
    clock, host = float(own["sm_clock"].mean()), str(own["host"][0])
    evidence = f"{short_name(uuid)}{f' on {host}' * bool(host)} runs at {clock:,.0f} of {full:,.0f} MHz in"
    evidence += f" {units.share(len(own) / len(gpus.where(uuid=uuid)))} of its samples,"
    evidence += f" held back by {units.listed(reasons)}"
    for name, unit in (("power_limit", "W at most"), ("temperature", "degrees C")):
        evidence += f", at {np.nanmax(own[name]):.0f} {unit}" if np.isfinite(own[name]).any() else ""
    evidence += f". So {'is' if len(cuts) == 2 else 'are'} {counted(len(cuts) - 1, 'other')}." if len(cuts) > 1 else "."
    hosts = ",".join(dict.fromkeys(filter(None, (str(rows["host"][0]) for *_, rows in cuts.values()))))
    ask = "about its power limit" if reasons == [REASONS[POWER_CAP]] else "to check its cooling and power supply"
    fix = f'exclude = "{hosts}" under [sbatch], and ask the site {ask}' if hosts else f"ask the site {ask}"
    if reasons == [REASONS[POWER_CAP]] and len(cuts) >= len(set(gpus["uuid"].tolist()) & set(pinned or cuts)):
        fix, speedup = "all the job's GPUs are at their limit, so ask the site whether it can be raised", None
    return Finding(
        cause="gpu-throttled",
        ranks=sorted(shares),
        lost_seconds=lost,
        evidence=evidence,
        fix=fix,
        figures={"gpus": list(cuts), "sm_clock": clock, "max_sm_clock": full, "cut": cut, "reasons": reasons},
        predicted_speedup=speedup,
    )
