"""The table of runs that `status` and a sweep's live view print. For a sweep, it also shows where each run ran."""

from collections.abc import Iterable, Sequence

from ddpjobs.cli.output import format_table, short_path
from ddpjobs.launch.status import Status
from ddpjobs.util.durations import format_duration
from ddpjobs.util.text import listed_numbers

_UUID_SHOWN = len("GPU-12345678")


def status_table(statuses: Sequence[Status]) -> str:
    columns = {
        "RUN": [short_path(entry.dir) for entry in statuses],
        "STATE": [entry.state for entry in statuses],
        "JOB": [entry.job_id or "-" for entry in statuses],
        "RANKS": [str(entry.ranks) for entry in statuses],
        "STEP": [str(entry.step or "-") for entry in statuses],
        "TIME": ["-" if entry.seconds is None else format_duration(entry.seconds) for entry in statuses],
    }
    placement = {
        "HOST": [entry.slot.host if entry.slot else _joined(one.host for one in entry.placement) for entry in statuses],
        "CORES": [listed_numbers(entry.slot.cores) if entry.slot else "" for entry in statuses],
        "GPU GIVEN": list(map(_assigned_gpus, statuses)),
        "SEEN ON": list(map(_observed_gpus, statuses)),
    }
    columns |= {name: [cell or "-" for cell in cells] for name, cells in placement.items() if any(cells)}
    columns["REASON"] = [entry.reason for entry in statuses]
    return format_table([list(columns), *zip(*columns.values(), strict=True)])


def _joined(texts: Iterable[str]) -> str:
    return ",".join(dict.fromkeys(texts))


def _assigned_gpus(entry: Status) -> str:
    gpus = [one.gpu for one in entry.placement] or (entry.slot.gpus if entry.slot else ())
    entries = _joined(gpu[:_UUID_SHOWN] for gpu in gpus)
    uuids = _joined(one.gpu_uuid[:_UUID_SHOWN] for one in entry.placement if one.gpu_uuid)
    return f"{entries} ({uuids})" if uuids and uuids != entries else entries


def _observed_gpus(entry: Status) -> str:
    """The GPUs on which NVML saw the run's processes."""
    if not entry.placement:
        return ""
    seen = _joined(uuid[:_UUID_SHOWN] for one in entry.placement for uuid in one.seen_on)
    if any(one.ok is False for one in entry.placement):
        return f"{seen} WRONG"
    return seen or "not seen"
