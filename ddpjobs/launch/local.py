"""Starts a run here and now: on this machine, or inside the present allocation."""

import os
import subprocess
import threading

from ddpjobs.config.environment import without_rank
from ddpjobs.launch import shell
from ddpjobs.launch.request import Request
from ddpjobs.store.folder import RunFolder
from ddpjobs.store.holder import Holder
from ddpjobs.store.manifest import editing_manifest


def start(request: Request, *, attached: bool) -> RunFolder:
    """An `attached` run ends if this process is killed. Any other goes on without it."""
    with request.new_run() as folder, folder.launcher_log.open("ab") as log:
        settings = request.manifest.settings
        lines = shell.preamble(settings, request.manifest.cwd)
        lines.append(shell.start_supervisor(folder, settings, *([f"--parent={os.getpid()}"] if attached else [])))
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
