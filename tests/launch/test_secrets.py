"""A secret stays in the owner's files, and no file becomes more open than the one that it was made from."""

import json
import os
import shutil
import stat
from pathlib import Path

import h5py
from typer.testing import CliRunner

import ddpjobs
from ddpjobs.cli.app import app
from tests.support import made_run, record_attempt, write

X = "s3cr3tVALUE"
TEMPLATE = f"""
    setup = ["export HF_TOKEN={X}1"]
    [env]
    DATABASE = "postgres://me:{X}2@example.org/db"
    [sbatch]
    export = "ALL,WANDB_API_KEY={X}3"
"""


def open_to_others(top):
    """The files under a folder that another user could read."""
    for parent, folders, files in os.walk(top):
        folders[:] = [name for name in folders if os.stat(f"{parent}/{name}").st_mode & 0o011]
        yield from (path for name in files if (path := Path(parent, name)).stat().st_mode & 0o044)


def test_no_secret_is_shown_or_shared_and_a_resume_still_has_them(login):
    write("site/sbatch", f'#!/bin/sh\necho "$*" >>sbatch-arguments\nexec {shutil.which("sbatch")} "$@"').chmod(0o755)
    body = """
        got = [os.environ[name] for name in ("HF_TOKEN", "DATABASE", "WANDB_API_KEY")] + sys.argv[2:]
        report(got=got)
        print('verbose:', os.environ.get('DDPJOBS_VERBOSE'))
        raise ValueError(got)
    """
    words = login.script(body), "--template", write("site.toml", TEMPLATE), "--dir", "runs/a"
    submit = "sh", "-c", 'PATH=$PWD/site:$PATH DDPJOBS_VERBOSE=1 ddpjobs submit "$@"', "-", *words
    shown = [login.run(*submit, flag, "--", "--hf-token", f"{X}4", code=None) for flag in ("--dry-run", "--wait")]
    Path("report-0.json").unlink()
    shown.append(login.ddpjobs("resume", "runs/a", "--wait", code=1))
    assert login.reports(1) == [{"got": [f"{X}1", f"postgres://me:{X}2@example.org/db", f"{X}3", f"{X}4"]}]

    record_attempt(made_run("runs/b"), range(3))
    for command in ("status --json", "logs runs/a", "explain runs/a", "compare runs --json", "report runs/a"):
        shown.append(CliRunner().invoke(app, command, catch_exceptions=False))
        assert shown[-1].exit_code == 0
    assert " sbatch --job-name=" in shown[1].stderr
    assert "verbose: 1" in shown[1].stdout
    assert "ValueError: ['(hidden)'" in shown[1].stderr
    assert [done for done in shown if X in done.stdout + done.stderr] == []
    shared = [*open_to_others("runs/a"), Path("sbatch-arguments")]
    assert {"results.h5", "report.html"} <= {path.name for path in shared}
    assert [path for path in shared if X.encode() in path.read_bytes()] == []


def test_what_is_made_from_a_private_template_is_private_and_stays_so(here):
    write("base.toml", 'account = "mine"').chmod(0o600)
    write("site.toml", 'extends = "base.toml"')
    sweep = ddpjobs.sweep(here.script(""), {"lr": [1]}, template="site.toml", local=True, dir="sweep")
    ddpjobs.report(sweep.runs[0])
    assert {path.parent.name for path in open_to_others("sweep")} <= {"code", "journal"}


def test_a_secret_of_a_grid_names_no_folder(here):
    assert (
        here.ddpjobs("sweep", here.script(""), "--grid", f"api-key={X}", "--local", "--dry-run").stdout
        == "0-api-key=_hidden_\n"
    )


def test_a_file_that_its_owner_has_closed_is_not_opened_by_a_rewrite():
    folder = made_run("run")
    record_attempt(folder, range(3))
    for path in (folder.manifest, folder.results):
        path.chmod(0o600)
    record_attempt(folder, range(3, 6))
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder.manifest, folder.results)] == [0o600] * 2


def test_the_secrets_of_an_older_results_file_are_hidden_when_it_is_read(here):
    record_attempt(made_run("run"), range(3))
    with h5py.File(shutil.copy("run/results.h5", "old.h5"), "r+") as file:
        file.attrs["arguments"], file.attrs["reason"] = json.dumps(["--hf-token", X]), f"bad token {X}"
        file.attrs["settings"] = json.dumps({"setup": [f"export HF_TOKEN={X}"], "sbatch": {"export": f"A_KEY={X}"}})
        file["attempts/reason"][0] = f"bad token {X}"
    results = ddpjobs.load("old.h5")
    assert results.attrs["arguments"] == ["--hf-token", "(hidden)"]
    said = [results.attrs, results.attempts["reason"].tolist(), here.ddpjobs("compare", "old.h5", "run").stdout]
    assert X not in f"{said} {ddpjobs.report('old.h5', 'run').read_text()}"
