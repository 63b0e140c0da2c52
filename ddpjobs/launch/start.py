"""Starts or resumes a run or a sweep, queued or local, and interrupts one that runs locally."""

import os
import signal
import threading
from pathlib import Path

from ddpjobs.cluster.env import without_rank
from ddpjobs.config.states import State
from ddpjobs.launch.commands import shell
from ddpjobs.launch.commands.command import PACK_SUPERVISOR, SUPERVISOR
from ddpjobs.launch.request import Request
from ddpjobs.store.manifest import Manifest, editing_manifest, read_manifest
from ddpjobs.store.owner import Owner
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import PackFolder, SweepFolder
from ddpjobs.util.log import log, suppress_and_log


def start(request: Request, *, attached: bool) -> Path:
    """Returns the folder of the run or the sweep. `attached` work that runs here ends if this process is killed."""
    if request.is_queued:
        from ddpjobs.launch.submit import submit  # submitit is slow to import.

        return submit(request)
    with request.opened() as path:
        if request.pack:
            folder = SweepFolder(path).pack(request.pack.id)
            with folder.editing() as pack:
                pack.owner = _spawn(PACK_SUPERVISOR, folder, request.manifest, attached)
        else:
            with editing_manifest(RunFolder(path)) as manifest:
                manifest.owner = _spawn(SUPERVISOR, RunFolder(path), manifest, attached)
    return path


def _spawn(module: str, folder: RunFolder | PackFolder, manifest: Manifest, attached: bool) -> Owner:
    """Starts a shell that runs the setup lines, and then becomes the supervisor."""
    options = [f"--parent={os.getpid()}"] if attached else []
    last_line = shell.exec_module(module, folder.path, *options)
    script = "\n".join([*shell.preamble(manifest.settings, manifest.cwd), last_line])
    log.debug(f"running in bash, with the output in {folder.launcher_log}:\n{manifest.secrets.in_text(script)}")
    process = shell.bash_command(script, without_rank(os.environ)).detach(folder.launcher_log)
    owner = Owner.of(process.pid)
    threading.Thread(target=process.wait, daemon=True).start()
    return owner


def interrupt(request: Request, path: Path) -> bool:
    """Sends SIGTERM to the supervisor, so that the runs save and pause. False if there is no supervisor yet."""
    if request.pack:
        owner = SweepFolder(path).pack(request.pack.id).read().owner
    else:
        manifest = read_manifest(RunFolder(path))
        owner = manifest.owner if manifest.state is State.RUNNING else None
    if owner:
        with suppress_and_log(ProcessLookupError):
            os.kill(owner.pid, signal.SIGTERM)
    return owner is not None
