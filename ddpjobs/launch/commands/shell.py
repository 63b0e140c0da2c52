"""The shell lines that run before a supervisor starts. They are the same under sbatch and on this machine."""

import logging
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Mapping

from ddpjobs.config.secrets import hide
from ddpjobs.config.settings import Settings
from ddpjobs.launch.commands.command import Command, python_module
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import VERBOSE, log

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
        for command in whole_commands(settings.setup):
            lines += [*command, f"ddpjobs_check $? {shlex.quote(hide(command[0].strip()))}"]
    # Slurm starts a job in /tmp if its folder is missing on the node, and a setup line may have left it.
    lines.append(f"cd {shlex.quote(cwd)} || exit 1")
    if log.isEnabledFor(logging.DEBUG):  # In the script, it survives sbatch's --export=NONE and every requeue.
        lines.append(f"export {VERBOSE}=1")
    return lines + [f"export {name}={shlex.quote(value)}" for name, value in settings.env.items()]


def whole_commands(lines: Iterable[str]) -> Iterator[list[str]]:
    """Groups the lines of an `if`, a here-document or the like. bash says when one is whole, without running it."""
    command: list[str] = []
    for line in lines:
        if not command and line.strip()[:1] in ("", "#"):
            continue
        command.append(line)
        text = "\n".join(command).encode(errors="surrogateescape")
        parsed = subprocess.run([BASH, "-n"], input=text, capture_output=True, env={})
        if not (parsed.returncode or parsed.stderr or line.endswith("\\")):
            yield command
            command = []
    if command:
        raise UsageError(
            f"setup: bash cannot parse the command that starts with {hide(command[0])!r}."
            " Look for an unclosed quote, or a missing `fi` or `done`."
        )


def bash_command(script: str, env: Mapping[str, str]) -> Command:
    """Runs a script. The script is passed in a variable, since anyone can read arguments."""
    return Command([BASH, "-c", 'eval "unset DDPJOBS_LINES; $DDPJOBS_LINES"'], {**env, "DDPJOBS_LINES": script})


def exec_module(module: str, *args: object) -> str:
    return f"exec {shlex.join(python_module(module, *args))}"
