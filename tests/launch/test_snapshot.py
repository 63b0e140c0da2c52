"""A script sees the same files as it would in place, with code and configuration as they were submitted."""

import json
import os
import stat
import time
from pathlib import Path

import pytest

import ddpjobs
from tests.support import contents, write

HERE = "from pathlib import Path\nHERE = Path(__file__).resolve().parent\n"

LOOKING = """
    import glob
    def names(paths):
        return sorted(os.path.basename(path) for path in paths)
    print(json.dumps({
        "beside": names(glob.glob(f"{HERE}/shard-*")),
        "marker": [(HERE / name).exists() for name in (".project-root", ".env", "empty", "nothing")],
        "small": names(os.listdir(HERE / "small")),
        "deep": [len(list(top.rglob("*.bin"))) for top in (HERE, Path())],
        "walked": [sum(name.endswith(".bin") for *_, all in os.walk(top) for name in all) for top in (HERE, ".")],
        "globbed": [len(glob.glob(f"{top}/**/*.bin", recursive=True)) for top in (HERE, ".")],
        "read": [(HERE / name).read_text() for name in ("shard-4.bin", "large/7/x.bin", "../sibling/table.csv")],
    }))
"""


def test_a_script_finds_beside_itself_what_it_would_in_place(here, monkeypatch):
    for name in (".project-root", ".env", "small/a.bin", "small/index.json", "../sibling/table.csv"):
        write(f"project/{name}" if ".." not in name else name[3:], name)
    for number in range(5):
        write(f"project/shard-{number}.{'json' if number < 3 else 'bin'}", str(number))
    for number in range(300):
        write(f"project/large/{number}/x.bin", str(number))
    Path("project/empty").mkdir()
    here.script(HERE, LOOKING, name="project/train.py")
    in_place = json.loads(here.run("env", "--chdir=project", "python", "train.py").stdout)
    monkeypatch.chdir("project")
    run = ddpjobs.run("train.py")
    assert json.loads(run.folder.rank_log(0, 0).read_text()) == in_place
    assert not [path for path in run.dir.rglob("*") if path.is_symlink()]


READING = """
    import importlib.util, multiprocessing, pickle, runpy, subprocess
    def read(name):
        return Path(name).read_text() if os.path.exists(name) else None
    def loaded(path):
        spec = importlib.util.spec_from_file_location("settings", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.LR
    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            in_child = pool.apply(read, ["config.yaml"])
        names = "config.yaml", "lr.json", "gone.toml", "new.yaml", "made.txt", sys.argv[2]
        seen = {name: read(name) for name in names}
        subprocess.run("echo fresh >vocab.txt; echo new >shard.bin", shell=True)
        Path("log.txt").open("a").write(" more")
        Path("out.yaml").write_text("written")
        (HERE / "own.pt").write_text("own")
        names = "vocab.txt", "shard.bin", "log.txt", "out.yaml", "own.pt"
        report(
            seen=seen,
            elsewhere=[in_child, read(os.path.abspath("config.yaml")), read(HERE / "config.yaml")],
            python=[loaded("conf/base.py"), runpy.run_path("conf/base.py")["LR"]],
            after=[read(top / name) for name in names for top in (HERE, Path())],
            pickles=pickle.loads(pickle.dumps([open, os.stat])) == [open, os.stat],
        )
"""


def test_a_job_reads_its_configuration_as_submitted_and_its_own_writes_as_written(login):
    project, outside = login.folder / "project", login.folder / "site.yaml"
    for name in (
        "config.yaml",
        "lr.json",
        "gone.toml",
        "made.txt",
        "vocab.txt",
        "log.txt",
        "out.yaml",
        "own.pt",
        outside,
    ):
        write(project / name, "0.1")
    write(project / "conf/base.py", "LR = 0.1")
    login.script(HERE, READING, name="project/train.py")
    options = "--sbatch", "hold", "--setup", "printf made >made.txt", "--dir", "../run"
    login.run("env", "--chdir=project", "ddpjobs", "submit", "train.py", *options, "--", "--site", outside)
    for name in ("config.yaml", "lr.json", "new.yaml", outside):
        write(project / name, "999")
    write(project / "conf/base.py", "LR = 999")
    (project / "gone.toml").unlink()
    time.sleep(1.1)  # A process knows its own start to a second.
    login.run("scontrol", "release", login.status()["job_id"])
    assert "config.yaml has changed since the run was submitted" in login.ddpjobs("logs", "run", "--follow").stdout

    report = json.loads((project / "report-0.json").read_text())
    as_submitted = dict.fromkeys(["config.yaml", "lr.json", "gone.toml", str(outside)], "0.1")
    assert report["seen"] == as_submitted | {"new.yaml": "999", "made.txt": "made"}
    assert (report["elsewhere"], report["python"], report["pickles"]) == (["0.1"] * 3, [0.1] * 2, True)
    assert report["after"][::2] == report["after"][1::2] == ["fresh\n", "new\n", "0.1 more", "written", "own"]
    on_record = [
        Path("run", name).read_text() for name in ("code/config.yaml", "code/new.yaml", "logs/attempt-0/read/made.txt")
    ]
    assert on_record == ["0.1", "999", "made"]
    assert [(project / name).read_text() for name in ("config.yaml", "own.pt")] == ["999", "0.1"]


MIXING = """
    import glob, shutil
    seen = []
    def look(*names):
        for top in (HERE, Path()):
            listed = [sorted(os.path.relpath(path, top) for path in glob.glob(f"{top}/{name}/*")) for name in names]
            seen.append([listed, [(top / name).exists() for name in names]])
    os.makedirs("a"); (HERE / "a/1").write_text("1")
    (HERE / "b").mkdir(); look("b"); Path("b/1").write_text("1"); (HERE / "b/2").write_text("2")
    (HERE / "saves/2.pt").write_text("2"); Path("saves/3.pt").write_text("3")
    look("a", "b", "saves")
    (HERE / "LOCK").unlink(); shutil.rmtree(HERE / "results"); (HERE / "saves/1.pt").unlink()
    look("LOCK", "results", "saves")
    os.makedirs("results", exist_ok=True); Path("results/new").write_text("new"); Path("LOCK").write_text("again")
    shutil.rmtree("old"); os.makedirs("old"); os.rename("b", "c")
    look("LOCK", "results", "old", "old/state.json", "b", "c")
    print(json.dumps([seen, sorted(os.listdir("saves"))]))
"""


def test_what_a_script_makes_and_deletes_by_one_path_it_sees_by_the_other(here, monkeypatch):
    for tree in ("in-place", "project"):
        for name in ("saves/1.pt", "LOCK", "results/table.csv", "old/state.json"):
            write(f"{tree}/{name}", "0")
        here.script(HERE, MIXING, name=f"{tree}/train.py")
    in_place = json.loads(here.run("env", "--chdir=in-place", "python", "train.py").stdout)
    monkeypatch.chdir("project")
    run = ddpjobs.run("train.py")
    assert run.state == "completed", run.reason
    assert json.loads(run.folder.rank_log(0, 0).read_text()) == in_place
    assert Path("results/table.csv").exists()


def test_no_edit_reaches_a_job_without_being_on_record(here):
    pinned, data = ["configs/cls_token.yaml", "plots/small.json", ".conf/a.yaml", ".env"], "plots/labels.json"
    for name in (*pinned, data, "plots/loss.png"):
        write(name, "0.1")
    script = here.script(f"report(read=[open(name).read() for name in {[*pinned, data]}])")
    run = ddpjobs.run(script, ["--experiment", pinned[1]])
    for name in (*pinned, data):
        write(name, "999")
    time.sleep(1.1)
    run.resume(["--experiment", pinned[1]])
    assert here.reports(1) == [{"read": ["0.1"] * 4 + ["999"]}]
    assert (run.dir / "logs/attempt-1/read" / data).read_text() == "999"


def test_what_each_run_of_a_sweep_writes_beside_its_script_is_its_own(here):
    names = "metrics.json", "model.pt", "out/last.pt", "generated.py"
    for name in names:
        write(name, "before")
    script = here.script(HERE, f"for name in {names}: (HERE / name).write_text(sys.argv[2])")
    runs = ddpjobs.sweep(script, {"lr": [1, 2]}, local=True).runs
    assert [[(run.dir / "code" / name).read_text() for name in names] for run in runs] == [["1"] * 4, ["2"] * 4]
    assert [Path(name).read_text() for name in names] == ["before"] * 4


@pytest.mark.parametrize("has_record", [True, False], ids=["now", "0.1.0"])
def test_new_code_finds_the_checkpoints_that_the_script_kept_beside_itself(here, has_record):
    body = """
        (HERE / "saves").mkdir(exist_ok=True)
        step = int((HERE / "saves/latest").read_text()) if (HERE / "saves/latest").exists() else 0
        (HERE / f"saves/{step + 1}.pt").write_text(str(step + 1))
        (HERE / "saves/latest").unlink(missing_ok=True)
        (HERE / "saves/latest").symlink_to(f"{step + 1}.pt")
        (HERE / "best.json").write_text((HERE / "best.json").read_text() + "+")
        report(step=step, best=(HERE / "best.json").read_text(), lr=(HERE / "config.yaml").read_text())
    """
    write("best.json", "0"), write("config.yaml", "old"), write("dropped.py")
    run = ddpjobs.run(here.script(HERE, body))
    if not has_record:
        run.folder.snapshot_record.unlink()
    write("config.yaml", "new"), Path("dropped.py").unlink()
    assert run.resume(refresh_code=True).state == "completed"
    assert here.reports(1) == [{"step": 1, "best": "0++", "lr": "new"}]
    assert not (run.dir / "code/dropped.py").exists()


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_secrets_stay_where_they_are_and_nothing_becomes_more_open(here):
    here.run("git", "init", "-q")
    write(".gitignore", "secrets.yaml\nlocal*\ncredentials.py")
    for name in ("secrets.yaml", "local.yaml", "credentials.py"):
        write(name, "lr = 1\nhub_token = 'hunter2hunter2'")
    write("local-paths.yaml", "data: /scratch")
    write("private/notes.yaml").parent.chmod(0o700)
    body = "import credentials; report(read=[open(HERE / 'secrets.yaml').read(), open('local.yaml').read()])"
    run = ddpjobs.run(here.script(HERE, body))
    assert here.reports(1) == [{"read": ["lr = 1\nhub_token = 'hunter2hunter2'"] * 2}]
    assert not [path for path, data in contents(run.dir).items() if data and b"hunter2" in data]
    assert [mode(run.dir / "code" / name) for name in ("private", "local-paths.yaml")] == [0o700, 0o600]

    write("local.yaml", "lr = 999\nhub_token = 'hunter2hunter2'")
    assert "local.yaml has changed since the run was submitted" in run.resume([]).reason
