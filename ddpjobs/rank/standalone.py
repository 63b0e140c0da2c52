"""A rank that ddpjobs did not launch: under plain python, or bare srun or mpiexec. It keeps its own run folder."""

import atexit
import importlib
import os
import sys
import threading
import time
from pathlib import Path
from types import TracebackType

from ddpjobs.config.settings import Settings, key_name
from ddpjobs.config.states import WRONG_REQUEST, Outcome, State
from ddpjobs.observe.heartbeat import Heartbeat
from ddpjobs.rank.context import RankContext
from ddpjobs.rank.runtime.errors import Paused, exit_failure, failure_of, print_usage_error
from ddpjobs.rank.runtime.exit_codes import exit_with, on_system_exit
from ddpjobs.rank.runtime.launcher_env import read_launcher_env
from ddpjobs.rank.shutdown import before_hard_exit, exit_at_once, leave
from ddpjobs.store import provenance
from ddpjobs.store.attempts import CANCELLED, begin_attempt, end_attempt
from ddpjobs.store.control_files import Failure, Failures, cancel_requested, read_halt, read_progress, write_failure
from ddpjobs.store.manifest import Manifest, Script, read_manifest, write_manifest
from ddpjobs.store.owner import Owner, OwnerHeartbeat
from ddpjobs.store.run_dir import RunFolder, new_folder
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log
from ddpjobs.util.process import GRACE_SECONDS, process_age

_KEYS = {
    "device",
    "share_gpus",
    "time",
    "on_limit",
    "reserve",
    "checkpoint_every",
    "keep_checkpoints",
    "watch",
    "sample_every",
}


class Standalone:
    """Does for its own process what the supervisor does for launched ranks."""

    def __init__(self) -> None:
        self._context: RankContext | None = None
        self._rank = read_launcher_env(os.environ).rank
        self._failed = self._interrupted = False
        self._ending = threading.Lock()
        self._spared_until = 0.0
        self._pythons_hook = sys.excepthook
        sys.excepthook = self._on_exception

    def start(self, dir: str | os.PathLike[str] | None, keys: dict[str, object]) -> RankContext:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            self._rank = int(os.environ.get("LOCAL_RANK", 0))
            raise UsageError(
                "torchrun starts no MPI, which a script that uses ddpjobs.init() needs."
                f" Start it with: ddpjobs run {sys.argv[0]} -n {os.environ.get('WORLD_SIZE', 'RANKS')}"
            )
        from ddpjobs.rank.runtime.binding import place
        from ddpjobs.rank.runtime.mpi import MpiGroup

        settings, heartbeat = Settings().overridden(keys, source="ddpjobs.init"), Heartbeat()
        settings.check_together()
        for name in sorted(set(map(key_name, keys)) - _KEYS):
            raise UsageError(f"ddpjobs.init takes no {name}, which only ddpjobs run and submit can keep to. Use those.")
        world = MpiGroup(read_launcher_env(os.environ), heartbeat.beat)
        try:
            placement = place(world, settings)
            folder, manifest = world.broadcast(lambda: _open_run(dir, settings, len(placement.hosts), world.size))
        except UsageError:
            atexit.register(lambda: None if self._context else world.finalize())
            raise
        attempt = len(manifest.attempts) - 1
        left = settings.limit_seconds - (0 if _is_interactive() else process_age())
        context = self._context = RankContext(
            world, placement, folder, manifest, attempt, heartbeat=heartbeat, seconds_left=left
        )
        if world.rank == 0:
            context.recorder.after_flush += [OwnerHeartbeat(folder).beat, lambda: self._obey_cancel(context)]
        if not _is_interactive():
            on_system_exit(self._on_system_exit)
        importlib.import_module(
            "ddpjobs.store.hdf5.write"
        )  # h5py crashes the exit if an exit handler first imports it.
        atexit.register(self._at_exit, context)
        before_hard_exit(lambda code: self._on_hard_exit(context, code))
        return context

    def _on_exception(self, kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        interactive = _is_interactive()
        if not interactive:
            self._fail(failure_of(self._rank, error), interrupted=isinstance(error, KeyboardInterrupt))
        if not isinstance(error, UsageError):
            self._pythons_hook(kind, error, frames)
            return
        if self._context or self._rank == 0:  # At the start, every rank has the same message.
            print_usage_error(error)
        if not interactive:
            raise SystemExit(WRONG_REQUEST if self._context is None else 1)

    def _on_system_exit(self, request: SystemExit, code: object) -> None:
        if not isinstance(request, Paused):
            self._fail(exit_failure(self._rank, code))

    def _fail(self, failure: Failure | None, *, interrupted: bool = False) -> None:
        if failure and (context := self._context) and context.pid == os.getpid():
            self._failed, self._interrupted = True, interrupted
            write_failure(context.folder, context.attempt, failure)

    def _obey_cancel(self, context: RankContext) -> None:
        """A job that will save is left to do so, and then has the usual grace to end."""
        how = cancel_requested(context.folder)
        if how == "gently" and (progress := read_progress(context.folder, context.attempt)) and progress.will_save:
            self._spared_until = time.monotonic() + GRACE_SECONDS
        due = how == "now" or (how and time.monotonic() > self._spared_until)
        if due and self._ending.acquire(blocking=False):
            self._end_early(context, CANCELLED)
            exit_at_once(State.CANCELLED.exit_code)

    def _on_hard_exit(self, context: RankContext, code: int) -> None:
        if not self._ending.locked():
            self._fail(exit_failure(self._rank, code))
            self._at_exit(context, hard=True)

    def _at_exit(self, context: RankContext, *, hard: bool = False) -> None:
        if context.pid != os.getpid():
            return
        self._ending.acquire()
        try:
            self._failed or context.at_the_end()
        except UsageError as error:
            print_usage_error(error)
            self._fail(failure_of(self._rank, error))
        if self._failed:
            context.watch.close()
            failed = Outcome(State.FAILED, Failures(context.folder, context.attempt).blame() or "")
            self._end_early(context, CANCELLED if self._interrupted else failed)
            return
        leave(context, hard=hard)
        if context.world.rank == 0:
            halt = read_halt(context.folder, context.attempt)
            verdict = halt.verdict if halt else Outcome(State.COMPLETED)
            end_attempt(context.folder, verdict)
            if code := verdict.state.exit_code:  # The script may have run to its end, after its loops were cut short.
                if verdict.state is State.FAILED:
                    log.warning(verdict.reason)
                (exit_at_once if hard else exit_with)(code)

    def _end_early(self, context: RankContext, verdict: Outcome) -> None:
        """Any rank may come here, while the others wait for it. Bare srun would leave them waiting."""
        try:
            end_attempt(context.folder, verdict)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            if context.world.size > 1:
                context.world.abort()
            context.world.finalize()


def _open_run(
    dir: str | os.PathLike[str] | None, settings: Settings, nodes: int, ranks: int
) -> tuple[RunFolder, Manifest]:
    """Makes a run folder, or continues one that this script made."""
    script = Path(sys.argv[0] if sys.argv[0] not in ("", "-", "-c") else "python")
    if dir is not None and (folder := RunFolder.at(dir)).holds_run():
        earlier = read_manifest(folder)
        if earlier.launcher != "none" or Path(earlier.script.given).name != script.name:
            raise UsageError(
                f"{dir} holds another run, of {earlier.script.given}."
                " Give ddpjobs.init a new folder, or go on with that run: ddpjobs resume."
            )
        if not earlier.state.active:
            folder.cancel_request.unlink(missing_ok=True)
    else:
        with new_folder(dir, script.stem) as folder:
            manifest = Manifest(
                name=script.stem,
                launcher="none",
                script=Script(given=_storable(str(script))),
                args=[_storable(arg) for arg in sys.argv[1:]],
                cwd=_storable(os.getcwd()),
                nodes=nodes,
                ranks=ranks,
                settings=settings,
                git_commit=provenance.git_commit(script.parent),
                versions=provenance.versions(),
                holder=Owner.of(os.getpid()),
            )
            write_manifest(folder, manifest)
    manifest = begin_attempt(folder, ranks, settings)
    print(f"ddpjobs: this run is recorded in {folder.path}", file=sys.stderr)
    return folder, manifest


def _storable(text: str) -> str:
    return os.fsencode(text).decode(errors="replace")


def _is_interactive() -> bool:
    return hasattr(sys, "ps1")
