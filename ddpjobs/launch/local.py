"""Starts a run here and now: on this machine, or inside the present allocation."""

import os
import signal
import subprocess
import threading
from contextlib import suppress

from ddpjobs.config.environment import without_rank
from ddpjobs.config.states import State
from ddpjobs.launch import shell
from ddpjobs.launch.request import Request
from ddpjobs.launch.resume import Resumption
from ddpjobs.store.folder import RunFolder
from ddpjobs.store.holder import Holder
from ddpjobs.store.manifest import editing_manifest, read_manifest


def start(request: Request | Resumption, *, attached: bool) -> RunFolder:
    """An `attached` run ends if this process is killed. Any other goes on without it."""
    with request.opened() as folder, folder.launcher_log.open("ab") as log:
        settings = request.manifest.settings
        lines = shell.preamble(settings, request.manifest.cwd)
        lines.append(shell.start_supervisor(folder, *([f"--parent={os.getpid()}"] if attached else [])))
        with editing_manifest(folder) as manifest:
            process = subprocess.Popen(
                [shell.BASH, "-c", "\n".join(lines)],
                env=without_rank(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches the caller alone, who then cancels the run in good order.
            )
            manifest.holder = Holder.of(process.pid)
    threading.Thread(target=process.wait, daemon=True).start()
    return folder


def interrupt(folder: RunFolder) -> bool:
    """Passes SIGTERM on to the supervisor, so that the run saves and pauses. False if it has none yet."""
    manifest = read_manifest(folder)
    if manifest.state is not State.RUNNING or not manifest.holder:
        return False
    with suppress(ProcessLookupError):
        os.kill(manifest.holder.pid, signal.SIGTERM)
    return True
