"""Reads a rank's records as they are written, and warns at once of what spoils the result."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence

from ddpjobs.observe.steps.repeats import Repeats
from ddpjobs.store.control_files import read_record, write_record
from ddpjobs.store.live_warnings import LiveWarnings
from ddpjobs.store.repeats import REPEATS, describe_repeat
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.schema import CHECKSUMS, LOSSES, NETWORK, STEPS, SYMPTOMS, TRAINING, Row, Table
from ddpjobs.util import comm_hooks
from ddpjobs.util.log import suppress_and_log

BAD_LOSSES = 10
"""In a row. A GradScaler, or the script, may skip a few steps and recover."""
MAX_GAP_SECONDS = 60.0
"""Between two looks at rank 0's checksums. The gap grows with the job's age."""
_KEPT_CHECKSUMS = 64
_SYNC = [column.name for column in STEPS.columns].index("sync")

_Checksums = dict[str, int]
"""By what was summed."""


class LiveChecks:
    def __init__(self, folder: RunFolder, attempt: int, rank: int, size: int, repeats: Repeats) -> None:
        self._rank, self._size, self._repeats = rank, size, repeats
        self._warn = LiveWarnings(folder, attempt, rank).warn
        self._path = folder.attempt_logs(attempt) / "checksums.json"
        """Rank 0's latest, for the other ranks to compare with theirs."""
        self._bad_losses: list[int] = []
        self._weights: deque[tuple[int, str, int]] = deque(maxlen=_KEPT_CHECKSUMS)
        """Those that are yet to be compared with rank 0's."""
        self._samples: _Checksums = {}
        self._published: _Checksums = {}
        self._differing: list[int] = []
        self._has_ddp = self._is_local_sgd = self._were_equal = self._has_compared_samples = False
        self._seconds = self._sync_seconds = 0.0
        self._began = self._compared = time.monotonic()

    def read(self, tables: Mapping[Table, Sequence[Row]], is_last: bool) -> None:
        self._has_ddp |= any(row[0] == "latency" for row in tables.get(NETWORK, ()))
        self._is_local_sgd |= any(row[-1] in comm_hooks.LOCAL_SGD for row in tables.get(TRAINING, ()))
        for row in tables.get(STEPS, ())[-8:]:
            self._seconds += row[3]
            self._sync_seconds += row[_SYNC]
        self._check_losses(tables.get(LOSSES, ()))
        for name, source, step, value, count, total in tables.get(CHECKSUMS, ()):
            if name == "weights":
                self._weights.append((step, f"weights {source} {step} {count} {total}", value))
            elif name == "nan weights":
                self._warn_of_nan(f"The weights contained NaN by step {step}.")
            elif name in ("indices", "first samples"):
                self._samples.setdefault(name, hash((value, count, total)))
        for name, _, _, count, total, subject, detail in tables.get(SYMPTOMS, ()):
            if name in REPEATS and subject and 2 * count > total:
                self._warn("repeated-data", "{} {}.".format(*describe_repeat(name, subject, detail)))
        now = time.monotonic()
        if self._size > 1 and (is_last or now - self._compared > min((now - self._began) / 20, MAX_GAP_SECONDS)):
            self._compared = now
            if (epoch := self._repeats.first_epoch) and epoch.batches:
                self._samples["start"] = hash((epoch.batches[0], *epoch.order[:8]))
            self._compare() if self._rank else self._publish()

    def _check_losses(self, rows: Sequence[Row]) -> None:
        for step, value, count in rows:
            if math.isfinite(value):
                self._bad_losses.clear()
            elif count and len(self._bad_losses) < BAD_LOSSES:
                self._bad_losses.append(step)
        if len(self._bad_losses) == BAD_LOSSES:
            self._warn_of_nan(
                f"The loss on rank {self._rank} has been NaN or infinite since step {self._bad_losses[0]}."
            )

    def _warn_of_nan(self, what: str) -> None:
        fix = "Cancel the job, and run ddpjobs explain for where it began and for the last good checkpoint."
        self._warn("non-finite", f"{what} {fix}")

    def _publish(self) -> None:
        if (checksums := {key: value for _, key, value in self._weights} | self._samples) != self._published:
            with suppress_and_log(OSError):
                write_record(self._path, checksums)
            self._published = checksums

    def _compare(self) -> None:
        if not self._weights and self._has_compared_samples:
            return
        theirs: _Checksums = read_record(self._path, _Checksums) or {}
        self._compare_samples(theirs)
        for step, key, value in [checksum for checksum in self._weights if checksum[1] in theirs]:
            self._weights.remove((step, key, value))
            self._were_equal |= value == theirs[key]
            self._differing = [] if value == theirs[key] else [*self._differing[:1], step]
            # Without DDP, ranks that communicate may each hold a different part of the model.
            are_replicas = self._has_ddp or self._were_equal or self._sync_seconds < self._seconds / 100
            if len(self._differing) > 1 and are_replicas and not self._is_local_sgd:
                self._warn(
                    "replicas-diverged",
                    f"The weights on ranks 0 and {self._rank} have differed since step {self._differing[0]}, so the"
                    " ranks train separate models. Run ddpjobs explain for the cause and the fix.",
                )

    def _compare_samples(self, theirs: _Checksums) -> None:
        self._has_compared_samples = "start" in theirs and "start" in self._samples
        same = {name for name, value in self._samples.items() if theirs.get(name) == value}
        if self._has_ddp and ("start" in same or {"indices", "first samples"} <= same):
            self._warn(
                "duplicated-data",
                f"Ranks 0 and {self._rank} train on the same samples. Give each rank its own, with a"
                " DistributedSampler or by splitting the IterableDataset by rank.",
            )
