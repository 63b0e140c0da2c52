"""What the findings about GPUs have in common."""

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import SteadySteps
from ddpjobs.analysis.model.table import Floats, Rows
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.util.log import suppress_and_log


def samples_of(run: RunData, table: str = "gpus") -> Rows:
    """Those of the training, if it has any."""
    rows = run.latest(table)
    during = run.in_training(rows, "time")
    return during if len(run.in_training(run.latest("gpus"), "time")) else rows


def no_gpu(run: RunData, otherwise: str) -> NotCheckable:
    has_gpus = run.is_on_gpus or len(run.latest("gpus")) or any(run.per_rank("gpu"))
    return NotCheckable(otherwise if has_gpus else "no GPU is on record" if run.is_imported else "no GPU")


def price(run: RunData, shares: dict[int, float]) -> tuple[float | None, float | None]:
    """The lost seconds and the speed-up, if these ranks lose these shares of their time for computing."""
    with suppress_and_log(NotCheckable):
        steps: SteadySteps = run.steps
        saved: Floats = np.zeros_like(steps.compute)
        for rank, share in shares.items():
            saved[rank] = steps.compute[rank] * share
        if shares:
            return steps.run_total(gain := float(steps.gain(saved).mean())), steps.speedup(gain)
    return None, None


def short_name(gpu: str) -> str:
    return gpu[:12] if gpu.startswith("GPU-") else gpu
