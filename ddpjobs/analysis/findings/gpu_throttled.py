"""gpu-throttled: heat or a power limit lowers a GPU's clock."""

import numpy as np

from ddpjobs.analysis.model import gpus
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Finding
from ddpjobs.util import units
from ddpjobs.util.text import counted

MIN_CUT = 0.1
"""Of the clock."""
MIN_CUT_BY_POWER = 0.2
"""A GPU at full load reaches its power limit by design, and gives up some of its boost clock."""


def gpu_throttled(run: RunData) -> Finding | None:
    if not len(samples := gpus.with_clocks(run.once(gpus.gpu_samples))):
        raise gpus.no_gpu_data(run, gpus.NO_CLOCKS)
    throttled = {}
    for (uuid,), own in samples.groups("uuid"):
        gpu = gpus.Throttling(own, float(np.fmax(own["max_sm_clock"], own["sm_clock"]).max()))
        is_used = own.first("rank") >= 0 or run.is_imported
        if is_used and gpu.cut >= (MIN_CUT_BY_POWER if gpu.is_power_limit else MIN_CUT):
            throttled[uuid] = gpu
    if not throttled:
        return None

    pinned, worst = run.per_rank("gpu_uuid"), max(throttled.values(), key=lambda gpu: gpu.cut)
    shares = {rank: throttled[uuid].cut for rank, uuid in enumerate(pinned) if uuid in throttled}
    lost, speedup = gpus.cost_of_lost_compute(run, shares)
    evidence, fix = worst.describe(), units.sentence(worst.request)
    if len(throttled) > 1:
        evidence += f" Throttling also slowed {counted(len(throttled) - 1, 'other GPU')}."
    if worst.is_power_limit and len(throttled) >= len(set(samples["uuid"].tolist()) & set(pinned or throttled)):
        speedup = None  # Every GPU is at its limit, so another node would be no faster.
    elif hosts := ",".join(dict.fromkeys(gpu.host for gpu in throttled.values() if gpu.host)):
        fix = f'Add exclude = "{hosts}" under [sbatch] in the template, and {worst.request}'
    return Finding(
        cause="gpu-throttled",
        ranks=sorted(shares),
        lost_seconds=lost,
        evidence=evidence,
        fix=fix,
        figures={"gpus": list(throttled), "max_sm_clock": worst.full_clock} | worst.figures,
        predicted_speedup=speedup,
    )
