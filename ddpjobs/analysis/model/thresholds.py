"""When a loss is worth a finding. A cause's further thresholds stand beside it."""

import numpy as np

from ddpjobs.analysis.model.steady_steps import MIN_STEPS, SteadySteps
from ddpjobs.analysis.model.table import Floats

MIN_SHARE, MIN_SHARE_OF_A_SHORT_RUN = 0.10, 0.15
"""Of a step. Over a few seconds, two equal CPUs can differ by more than the first."""
SHORT_RUN_SECONDS = 30.0
MIN_SHARE_OF_A_FEW_STEPS = 0.2
"""As in a trace of one step, where nothing averages out."""
MIN_SECONDS = 0.002
"""Of a step. Below it lies what any loader or exchange costs."""


def min_share(steps: SteadySteps) -> float:
    if steps.count < MIN_STEPS:
        return MIN_SHARE_OF_A_FEW_STEPS
    return MIN_SHARE_OF_A_SHORT_RUN if steps.total < SHORT_RUN_SECONDS else MIN_SHARE


def recurs(losses: Floats, steps: SteadySteps, share: float) -> bool:
    """Whether the steps lose that share of their time, and not just by one stall."""
    least = max(share * steps.mean, MIN_SECONDS)
    others = np.sort(losses)[:-1] if len(losses) > 2 else losses
    return bool(losses.mean() >= least and others.mean() >= least / 2)
