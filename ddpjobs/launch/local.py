"""Starts a run here and now: on this machine, or inside the present allocation."""

import os
import signal
import subprocess
import threading
from pathlib import Path

from ddpjobs.cluster.env import without_rank
from ddpjobs.config.states import State
from ddpjobs.launch.commands import shell
from ddpjobs.launch.request import Request
from ddpjobs.launch.resume import Resumption
from ddpjobs.store.manifest import Manifest, editing_manifest, read_manifest
from ddpjobs.store.owner import Owner
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util.log import suppress_and_log


def start(request: Request | Resumption, *, attached: bool) -> RunFolder:
    """An `attached` run ends if this process is killed. Any other goes on without it."""
    with request.opened() as folder, editing_manifest(folder) as manifest:
        command = shell.start_supervisor(folder, *parent_option(attached))
        manifest.holder = spawn(manifest, command, folder.launcher_log)
    return folder


def parent_option(attached: bool) -> list[str]:
    return [f"--parent={os.getpid()}"] if attached else []


def spawn(manifest: Manifest, command: str, log_file: Path) -> Owner:
    """Starts a shell that runs the set-up lines, and then the command."""
    lines = [*shell.preamble(manifest.settings, manifest.cwd), command]
    bash, env = shell.out_of_sight("\n".join(lines), without_rank(os.environ))
    with log_file.open("ab") as log:
        process = subprocess.Popen(
            bash,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C reaches the caller alone, who then cancels the run in good order.
        )
    holder = Owner.of(process.pid)
    threading.Thread(target=process.wait, daemon=True).start()
    return holder


def interrupt(folder: RunFolder) -> bool:
    """Passes SIGTERM on to the supervisor, so that the run saves and pauses. False if it has none yet."""
    manifest = read_manifest(folder)
    if manifest.state is not State.RUNNING or not manifest.holder:
        return False
    with suppress_and_log(ProcessLookupError):
        os.kill(manifest.holder.pid, signal.SIGTERM)
    return True
