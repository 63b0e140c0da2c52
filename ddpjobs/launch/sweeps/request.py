"""A request for a sweep. It is checked in full before anything is written, and then becomes a folder of runs."""

import dataclasses
import functools
import operator
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ddpjobs.launch.grid import Axes, checked_grid, folder_names, label, points, with_point
from ddpjobs.launch.request import PathLike, Request, checked_arguments, make_request, nodes_and_gpus
from ddpjobs.launch.sweeps.slots import count_slots
from ddpjobs.store import provenance
from ddpjobs.store.manifest import Manifest, write_manifest, write_record
from ddpjobs.store.owner import Owner
from ddpjobs.store.run_dir import RunFolder, claimed_folder, new_folder
from ddpjobs.store.sweep_dir import Pack, SweepFolder, SweepRecord
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import narrow_folder


@dataclass(frozen=True)
class SweepRequest:
    record: SweepRecord
    common: Request
    """What all its runs share."""
    runs: dict[str, Manifest]
    """By their folders' names."""
    pack: Pack | None

    @property
    def manifest(self) -> Manifest:
        """That of the first run."""
        return next(iter(self.runs.values()))

    @contextmanager
    def opened(self) -> Iterator[SweepFolder]:
        """Makes the folders, with this process as the owner of each run. If the block fails, nothing is left."""
        with claimed_folder(self.common.wanted_dir, self.record.name) as path:
            sweep = SweepFolder(path)
            try:
                self._write(sweep)
                yield sweep
            except BaseException:
                for name in self.runs:
                    shutil.rmtree(path / name, ignore_errors=True)
                sweep.record.unlink(missing_ok=True)
                raise

    def _write(self, sweep: SweepFolder) -> None:
        source = Path(self.common.manifest.script.source or self.common.manifest.cwd)
        commit = provenance.git_commit(source)
        versions = provenance.versions()
        me = Owner.of(os.getpid())
        first: RunFolder | None = None
        try:
            write_record(sweep.record, self.record, mode := mode_for_all(self.runs.values()))
            narrow_folder(sweep.logs, mode)
            if self.pack:
                sweep.add_pack(self.pack, me, mode)
            for name, manifest in self.runs.items():
                with new_folder(sweep.path / name, name) as run:
                    self.common.code.take(run, sibling=first)
                    manifest.git_commit, manifest.versions, manifest.holder = commit, versions, me
                    write_manifest(run, manifest)
                first = first or run
        except OSError as error:
            raise UsageError(f"cannot write in {sweep.path}: {error.strerror}. Choose another --dir.") from None


def make_sweep(
    script: PathLike,
    axes: Axes,
    args: Iterable[object],
    *,
    pack: bool,
    local: bool,
    ranks: int | str | None,
    template: PathLike | None,
    dir: PathLike | None,
    keys: Mapping[str, object],
) -> SweepRequest:
    """`local` is always a pack."""
    grid, packed = checked_grid(axes), pack or local
    checked_arguments(text for name, values in grid.items() for text in (name, *values))
    common = make_request(
        script, args, queue=not local, ranks=ranks, template=template, dir=dir, keys=keys, packed=packed
    )
    shared, all_points = common.manifest, points(grid)
    record = SweepRecord(name=shared.name, grid=grid)
    runs = {
        name: msgspec.structs.replace(
            shared,
            id=os.urandom(4).hex(),
            name=f"{shared.name} {label(point)}",
            args=with_point(shared.args, point),
            sweep=record.id,
            grid=point,
        )
        for name, point in zip(folder_names(all_points), all_points, strict=True)
    }
    common = dataclasses.replace(common, code=common.code.with_arguments(run.args for run in runs.values()))
    if shared.settings.slots and not packed:
        count_slots(shared.settings, 1, shared.settings.gpu_count or 0)
    return SweepRequest(record, common, runs, plan_pack(list(runs), list(runs.values())) if packed else None)


def mode_for_all(manifests: Iterable[Manifest]) -> int:
    """The widest permissions for what the runs share."""
    return functools.reduce(operator.and_, (manifest.private_mode for manifest in manifests))


def plan_pack(names: list[str], manifests: Sequence[Manifest]) -> Pack:
    """Assigns the runs to a new pack, with the first run's settings. It asks for no node that would stay empty."""
    first = manifests[0]
    nodes, gpus = nodes_and_gpus(first.settings, first.launcher)
    slots = count_slots(first.settings, first.ranks, gpus)
    if first.launcher == "sbatch" and slots:
        slots = min(slots, len(names))
    nodes = min(nodes, -(-len(names) // (slots or 1)))
    pack = Pack(
        launcher=first.launcher, nodes=nodes, slots=slots, ranks=first.ranks, settings=first.settings, runs=names
    )
    for manifest in manifests:
        manifest.pack, manifest.settings, manifest.ranks = pack.id, pack.settings, pack.ranks
        manifest.launcher, manifest.job_id = first.launcher, first.job_id
    return pack
