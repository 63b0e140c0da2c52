"""The speed of runs that train at the same time, for gpu-check and the benchmarks."""

from collections.abc import Sequence

import ddpjobs

WARM_UP_STEPS = 3


def steps_per_second(runs: Sequence[ddpjobs.Results]) -> list[float]:
    """For each run of one rank, over the time in which all of them trained. One that ends last would be alone then."""
    warm = [run.steps[WARM_UP_STEPS:].assign(end=lambda steps: steps["start"] + steps["seconds"]) for run in runs]
    first, last = max(steps["start"].min() for steps in warm), min(steps["end"].max() for steps in warm)
    shared = [steps["seconds"][(steps["start"] >= first) & (steps["end"] <= last)] for steps in warm]
    if any(seconds.empty for seconds in shared):
        raise RuntimeError(f"the {len(runs)} runs never trained all at the same time")
    return [1 / seconds.mean() for seconds in shared]
