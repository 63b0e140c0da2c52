"""A request to resume runs of a sweep, as an array or a pack as before."""

import itertools
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import msgspec

from ddpjobs.launch.locate import runs_in
from ddpjobs.launch.request import checked_arguments
from ddpjobs.launch.resume import Changes, Resumption, make_resumption
from ddpjobs.launch.status import refresh
from ddpjobs.launch.sweeps.request import SweepRequest, mode_for_all, plan_pack
from ddpjobs.store.manifest import Manifest
from ddpjobs.store.owner import Owner
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import Pack, SweepFolder, SweepRecord
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import cannot_write
from ddpjobs.util.log import log


@dataclass(frozen=True)
class SweepResumption:
    sweep: SweepFolder
    record: SweepRecord
    resumptions: Sequence[Resumption]
    pack: Pack | None

    @property
    def runs(self) -> dict[str, Manifest]:
        return {one.folder.path.name: one.manifest for one in self.resumptions}

    @property
    def manifest(self) -> Manifest:
        """That of the first run."""
        return self.resumptions[0].manifest

    @contextmanager
    def opened(self) -> Iterator[SweepFolder]:
        """Makes this process the owner of the runs. If the block fails, they are restored."""
        try:
            with ExitStack() as stack:
                if self.pack:
                    self._add_pack(self.pack)
                for resumption in self.resumptions:
                    stack.enter_context(resumption.opened())
                yield self.sweep
        except BaseException:
            if self.pack:
                shutil.rmtree(self.sweep.pack(self.pack.id).path, ignore_errors=True)
            raise

    def _add_pack(self, pack: Pack) -> None:
        try:
            self.sweep.add_pack(pack, Owner.of(os.getpid()), mode_for_all(self.runs.values()))
        except OSError as error:
            raise cannot_write(self.sweep.logs, error) from None


Plan = SweepRequest | SweepResumption
"""Runs of a sweep that are ready to be queued or started."""


def resume_unfinished(folders: Sequence[RunFolder], changes: Changes) -> SweepResumption | None:
    """Resumes the runs that have ended as neither completed nor stopped. None if there is no such run."""
    if changes.args is not None:
        changes = changes._replace(args=checked_arguments(changes.args))  # An iterator would serve one run only.
    wanted = (
        make_resumption(folder, changes)
        for folder, seen in zip(folders, refresh(folders), strict=True)
        if not seen.state.active and seen.state.exit_code
    )
    found = [one for one in wanted if one]
    return resume_together(_fit_for_one_pack(found) if found[0].before.pack else found) if found else None


def _fit_for_one_pack(resumptions: list[Resumption]) -> list[Resumption]:
    """The largest group with equal settings. A run that was resumed alone may have other settings by now."""
    alike: dict[bytes, list[Resumption]] = {}
    for one in resumptions:
        alike.setdefault(msgspec.json.encode([one.manifest.settings, one.manifest.ranks]), []).append(one)
    most, *others = sorted(alike.values(), key=lambda group: (-len(group), len(group[0].before.attempts)))
    for one in itertools.chain(*others):
        log.warning(
            f"{one.folder.path} is left out of this pack, because its settings or ranks differ from the other runs'."
            " Resume that run separately."
        )
    return most


def resume_together(resumptions: Sequence[Resumption]) -> SweepResumption:
    first = resumptions[0]
    sweep = SweepFolder(first.folder.path.parent)
    if not sweep.holds_sweep():
        raise UsageError(f"{first.folder.path} is no longer in its sweep's directory. Move it back, then resume.")
    if not first.before.pack:
        return SweepResumption(sweep, sweep.read(), resumptions, None)
    if first.manifest.launcher != "sbatch" and any(seen.state.active for seen in refresh(runs_in(sweep.path))):
        raise UsageError(
            f"{sweep.path} is still running, and a second pack would take the same GPUs and cores."
            " Wait for the sweep to end, or cancel it."
        )
    pack = plan_pack([one.folder.path.name for one in resumptions], [one.manifest for one in resumptions])
    return SweepResumption(sweep, sweep.read(), resumptions, pack)
