"""The shell lines that lead up to a run's supervisor: the same under sbatch and on this machine."""

import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping

from ddpjobs.config.secrets import hide
from ddpjobs.config.settings import Settings
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util.errors import UsageError

BASH = "/bin/bash"  # As in the sbatch script.
SETUP_FAILED = "ddpjobs: a setup line failed"


def preamble(settings: Settings, cwd: str) -> list[str]:
    """`setup` is shell code by design. Everything else from the user is quoted."""
    lines = []
    if settings.setup:
        # Not `set -e`, which misses the first half of `a && b`, and trips inside the files that a line sources.
        lines.append(
            f'ddpjobs_check() {{ [ "$1" = 0 ] || {{ echo "{SETUP_FAILED} with code $1: $2" >&2; exit 1; }}; }}'
        )
        for command in _whole_commands(settings.setup):
            lines += [*command, f"ddpjobs_check $? {shlex.quote(hide(command[0].strip()))}"]
    # Slurm starts a job in /tmp if its folder is missing on the node, and a set-up line may have left it.
    lines.append(f"cd {shlex.quote(cwd)} || exit 1")
    return lines + [f"export {name}={shlex.quote(value)}" for name, value in settings.env.items()]


def _whole_commands(lines: Iterable[str]) -> Iterator[list[str]]:
    """Groups the lines of an `if`, a here-document or the like. bash says when one is whole, without running it."""
    command: list[str] = []
    for line in lines:
        if not command and line.strip()[:1] in ("", "#"):
            continue
        command.append(line)
        parsed = subprocess.run([BASH, "-n"], input="\n".join(command), capture_output=True, text=True, env={})
        if not (parsed.returncode or parsed.stderr or line.endswith("\\")):
            yield command
            command = []
    if command:
        raise UsageError(
            f"setup: bash cannot read the command that begins {hide(command[0])!r}. Check its quotes and its end."
        )


def out_of_sight(script: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The command and the variables that run it. Anyone can read a process's arguments, and its owner alone those."""
    return [BASH, "-c", 'eval "unset DDPJOBS_LINES; $DDPJOBS_LINES"'], {**env, "DDPJOBS_LINES": script}


def python_module(module: str, *args: object) -> list[str]:
    # -P keeps a user's file, such as a logging.py in the working directory, out of ddpjobs's own imports.
    return [sys.executable, "-P", "-m", f"ddpjobs.{module}", *map(str, args)]


def become(module: str, *args: object) -> str:
    return f"exec {shlex.join(python_module(module, *args))}"


def start_supervisor(folder: RunFolder, *options: str) -> str:
    return become("launch.supervisor", folder.path, *options)
