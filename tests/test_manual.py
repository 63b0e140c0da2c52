"""The manual's examples, typed in as a reader would."""

import re
import shlex
import shutil

import pytest
import torch
import typer

import ddpjobs
from ddpjobs.cli.app import app
from tests.manual import PAGES, blocks, commands, save_files


def type_in(host, lines):
    return [host.run("bash", "-c", line).stdout for line in lines]


def test_a_first_run_and_the_pages_that_look_into_it(here):
    save_files("docs/first-job.md")
    (said,) = type_in(here, commands("docs/first-job.md")[:1])
    assert "completed after 30 steps" in said

    explained, what_if, as_json = type_in(here, commands("docs/explain.md"))
    assert "30 steps on 2 ranks" in explained
    assert ("workers=4" in what_if, '"findings"' in as_json) == (True, True)
    exec(blocks("docs/watching.md", "python")[0], found := {"ddpjobs": ddpjobs})
    assert len(found["results"].steps) == 60

    array, pack, *local, hydra, flags = commands("docs/sweeps.md")
    dry_runs = [line.replace("train.py", "train.py --dry-run") for line in (array, pack, hydra, flags)]
    assert all("#SBATCH" in script for script in type_in(here, dry_runs))
    assert "4 runs: 4 completed" in type_in(here, local)[-1]

    for name in ("demo", "demo-join", "join", "rebalance"):
        shutil.copytree("runs/train", f"runs/{name}")
    shutil.move("runs/seeds", "runs/sweep")
    type_in(here, commands("docs/reports.md"))
    assert {str(path.relative_to(here.folder)) for path in here.folder.rglob("*.html")} == {
        "both.html",
        "runs/join/report.html",
        "runs/sweep/report.html",
    }


def test_a_first_job_on_the_cluster(login):
    save_files("docs/first-job.md")
    lines = commands("docs/first-job.md", {"--gpus-per-node 2": "--gpus-per-node 1 --device cpu"})
    _, status, log, *_ = type_in(login, lines[1:])
    assert re.search(r"first .*completed", status)
    assert float(log.split()[-1]) < 1e-3
    assert (login.folder / "runs/long/report.html").exists()

    shutil.move("runs/long", "runs/a")
    model = torch.nn.Linear(8, 1)
    exec(blocks("docs/checkpoints.md", "python")[1], {"torch": torch, "Net": lambda: model})
    assert model.weight.detach().numpy() == pytest.approx(1, abs=0.01)


def test_setting_up_a_site(login):
    ours = {'"gpu"': '"main"', "module load cuda": "true", "gpus_per_node = 2": 'gpus_per_node = 1\ndevice = "cpu"'}
    save_files("docs/site.md", ours)
    dry_run, doctor = commands("docs/site.md")
    assert "--account=my-project" in type_in(login, [dry_run])[0]
    said = login.run("bash", "-c", doctor, code=None).stdout  # A busy machine may fail the check of its bandwidth.
    assert re.search(r"ok +transport", said), said


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_flags_that_exist(page):
    known = typer.main.get_command(app).commands
    for line in commands(page) + re.findall(r"`(ddpjobs [a-z][^`]*)`", page.read_text()):
        if typed := re.search(r"(?:^|/)ddpjobs (.*)", line):
            name, *words = shlex.split(typed[1].partition(" -- ")[0], comments=True)
            flags = {flag for option in known[name].params for flag in option.opts + option.secondary_opts}
            assert {word.partition("=")[0] for word in words if word.startswith("-")} <= flags, line
