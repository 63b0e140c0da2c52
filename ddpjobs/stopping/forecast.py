"""Forecasts, from measured times, how long the job needs to reach its next chance to stop, and to stop there."""

import math
import statistics
from collections import deque
from concurrent.futures import Future
from enum import Enum
from typing import Literal, NamedTuple

from ddpjobs.config.settings import Settings
from ddpjobs.util.durations import parse_duration, parse_interval

SLACK = 1.25
"""The factor on a measured step, gap, save and shut-down."""
EPOCH_SLACK = 1.05
"""Whole epochs vary less."""
MIN_MARGIN_SECONDS = 2.0
MARGIN_SHARE, MAX_MARGIN_SECONDS = 0.002, 30.0
"""A long job also adds this share of its limit to the margin."""
RESERVE_SHARE = 0.005
WORK_PER_SAVE = 250
"""By default, the time between two saves is this many times the cost of one. Saves then take 0.4% of the run."""
MIN_INTERVAL_SECONDS = 5.0
WORK_PER_FLUSH = 5
"""The file system is shared, so a run writes to it for a fifth of the time at most."""
LONG_INTERVAL_SECONDS, MIN_WORK_PER_SAVE = 3600.0, 20
"""A failure costs too much after more than an hour, so a slow save may take up to a twentieth of the run."""

Segment = Literal["steps", "gap", "lead"]
"""The work between two votes. A `gap` begins at a loop's last step, and a `lead` at an epoch's start."""


class SavePurpose(Enum):
    PERIODIC = "training goes on, so the checkpoint may be written in the background"
    FIRST = "as a periodic one, but training waits for it, to learn that it works and how long it takes"
    LAST = "training ends or pauses, so there is nothing to overlap with"


class Flush(NamedTuple):
    """The part of an asynchronous save that ran in the background."""

    seconds: float
    slowdown: float = 0.0
    """The seconds that training lost to it."""


class Costs(NamedTuple):
    """Seconds. Zero means not measured."""

    step: float = 0.0
    """The latest step time, or the usual one if that is longer."""
    usual_step: float = 0.0
    spike: float = 0.0
    """What may come on top of the usual steps, such as an evaluation inside the loop."""
    gap: float = 0.0
    lead: float = 0.0
    save: float = 0.0
    """From the start of a save until its checkpoint counts."""
    save_cost: float = 0.0
    """What a periodic save takes from training: its stall, and the slowdown by its flush."""
    flush: float = 0.0
    """The part of a periodic save that runs in the background."""
    flush_left: float = 0.0
    """The rest of the flush that is under way. The next save cannot start before it has ended."""
    seconds_per_fault: float = 0.0
    """The run's time so far, over the number of its attempts that a fault has ended."""


def default_interval(costs: Costs) -> float:
    """The seconds between two saves, where `checkpoint_every` is not set."""
    cost = costs.save_cost or costs.save
    longest = max(LONG_INTERVAL_SECONDS, MIN_WORK_PER_SAVE * cost)
    by_cost = max(min(WORK_PER_SAVE * cost, longest), MIN_INTERVAL_SECONDS)
    if costs.seconds_per_fault:  # Young's formula: the interval at which saves and lost steps cost least together.
        by_cost = min(by_cost, math.sqrt(2 * cost * costs.seconds_per_fault))
    return max(by_cost, WORK_PER_FLUSH * costs.flush)


class _Worst:
    """The largest sample while it is recent, and later the second largest. So a single stall is forgotten."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._largest = self._second = 0.0
        self._age = 0

    def add(self, seconds: float) -> None:
        self._age = 0 if seconds >= self._largest else self._age + 1
        self._second, self._largest = sorted((self._second, self._largest, seconds))[1:]

    @property
    def value(self) -> float:
        return self._largest if self._age < self._memory else self._second


class Timings:
    """One rank's measurements."""

    def __init__(self, save: float = 0.0, gap: float = 0.0, save_cost: float = 0.0, flush: float = 0.0) -> None:
        self._steps: deque[float] = deque(maxlen=5)
        self._saves = deque([save], maxlen=3)
        self._periodic = deque([(save_cost, flush)] if save_cost else [], maxlen=3)
        self._flushing: tuple[Future[Flush], float, float] | None = None
        """The flush that is under way, its save's stall, and when the stall ended."""
        self._spikes, self._gaps = _Worst(memory=2000), _Worst(memory=20)
        self._gaps.add(gap)
        self._faults, self._run_began = 0, 0.0
        self.forget_leads()

    def note_faults(self, faults: int, run_began: float) -> None:
        """`run_began` is the clock's reading at this attempt's start, less the length of the earlier attempts."""
        self._faults, self._run_began = faults, run_began

    def forget_leads(self) -> None:
        self._leads = _Worst(memory=20)
        self._last_leads: deque[float] = deque(maxlen=3)

    def add_first_step(self, seconds: float) -> None:
        """A new loop may have steps of any length, and its first is seldom the quickest."""
        self._steps.clear()
        self._steps.append(seconds)

    def add(self, segment: Segment, seconds: float, steps: int) -> None:
        if segment == "steps" and steps:
            if self._steps:
                self._spikes.add(seconds - steps * statistics.median_low(self._steps))
            self._steps.append(seconds / steps)
        elif segment == "gap":
            self._gaps.add(seconds)
        elif segment == "lead":
            if len(self._last_leads) == 1:  # The first held the warm-up.
                self._leads = _Worst(memory=20)
            self._leads.add(seconds)
            self._last_leads.append(seconds)

    def add_save(self, seconds: float, *, is_periodic: bool = True) -> None:
        """For a save that blocked. The last one of an attempt says nothing about the cost of the periodic ones."""
        self._note_flush()
        self._saves.append(max(seconds, 1e-6))
        if is_periodic:
            self._periodic.append((seconds, 0.0))

    def add_async_save(self, stall: float, flush: Future[Flush], now: float) -> None:
        self._note_flush()
        self._flushing = flush, stall, now

    def _note_flush(self) -> None:
        if self._flushing and self._flushing[0].done():
            flush, stall = self._flushing[0].result(), self._flushing[1]
            self._saves.append(stall + flush.seconds)
            self._periodic.append((stall + flush.slowdown, flush.seconds))
            self._flushing = None

    def costs(self, now: float) -> Costs:
        self._note_flush()
        save, flush_left = max(self._saves), 0.0
        if self._flushing:  # A flush that is overdue is taken to be half done.
            _, stall, began = self._flushing
            elapsed = max(now - began, 1e-6)
            flush_left = save - elapsed if elapsed < save else elapsed
            save = max(save, stall + elapsed)
        save_cost, flush = map(statistics.median, zip(*self._periodic or [(0.0, 0.0)], strict=True))
        steps, leads = self._steps or [0.0], self._last_leads
        usual = statistics.median_low(steps)
        growth = max(0.0, min(leads[2] - leads[1], leads[1] - leads[0])) if len(leads) == 3 else 0.0
        lead = self._leads.value + growth
        step = max(steps[-1], usual)
        per_fault = (now - self._run_began) / self._faults if self._faults else 0.0
        saving = save, save_cost, flush, flush_left, per_fault
        return Costs(step, usual, self._spikes.value, self._gaps.value, lead, *saving)


class Policy:
    """The settings that concern saving and stopping, in seconds. They are the same on every rank."""

    def __init__(self, settings: Settings, limit: float, shutdown: float) -> None:
        """`limit` is the attempt's time, as it stood at the start."""
        self.on_limit, self.shutdown = settings.on_limit, shutdown
        self.limit = limit if limit < math.inf else 0.0
        self.reserve = parse_duration(settings.reserve) if settings.reserve else None
        self.every = parse_interval(settings.checkpoint_every) if settings.checkpoint_every else None

    def pauses(self, can_save: bool) -> bool:
        """Whether the ranks exit the script at the limit. Otherwise its loops end, and the code after them runs."""
        return self.on_limit == "requeue" if self.on_limit else can_save

    def save_seconds(self, costs: Costs) -> float:
        if self.every:
            return self.every.seconds
        return math.inf if costs.flush_left else default_interval(costs)

    def seconds_to_stop(self, costs: Costs, can_save: bool) -> float:
        """From the decision until the attempt is over."""
        margin = max(MIN_MARGIN_SECONDS, 1 + SLACK * self.shutdown)
        margin += min(MARGIN_SHARE * self.limit, MAX_MARGIN_SECONDS)
        seconds = margin + (SLACK * (costs.flush_left + costs.save) if can_save else 0.0)
        if self.pauses(can_save):
            return seconds + (self.reserve or 0.0)
        # The rest of the epoch's code will run, and then the final evaluation, which is likely to take as long.
        reserve = RESERVE_SHARE * self.limit + costs.gap if self.reserve is None else self.reserve
        return seconds + SLACK * costs.gap + reserve

    def seconds_for_steps(self, costs: Costs, can_save: bool, steps: int, *, may_end_loop: bool) -> float:
        """The time for more steps and then a stop. After a loop's last step, a stop waits for the next boundary."""
        gap = costs.gap if may_end_loop and self.pauses(can_save) else 0.0
        ahead = max(SLACK * steps * costs.step, SLACK * steps * costs.usual_step + costs.spike)
        return ahead + SLACK * gap + self.seconds_to_stop(costs, can_save)

    def seconds_for_lead(self, costs: Costs, can_save: bool) -> float:
        """The time from a boundary to the next vote, and for a stop there."""
        return EPOCH_SLACK * costs.lead + self.seconds_to_stop(costs, can_save)
