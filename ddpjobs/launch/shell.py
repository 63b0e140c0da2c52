"""The shell lines that lead up to a run's supervisor: the same under sbatch and on this machine."""

import shlex
import sys

from ddpjobs.config.settings import Settings
from ddpjobs.store.folder import RunFolder

SETUP_FAILED = "ddpjobs: a setup line failed"


def preamble(settings: Settings, cwd: str) -> list[str]:
    """`setup` is shell code by design. Everything else from the user is quoted."""
    lines = []
    if settings.setup:
        report = f'echo "{SETUP_FAILED} with code $?: $BASH_COMMAND" >&2'
        lines += ["set -e", f"trap {shlex.quote(report)} ERR", *settings.setup]
    # Slurm starts a job in /tmp if its folder is missing on the node, and a set-up line may have left it.
    lines.append(f"cd {shlex.quote(cwd)} || exit 1")
    return lines + [f"export {name}={shlex.quote(value)}" for name, value in settings.env.items()]


def start_supervisor(folder: RunFolder, *options: str) -> str:
    # -P keeps a user's file, such as a logging.py in the working directory, out of ddpjobs's own imports.
    return "exec " + shlex.join([sys.executable, "-P", "-m", "ddpjobs.launch.supervisor", str(folder.path), *options])
