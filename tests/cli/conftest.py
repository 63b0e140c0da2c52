import subprocess
import sys

import pytest

from ddpjobs.cli.app import main
from ddpjobs.util.log import VERBOSE, log
from tests.support import NO_SLURM, contents


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `ddpjobs` in this process, on a machine without Slurm. Only for commands that start no job."""
    monkeypatch.setenv("PATH", NO_SLURM["PATH"])
    monkeypatch.setenv(VERBOSE, "0")
    level = log.level

    def run(*words, code=0):
        monkeypatch.setattr(sys, "argv", ["ddpjobs", *map(str, words)])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        assert exit.value.code == code, out + err
        return subprocess.CompletedProcess(words, code, out, err)

    yield run
    log.setLevel(level)


@pytest.fixture
def refusal(command):
    """The one line with which a wrong request is refused. The request must leave the directory unchanged."""

    def run(*words):
        before = contents(".")
        done = command(*words, code=2)
        assert (contents("."), done.stdout) == (before, "")
        (message,) = done.stderr.splitlines()
        return message

    return run
