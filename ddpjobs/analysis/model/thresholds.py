"""How large a loss must be to become a finding. Thresholds that only one cause uses are in that cause's module."""

import numpy as np

from ddpjobs.analysis.model.steady_steps import MIN_STEPS, SteadySteps
from ddpjobs.analysis.model.table import Floats

MIN_SHARE = 0.10
"""Of a step."""
MIN_SHARE_OF_A_SHORT_RUN = 0.15
"""Over a few seconds, two identical CPUs can differ by more than MIN_SHARE."""
SHORT_RUN_SECONDS = 30.0
MIN_SHARE_OF_A_FEW_STEPS = 0.2
"""For a trace of one or two steps, where noise does not average out."""
MIN_SECONDS = 0.002
"""Per step. Any DataLoader or all-reduce costs up to this much."""


def min_share(steps: SteadySteps) -> float:
    if steps.count < MIN_STEPS:
        return MIN_SHARE_OF_A_FEW_STEPS
    return MIN_SHARE_OF_A_SHORT_RUN if steps.total < SHORT_RUN_SECONDS else MIN_SHARE


def recurs(losses: Floats, steps: SteadySteps, share: float) -> bool:
    """Whether the steps lose `share` of their time, and not only because of one stall."""
    limit = max(share * steps.mean, MIN_SECONDS)
    others = np.sort(losses)[:-1] if len(losses) > 2 else losses
    return bool(losses.mean() >= limit and others.mean() >= limit / 2)
