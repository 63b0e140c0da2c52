import json
import logging
import re

import pytest
import typer

from ddpjobs.cli.app import app
from ddpjobs.util.log import log
from tests.support import write


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_every_command_has_the_flag(command, name):
    assert "--verbose" in command(name, "--help").stdout


@pytest.mark.parametrize(
    ("typed", "verbose"),
    [
        ("--verbose submit train.py --dry-run -- --lr 1", True),
        ("submit train.py --verbose --dry-run -- --lr 1", True),
        ("submit -v train.py --dry-run", True),
        ("status --verbose", True),
        ("submit train.py --dry-run -- --verbose", False),
    ],
)
def test_the_flag_goes_before_or_after_the_command_but_not_after_two_dashes(command, typed, verbose):
    write("train.py")
    command(*typed.split())
    assert log.isEnabledFor(logging.DEBUG) == verbose


def test_a_run_says_why_nvml_is_missing_and_the_script_keeps_its_own_flag(here):
    script = here.script("import ddpjobs; ddpjobs.init(); report(args=sys.argv[1:])")
    write("broken/libnvidia-ml.so.1", "not a library")
    env = {"CUDA_VISIBLE_DEVICES": "0", "LD_LIBRARY_PATH": str(here.folder / "broken")}
    done = here.ddpjobs("--verbose", "run", script, "-n", 1, "--device", "cpu", "--", "--verbose", env=env)
    assert re.search(r"ddpjobs: debug: .*NVML Shared Library Not Found", done.stdout), done.stdout
    assert "[launcher] ddpjobs: debug:" in done.stdout
    assert json.loads((here.folder / "report-0.json").read_text())["args"] == ["--verbose"]
