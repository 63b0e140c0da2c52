"""Runs small jobs on real GPUs, and compares what ddpjobs recorded with what they are known to do."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ddpjobs

JOBS = Path(__file__).parent / "gpu_checks"

Finding = tuple[bool, str]


class Bench:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def run(self, job: str, *args: str, ranks: int = 1, **keys: Any) -> tuple[ddpjobs.Results, list[dict[str, Any]]]:
        """The results, and what each rank has to tell."""
        folder = self._folder / f"{job}-{len(list(self._folder.iterdir()))}"
        run = ddpjobs.run(JOBS / f"{job}.py", args, ranks=ranks, device="cuda", time="2m", dir=folder, **keys)
        if "crash" in args:
            run = ddpjobs.resume(folder, wait=True)
        logs = [path.read_text() for path in sorted(folder.glob(f"logs/attempt-{int('crash' in args)}/rank-*.log"))]
        if run.state != "completed":
            raise RuntimeError(f"{job} ended as {run.state}: {run.reason}\n{''.join(logs)[-2000:]}")
        if warnings := [line for log in logs for line in log.splitlines() if "The job goes on" in line]:
            raise RuntimeError(warnings[0])
        told = [line for log in logs for line in log.splitlines() if line.startswith("TOLD ")]
        return run.results(), [json.loads(line.removeprefix("TOLD ")) for line in told]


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
        print("  note  NVML shows no process of the job. In a container, it gives the host's process ids.")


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
    yield near("the same, as rank 0's sync", medians[1, 1] - medians[0, 1], told[0]["delay"], 0.1, "ms")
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
    yield losses == broken.metrics["value"].tolist() != [], f"and has logged the same {len(losses)} tensors"


CHECKS: dict[str, Callable[[Bench], Iterator[Finding]]] = {
    check.__name__.replace("_", "-"): check
    for check in (pinning, nccl, compress, timing, energy, host_syncs, unchanged, resume)
}


def passes(name: str, bench: Bench) -> bool:
    print(name)
    outcomes = []
    try:
        for passed, finding in CHECKS[name](bench):
            print(f"  {'ok  ' if passed else 'FAIL'}  {finding}")
            outcomes.append(passed)
    except Exception as error:
        print(f"  FAIL  {type(error).__name__}: {error}")
        return False
    return all(outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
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
