"""Submits runs: one job for a single run or a pack, and otherwise job arrays that fit the site's limit."""

import dataclasses
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from ddpjobs.cluster import slurm
from ddpjobs.config.states import Outcome, State
from ddpjobs.launch.commands import shell
from ddpjobs.launch.commands.python import PACK_SUPERVISOR, SUPERVISOR, python_module
from ddpjobs.launch.locate import remember_job
from ddpjobs.launch.request import Request
from ddpjobs.launch.resume import Resumption
from ddpjobs.launch.sbatch import Batch, sbatch_options, slurm_path
from ddpjobs.launch.sweeps.request import SweepRequest
from ddpjobs.launch.sweeps.resume import Plan
from ddpjobs.store.attempts import finalise
from ddpjobs.store.manifest import Manifest, editing_manifest, read_manifest
from ddpjobs.store.run_dir import RunFolder, batch_script_name, propose_folder
from ddpjobs.store.sweep_dir import Pack, SweepFolder
from ddpjobs.util.errors import UsageError


class _Job(NamedTuple):
    batch: Batch
    runs: list[RunFolder]
    links: Path | None = None
    """For an array, the folder in which each task's index is a link to its run."""

    def queue(self) -> str:
        if not self.links:
            return self.batch.queue()
        try:
            self.links.mkdir(parents=True)
            for index, run in enumerate(self.runs):
                (self.links / str(index)).symlink_to(Path("..", "..", run.path.name))
            return self.batch.queue()
        except BaseException as error:
            shutil.rmtree(self.links, ignore_errors=True)
            if isinstance(error, OSError):
                raise UsageError(
                    f"cannot make the symbolic links that a job array needs in {self.links.parent}: {error.strerror}."
                    " Choose another --dir, or use --pack."
                ) from None
            raise

    def hand_over(self, job_id: str, folder: Path) -> None:
        """Records the job's id. From now on, Slurm knows whether the runs are alive."""
        for index, run in enumerate(self.runs):
            with editing_manifest(run) as manifest:
                if len(manifest.attempts) == manifest.resumed_at:  # A quick job has already named itself.
                    manifest.job_id, manifest.holder = f"{job_id}_{index}" if self.links else job_id, None
        remember_job(job_id, folder)


def batch_script(request: Request | SweepRequest) -> str:
    """The script of the first job, for --dry-run. It writes nothing, and needs no Slurm."""
    common = request.common if isinstance(request, SweepRequest) else request
    return next(_jobs(request, propose_folder(common.wanted_dir, common.manifest.name).path)).batch.script()


def submit(request: Request | Resumption | Plan) -> Path:
    """If sbatch refuses the first job, nothing is left. If it refuses a later one, those runs have failed."""
    if not shutil.which("sbatch"):
        raise UsageError(
            "sbatch was not found. Submit from a Slurm login node, or run on this machine with `ddpjobs run`"
            " (or `ddpjobs sweep --local`)."
        )
    cluster = slurm.cluster_name()
    for manifest in request.runs.values() if isinstance(request, Plan) else [request.manifest]:
        manifest.cluster = cluster
    with request.opened() as folder:
        first, *rest = _jobs(request, folder.path)
        job_id = first.queue()
    first.hand_over(job_id, folder.path)
    refusal = None
    for job in rest:
        try:
            if not refusal:
                job.hand_over(job.queue(), folder.path)
                continue
        except UsageError as error:
            refusal = Outcome(State.FAILED, f"{error} If the queue is full, resume the sweep later.")
        for run in job.runs:
            finalise(run, read_manifest(run), refusal)
    return folder.path


def _jobs(plan: Request | Resumption | Plan, path: Path) -> Iterator[_Job]:
    if not isinstance(plan, Plan):
        yield _single_job(plan.manifest, RunFolder(path))
        return
    sweep = SweepFolder(path)
    if plan.pack:
        yield _packed_job(plan, plan.pack, sweep)
        return
    alike: dict[bytes, list[str]] = {}  # A run that was resumed alone may have other settings by now.
    for name, run in (runs := plan.runs).items():
        alike.setdefault(msgspec.json.encode([run.settings, run.nodes, run.ranks, run.cwd]), []).append(name)
    largest = slurm.largest_array()
    for names in alike.values():
        asked = msgspec.structs.replace(runs[names[0]], name=plan.record.name)
        for first in range(0, len(names), largest or 1):
            folders = [RunFolder(sweep.path / name) for name in names[first : first + (largest or 1)]]
            yield (_array(asked, folders, sweep) if largest else _single_job(runs[names[first]], folders[0]))


def _array(asked: Manifest, runs: list[RunFolder], sweep: SweepFolder) -> _Job:
    links = sweep.new_array()
    log = str(RunFolder(Path(slurm_path(links), "%a")).launcher_log)
    batch = Batch(
        manifest=asked,
        options=sbatch_options(asked, runs[0]) | {"array": f"0-{len(runs) - 1}", "output": log, "error": log},
        command=f'{shell.exec_line(python_module(SUPERVISOR))} {shlex.quote(str(links))}/"$SLURM_ARRAY_TASK_ID"',
        script_file=links / batch_script_name(asked.sweep or asked.id),
    )
    return _Job(batch, runs, links)


def _single_job(manifest: Manifest, run: RunFolder) -> _Job:
    command = shell.exec_line(python_module(SUPERVISOR, run.path))
    return _Job(Batch(manifest, sbatch_options(manifest, run), command, run.batch_script(manifest.id)), [run])


def _packed_job(plan: Plan, pack: Pack, sweep: SweepFolder) -> _Job:
    """Asks for one task for each rank of each slot, and for no GPU that would stay idle."""
    folder, settings, tasks = sweep.pack(pack.id), pack.settings, (pack.slots or 1) * pack.ranks
    if settings.gpus_per_node and (settings.gpu_count or 0) > tasks:
        kind, colon, _ = settings.gpus_per_node.rpartition(":")
        settings = dataclasses.replace(settings, gpus_per_node=f"{kind}{colon}{tasks}")
    asked = msgspec.structs.replace(
        plan.manifest, name=plan.record.name, nodes=pack.nodes, ranks=pack.nodes * tasks, settings=settings
    )
    batch = Batch(
        manifest=asked,
        options=sbatch_options(asked, folder),
        command=shell.exec_line(python_module(PACK_SUPERVISOR, folder.path)),
        script_file=folder.path / batch_script_name(plan.record.id),
    )
    return _Job(batch, [folder.run(name) for name in pack.runs])
