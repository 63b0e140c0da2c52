"""Starts or resumes a run or a sweep, queued or local, and interrupts one that runs locally."""

import os
import signal
import subprocess
import threading
from pathlib import Path

from ddpjobs.cluster.env import without_rank
from ddpjobs.config.states import State
from ddpjobs.launch.commands import shell
from ddpjobs.launch.commands.python import PACK_SUPERVISOR, SUPERVISOR, python_module
from ddpjobs.launch.request import Request
from ddpjobs.launch.resume import Resumption
from ddpjobs.launch.sweeps.resume import Plan
from ddpjobs.store.manifest import Manifest, editing_manifest, read_manifest
from ddpjobs.store.owner import Owner
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import PackFolder
from ddpjobs.util.log import log, suppress_and_log

AnyRequest = Request | Resumption | Plan


def is_queued(request: AnyRequest) -> bool:
    return request.manifest.launcher == "sbatch"


def start(request: AnyRequest, *, attached: bool) -> Path:
    """Returns the folder of the run or the sweep. `attached` work that runs here ends if this process is killed."""
    if is_queued(request):
        from ddpjobs.launch.submit import submit  # submitit is slow to import.

        return submit(request)
    if not isinstance(request, Plan):
        with request.opened() as run, editing_manifest(run) as manifest:
            manifest.holder = _spawn(SUPERVISOR, run, manifest, attached)
        return run.path
    assert request.pack
    with request.opened() as sweep, (folder := sweep.pack(request.pack.id)).editing() as pack:
        pack.holder = _spawn(PACK_SUPERVISOR, folder, request.manifest, attached)
    return sweep.path


def _spawn(module: str, folder: RunFolder | PackFolder, manifest: Manifest, attached: bool) -> Owner:
    """Starts a shell that runs the setup lines, and then becomes the supervisor."""
    options = [f"--parent={os.getpid()}"] if attached else []
    last_line = shell.exec_line(python_module(module, folder.path, *options))
    script = "\n".join([*shell.preamble(manifest.settings, manifest.cwd), last_line])
    log.debug(f"running in bash, with the output in {folder.launcher_log}:\n{manifest.secrets.in_text(script)}")
    bash, env = shell.bash_command(script, without_rank(os.environ))
    with folder.launcher_log.open("ab") as output:
        process = subprocess.Popen(
            bash,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C then reaches only the caller, which cancels the run cleanly.
        )
    owner = Owner.of(process.pid)
    threading.Thread(target=process.wait, daemon=True).start()
    return owner


def interrupt(folder: RunFolder) -> bool:
    """Sends SIGTERM to a run's supervisor, so that the run saves and pauses. False if there is no supervisor yet."""
    manifest = read_manifest(folder)
    return manifest.state is State.RUNNING and _terminate(manifest.holder)


def interrupt_pack(folder: PackFolder) -> bool:
    return _terminate(folder.read().holder)


def _terminate(owner: Owner | None) -> bool:
    if owner:
        with suppress_and_log(ProcessLookupError):
            os.kill(owner.pid, signal.SIGTERM)
    return owner is not None
