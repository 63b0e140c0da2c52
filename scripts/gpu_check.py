"""Runs small jobs on real GPUs, and compares what ddpjobs recorded with what they are known to do.

  pinning     the GPU that CUDA used, against the recorded one and the one on which NVML saw the process
  nccl        a planted delay against the other rank's sync phase; the network probe; the transport
  compress    16-bit gradients over NCCL, after rebalance and accumulate, against one process's
  timing      the phases against kernels of known length, while the host runs ahead
  energy      the recorded joules against the job's own power readings
  host-syncs  the recorded lines and counts against the planted ones
  unchanged   the weights with and without watching, under AMP, checkpointing and a CUDA graph
  resume      a killed and resumed Job against an uninterrupted one
  packing     each packed run's GPU against where CUDA ran and NVML saw it
  neighbours  the host syncs of gpu-neighbours against known counts, and its speed alone and with neighbours

A line that begins with `note` has no known answer, or says what this machine cannot show. No GPU setting is changed, so
exclusive mode is checked only where it is set. Run this without MPS, which lets runs share an exclusive GPU.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import ddpjobs
from concurrent_speed import steps_per_second

JOBS = Path(__file__).parent / "gpu_checks"
DEVICE = "cuda"
SHARED_MODE, EXCLUSIVE_MODES = 0, (1, 3)
NEIGHBOURS_STEPS, NEIGHBOURS_WAITS = 600, {"every-op": 97, "none": 0}
UNSEEN = "In a container with its own process ids, NVML gives the host's, which cannot be matched."

Finding = tuple[bool | None, str]
"""None is for a note: a figure with no known answer, or what this machine cannot show."""


class Bench:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def run(self, job: str, *args: str, ranks: int = 1, **keys: Any) -> tuple[ddpjobs.Results, list[dict[str, Any]]]:
        """The results, and what each rank has to tell."""
        folder = self._new_folder(job)
        run = ddpjobs.run(JOBS / f"{job}.py", args, ranks=ranks, device=DEVICE, time="2m", dir=folder, **keys)
        if "crash" in args:
            run = ddpjobs.resume(folder, wait=True)
        told = told_by(run, int("crash" in args))
        return run.results(), told

    def pack(self, script: str | Path, count: int, *args: object, **keys: Any) -> list[ddpjobs.Run]:
        """That many runs of one rank, which differ in their seed. It raises unless all completed with no warning."""
        folder, grid = self._new_folder(Path(script).stem), {"seed": range(count)}
        runs = ddpjobs.sweep(script, grid, args, local=True, device=DEVICE, time="10m", dir=folder, **keys).runs
        for run in runs:
            told_by(run)
        return runs

    def _new_folder(self, job: str) -> Path:
        return self._folder / f"{job}-{len(list(self._folder.iterdir()))}"


def told_by(run: ddpjobs.Run, attempt: int = 0) -> list[dict[str, Any]]:
    """It raises unless the run completed with no warning."""
    logs = [path.read_text() for path in sorted(run.dir.glob(f"logs/attempt-{attempt}/rank-*.log"))]
    if run.state != "completed":
        raise RuntimeError(f"{run.dir.name} ended as {run.state}: {run.reason}\n{''.join(logs)[-2000:]}")
    if warnings := [line for log in logs for line in log.splitlines() if "The job goes on" in line]:
        raise RuntimeError(warnings[0])
    told = [line for log in logs for line in log.splitlines() if line.startswith("TOLD ")]
    return [json.loads(line.removeprefix("TOLD ")) for line in told]


def near(what: str, found: float, known: float, tolerance: float, unit: str) -> Finding:
    return abs(found - known) <= tolerance * known, f"{what}: {found:.1f} {unit} recorded, {known:.1f} known"


def pinning(bench: Bench) -> Iterator[Finding]:
    for pin in ("node", "rank"):
        results, told = bench.run("placed", ranks=min(torch.cuda.device_count(), 8), pin=pin)
        cudas, ours = [rank["uuid"] for rank in told], results.ranks["gpu_uuid"].tolist()
        is_mig = bool(results.gpus["mig"].any())
        yield (
            len(set(cudas)) == len(cudas) and (is_mig or cudas == ours),
            f"pin = {pin}: CUDA ran on {', '.join(cudas)}",
        )
    seen = results.gpu_processes.query("rank >= 0")
    pairs = set(zip(seen["rank"], seen["uuid"], strict=True))
    if pairs:
        yield pairs == set(enumerate(ours)), "NVML saw each rank on its own GPU, and on no other"
    else:
        yield None, f"NVML shows no process of the job. {UNSEEN}"


def nccl(bench: Bench) -> Iterator[Finding]:
    results, told = bench.run("exchange", ranks=2, share_gpus=True)
    network = results.network.query("rank == 0").set_index("name")
    transports = results.network.query("name == 'transport'")["detail"].unique()
    yield len(transports) > 0, f"two ranks on {told[0]['gpus']} GPU, over {', '.join(transports)}"
    latency, bandwidth = (network["value"][name] for name in ("latency", "bandwidth"))
    probed = network["detail"]["bandwidth"] == "nccl" and bandwidth > 0
    yield probed, f"the probe: {latency * 1e6:.0f} us, {bandwidth / 1e9:.2f} GB/s"
    steps = results.steps.query("step > 2").assign(late=lambda steps: steps["step"] % 2 == 1)
    medians = steps.groupby(["rank", "late"])[["forward", "sync"]].median().to_numpy() * 1000
    yield near("a delay in rank 1's forward pass", medians[3, 0] - medians[2, 0], told[0]["delay"], 0.1, "ms")
    yield near("the same delay, in rank 0's sync phase", medians[1, 1] - medians[0, 1], told[0]["delay"], 0.1, "ms")
    sums = results.checksums.query("name == 'weights'").groupby("step")["value"]
    yield len(sums) > 0 and bool((sums.nunique() == 1).all()), f"the ranks' weights agree at {len(sums)} steps"


def compress(bench: Bench) -> Iterator[Finding]:
    _, told = bench.run("compressing", ranks=2, share_gpus=True)
    for name, most in (("fp16", 0.003), ("bf16", 0.02)):
        errors = [rank["errors"][name] for rank in told]
        yield all(error < most for error in errors), f"{name}: off by {max(errors):.1e} of the largest gradient"


def timing(bench: Bench) -> Iterator[Finding]:
    results, (told,) = bench.run("timed")
    steps = results.steps.query("step > 2").median(numeric_only=True) * 1000
    for phase, known in told["kernels"].items():
        yield near(f"a kernel in {phase}", steps[phase], known, 0.1, "ms")
    yield (
        steps["data"] < told["loading"] / 10,
        f"{told['loading']} ms of hidden loading: {steps['data']:.2f} ms recorded",
    )
    yield (
        told["host"] < told["gpu"] / 2,
        f"the host ran ahead: done in {told['host']:.2f} s, the GPU in {told['gpu']:.2f}",
    )
    last = results.steps.iloc[-1]
    yield abs(error := last["start"] + last["seconds"] - told["end"]) < 0.01, f"the end is off by {error * 1e3:.1f} ms"
    yield results.host_syncs["count"].tolist() == [0], "no wait for the GPU was counted"


def energy(bench: Bench) -> Iterator[Finding]:
    results, (told,) = bench.run("burning", sample_every="200ms")
    gpus = results.gpus
    first, last = np.interp(told["times"], gpus["time"], gpus["energy"])
    yield near("energy, beside the job's own readings of the power", last - first, told["joules"], 0.1, "J")
    busy = gpus[gpus["time"].between(*told["times"])].median(numeric_only=True)
    yield busy["utilization"] > 50, f"{gpus['name'][0]}: {busy['power']:.0f} W at {busy['sm_clock']:.0f} MHz"


def host_syncs(bench: Bench) -> Iterator[Finding]:
    results, (told,) = bench.run("syncing")
    found = results.host_syncs.assign(each=lambda syncs: syncs["count"] / syncs["steps"]).groupby("name")["each"].sum()
    by_line = {str(name).rpartition(":")[2]: each for name, each in found.items()}
    yield by_line == told["waits"], f"waits in a step, by line: {by_line}, known: {told['waits']}"


def unchanged(bench: Bench) -> Iterator[Finding]:
    (results, (watched,)), (_, (bare,)) = bench.run("awkward"), bench.run("awkward", watch=False, hang_timeout="never")
    yield watched["weights"] == bare["weights"], "AMP, checkpointing and a CUDA graph give the same weights unwatched"
    steps = len(results.steps)
    yield (
        steps == watched["steps"] > watched["updates"],
        f"{steps} steps, of which AMP let {watched['updates']} through",
    )


def resume(bench: Bench) -> Iterator[Finding]:
    whole, told = bench.run("resumed")
    broken, told_again = bench.run("resumed", "crash", checkpoint_every="10steps")
    yield told == told_again and len(broken.attempts) == 2, "a killed job with dropout ends on the same weights"
    losses = whole.metrics["value"].tolist()
    yield losses == broken.metrics["value"].tolist() != [], f"the resumed job logged the same {len(losses)} tensors"


class Stay(NamedTuple):
    """A packed run on its GPU. The fields up to `end` are its own words, and the rest is what ddpjobs recorded."""

    name: str
    uuid: str
    visible: int
    cores: list[int]
    start: float
    end: float
    given: str | None
    seen_on: list[str]
    ok: bool | None
    is_mig: bool
    mode: int


def stay_of(run: ddpjobs.Run) -> Stay:
    (told,), (placed,), is_mig = told_by(run), run.status().placement, bool(run.results().gpus["mig"].any())
    return Stay(
        run.dir.name, **told, given=placed.gpu_uuid, seen_on=placed.seen_on, ok=placed.ok, is_mig=is_mig, mode=mode(run)
    )


def mode(run: ddpjobs.Run) -> int:
    """The compute mode of its GPU, or -1 if NVML does not tell. A board's says nothing of a MIG slice."""
    return int(max(run.results().gpus.query("rank == 0 and mig == 0")["compute_mode"], default=-1))


def overlaps(stays: Sequence[Stay]) -> list[tuple[Stay, Stay]]:
    return [(a, b) for a, b in itertools.combinations(stays, 2) if a.start < b.end and b.start < a.end]


def none_of(pairs: Sequence[tuple[Stay, Stay]], claim: str) -> Finding:
    return not pairs, claim + "".join(f"; but {a.name} and {b.name} did" for a, b in pairs)


def judge_placement(stays: Sequence[Stay], gpus: int, cores: int) -> Iterator[Finding]:
    for stay in stays:
        by_cuda = "there" if stay.uuid == stay.given else f"on {stay.uuid}"
        by_nvml = "there" if stay.ok else f"on {' and '.join(stay.seen_on)}" if stay.seen_on else "nowhere"
        yield (
            stay.visible == 1 and (stay.is_mig or stay.uuid == stay.given) and stay.ok is not False,
            f"{stay.name} was given {stay.given}. CUDA ran {by_cuda} ({stay.visible} visible), NVML saw it {by_nvml}",
        )
    if unseen := sum(stay.ok is None for stay in stays):
        yield (
            None,
            f"NVML cannot tell where {unseen} of {len(stays)} runs were, so only CUDA's answer is checked. {UNSEEN}",
        )
    used, together = len({stay.uuid for stay in stays}), overlaps(stays)
    yield used == gpus, f"GPUs in use: {used} of {gpus}"
    yield none_of([(a, b) for a, b in together if a.uuid == b.uuid], "no two runs held a GPU at once")
    if gpus > 1:
        yield bool(together), f"pairs of runs side by side: {len(together)}"
    if cores >= gpus > 1:
        yield none_of([(a, b) for a, b in together if set(a.cores) & set(b.cores)], "no two runs held a core at once")


def judge_sharing(stays: Sequence[Stay]) -> Iterator[Finding]:
    sharing = [(a, b) for a, b in overlaps(stays) if a.uuid == b.uuid]
    if exclusive := {stay.uuid for stay in stays if stay.mode in EXCLUSIVE_MODES}:
        claim = "with share_gpus, no two runs held a GPU in exclusive mode at once"
        yield none_of([(a, b) for a, b in sharing if a.uuid in exclusive], claim)
    else:
        yield None, "no GPU is known to be in exclusive mode, so that is not checked. gpu-check never changes a mode."
    if any(stay.mode == SHARED_MODE for stay in stays):
        yield bool(sharing), f"with share_gpus, pairs of runs on one GPU in the default mode: {len(sharing)}"


def packing(bench: Bench) -> Iterator[Finding]:
    """Two runs for each GPU: in turn, and then at once where the GPU's mode allows it."""
    gpus, cores = torch.cuda.device_count(), len(os.sched_getaffinity(0))
    yield from judge_placement([stay_of(run) for run in bench.pack(JOBS / "packed.py", 2 * gpus)], gpus, cores)
    runs = bench.pack(JOBS / "packed.py", 2 * gpus, slots=2 * gpus, share_gpus=True)
    yield from judge_sharing([stay_of(run) for run in runs])


def neighbours(bench: Bench) -> Iterator[Finding]:
    """A run has the same number of cores, whatever its neighbours."""
    gpus, cores = torch.cuda.device_count(), len(os.sched_getaffinity(0))
    cores_each = max(1, min(4, cores // (2 * gpus)))

    def train(sync: str, count: int) -> list[ddpjobs.Run]:
        args = "--sync", sync, "--max-steps", NEIGHBOURS_STEPS
        return bench.pack("gpu-neighbours", count, *args, slots=count, share_gpus=True, cpus_per_task=cores_each)

    def slowed(runs: list[ddpjobs.Run], speed: float) -> str:
        ratios = [speed / one for one in steps_per_second([run.results() for run in runs])]
        figures = f"a step takes {statistics.median(ratios):.2f} times as long ({min(ratios):.2f} to {max(ratios):.2f})"
        return figures + f", but {len(runs)} runs share {cores} cores" * (len(runs) > cores)

    for sync, known in NEIGHBOURS_WAITS.items():
        results = (runs := train(sync, 1))[0].results()
        waits = (results.host_syncs["count"] / results.host_syncs["steps"]).sum(min_count=1)
        yield bool(waits == known), f"--sync {sync}: {waits:g} waits in a step recorded, {known} known"
        (speed,) = steps_per_second([results])
        yield None, f"  alone: {1000 / speed:.1f} ms a step"
        if gpus > 1:
            yield None, f"  one on each of {gpus} GPUs: {slowed(runs := train(sync, gpus), speed)}"
        if all(mode(run) == SHARED_MODE for run in runs):
            yield None, f"  two on each GPU: {slowed(train(sync, 2 * gpus), speed)}"
        else:
            yield None, "  two on each GPU: left out, as it needs whole GPUs in the default compute mode"


CHECKS: dict[str, Callable[[Bench], Iterator[Finding]]] = {
    check.__name__.replace("_", "-"): check
    for check in (pinning, nccl, compress, timing, energy, host_syncs, unchanged, resume, packing, neighbours)
}


def passes(name: str, bench: Bench) -> bool:
    print(name)
    outcomes = []
    try:
        for passed, finding in CHECKS[name](bench):
            print(f"  {'note' if passed is None else 'ok  ' if passed else 'FAIL'}  {finding}")
            outcomes.append(passed is None or passed)
    except Exception as error:
        print(f"  FAIL  {type(error).__name__}: {error}")
        return False
    return all(outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="gpu-check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="Keep the runs in this folder.")
    options, start = parser.parse_args(), time.monotonic()
    if unknown := set(options.names) - CHECKS.keys():
        parser.error(f"there is no check {min(unknown)}. Choose from: {', '.join(CHECKS)}")
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. Run this on a GPU node, and name your Python in PYTHON.")
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}, GPUs: {torch.cuda.device_count()}")
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory(dir=".") as folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        failed = [name for name in options.names or CHECKS if not passes(name, Bench(Path(folder)))]
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'All passed'}, in {time.monotonic() - start:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
