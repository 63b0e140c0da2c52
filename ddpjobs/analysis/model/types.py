"""What `explain` returns. `--json` prints these, so their fields are public."""

from typing import Any

from msgspec import Struct

Figures = dict[str, Any]


class NotCheckable(Exception):
    """The run did not record what a check needs. The message tells the user what is missing."""


class TimeAccount(Struct, frozen=True, kw_only=True):
    """Seconds. They add up to the run's `wall_seconds`."""

    startup: float
    """From the start of each attempt to its first step, and from the script's end to the attempt's."""
    data: float
    """Waiting for batches."""
    compute: float
    """Forward, backward and the optimizer."""
    network: float
    """In each step, the least `sync` of any rank."""
    wait: float
    """The rest of `sync`, and barriers between steps."""
    eval: float
    checkpoint: float
    redone: float
    """What an attempt did after the point from which the next went on."""
    other: float


class GpuEnergy(Struct, frozen=True, kw_only=True):
    rank: int | None
    """The lowest rank that was pinned to it."""
    host: str
    name: str
    joules: float
    watts: float
    """The mean."""
    waiting_seconds: float | None
    """How long its ranks waited for others, for the network or for batches. None without the steps' phases."""
    estimated_waiting_joules: float | None


class EnergyAccount(Struct, frozen=True, kw_only=True):
    joules: float
    """Of the GPUs."""
    estimated_waiting_joules: float | None
    joules_per_sample: float | None
    cpu_joules: float | None
    """Of the nodes' CPUs, with other jobs' share."""
    by_gpu: dict[str, GpuEnergy]
    """By UUID."""


class Finding(Struct, frozen=True, kw_only=True):
    cause: str
    ranks: list[int]
    """The culprits, and not those that waited for them."""
    lost_seconds: float | None
    """Of `wall_seconds`. None where the run's data cannot price it."""
    lost_joules: float | None = None
    evidence: str
    fix: str
    figures: Figures
    predicted_speedup: float | None


class WhatIf(Struct, frozen=True, kw_only=True):
    changes: dict[str, str]
    speedup: float
    """How many times as fast the same epochs would train, start-up aside."""
    low: float
    high: float
    """A rerun should fall between the two, 8 times in 10 at least."""
    step_seconds: float
    extrapolates: bool
    """Whether it goes beyond what has been checked against reruns. `notes` then says how."""
    notes: list[str]


class Explanation(Struct, frozen=True, kw_only=True):
    """What was not measured is None."""

    name: str
    state: str
    reason: str
    ranks: int
    nodes: int | None
    attempts: int
    steps: int
    samples: int | None
    wall_seconds: float
    """Of all attempts, without the queue."""
    step_seconds: float | None
    """The mean step after warm-up."""
    samples_per_second: float | None
    step_time: dict[str, float] | None
    """That step's `data`, `compute`, `network`, `wait` and `other`, as means over the ranks."""
    between_steps: dict[str, float] | None
    """What `eval` and `checkpoint` add to each step. A speed-up counts them."""
    time: TimeAccount
    """The mean over the ranks."""
    time_by_rank: list[TimeAccount]
    recorded_ranks: list[int]
    """Those of `time_by_rank`: all, unless the traces of only some were imported."""
    energy: EnergyAccount | None
    transports: list[str]
    findings: list[Finding]
    """`non-finite` first, and then the costliest."""
    not_checked: dict[str, str]
    """For each cause that the run's data cannot decide, why."""
    too_short: bool
    """Whether it has too few steps for its speed to be judged."""
    healthy: bool
    """It did not fail or time out, could be judged, and has no finding and no other large loss."""
    notes: list[str]
    """Sentences that belong to the verdict. Large losses come first."""
    what_if: WhatIf | None = None
