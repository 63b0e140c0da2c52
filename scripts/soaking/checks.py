"""What must hold of a run's folder, whatever has happened to the run."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import torch

import ddpjobs


class Harm(Exception):
    """A promise that ddpjobs has broken."""


class Outcome(NamedTuple):
    weights: str
    losses: list[list[float]]
    """Each rank's, from its `job.state`."""
    records: list[Any]


def check_results_file(run: Path) -> None:
    """It is read to its last value with plain h5py, so that nothing can build it again."""
    if not (path := run / "results.h5").exists():
        return

    def read(_name: str, thing: object) -> None:
        if isinstance(thing, h5py.Dataset):
            thing[...]

    try:
        with h5py.File(path) as file:
            file.visititems(read)
            file["steps/seconds"], file.attrs["state"]
    except (OSError, KeyError, RuntimeError) as error:
        raise Harm(f"{path.name} of {run.name} does not open: {error}") from None


def outcome(run: Path) -> Outcome:
    final, results = torch.load(run / "checkpoints" / "final.pt", weights_only=True), ddpjobs.load(run)
    steps, metrics = results.dense_steps, results.arrays("metrics")
    return Outcome(
        hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in final["model"].values())).hexdigest(),
        [rank["state"]["value"]["losses"] for rank in final["ddpjobs"]["ranks"]],
        [steps["samples"].tolist(), sorted(zip(metrics["step"], metrics["rank"], metrics["value"], strict=True))],
    )


def check_completed_run(run: Path, expected: Outcome, *, has_all_records: bool) -> None:
    """A full disk may cost records. A kill costs none, since the steps after the last checkpoint are done again."""
    found = outcome(run)
    if (found.weights, found.losses) != (expected.weights, expected.losses):
        raise Harm(f"{run.name} has other weights or losses than the undisturbed run")
    if has_all_records and found.records != expected.records:
        raise Harm(f"{run.name} has other steps or metrics on record than the undisturbed run")
    if temporaries := [path.name for pattern in (".*.*", "checkpoints/.*") for path in run.glob(pattern)]:
        raise Harm(f"{run.name} is left with unfinished files: {', '.join(temporaries)}")
