"""What `--verbose` adds to a job's commands and logs."""

import logging

import pytest

from ddpjobs.config.secrets import Secrets
from ddpjobs.config.settings import Settings
from ddpjobs.launch.commands import shell
from ddpjobs.launch.commands.command import Command
from ddpjobs.launch.exit_reason import Evidence
from ddpjobs.util.log import log


@pytest.fixture
def verbose():
    before = log.level
    log.setLevel(logging.DEBUG)
    yield
    log.setLevel(before)


def test_a_job_script_is_not_verbose_by_default():
    assert shell.preamble(Settings(), "/") == ["cd / || exit 1"]


def test_verbose_is_written_into_the_job_script(verbose):
    assert "export DDPJOBS_VERBOSE=1" in shell.preamble(Settings(), "/")


def test_a_command_is_logged_with_its_changed_variables_and_without_secrets(verbose, capsys):
    secrets = Secrets(["--hf-token", "s3cr3tVALUE"], {}, {})
    Command(["srun", "--comment=a s3cr3tVALUE", "true"], {"WANDB_API_KEY": "other", "A": "b"}).log(secrets)
    line = capsys.readouterr().err
    assert line.endswith("'WANDB_API_KEY=(hidden)' A=b srun '--comment=a (hidden)' true\n")
    assert "--unset=PATH" in line


def test_a_debug_message_is_never_the_reason_for_a_failure():
    assert Evidence("srun: error: no\nddpjobs: debug: running: squeue\n", False, None).last_line() == "srun: error: no"


def test_a_secret_with_a_quote_is_hidden_whole_in_a_job_script():
    settings = Settings(env={"DB_PASSWORD": "ab'cdefgh12"})
    assert "cdefgh12" not in Secrets([], vars(settings), {}).in_text("\n".join(shell.preamble(settings, "/")))
