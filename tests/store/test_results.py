import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray

import ddpjobs
from ddpjobs import State, UsageError
from ddpjobs.config.settings import Settings
from ddpjobs.store import results
from ddpjobs.store.journal import JournalWriter
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.schema import CLOCKS, EVENTS, METRICS, RECORDED
from tests.support import made_run, record_attempt


@pytest.fixture(scope="session")
def recorded_run(tmp_path_factory):
    """Steps 0 to 3 on two ranks, and then 2 to 5 on one."""
    settings = Settings(env={"HF_TOKEN": "hunter2", "A": "1"})
    folder = made_run(tmp_path_factory.mktemp("results") / "run", args=["--lr", "0.1"], settings=settings)
    record_attempt(folder, range(4), state=State.FAILED)
    record_attempt(folder, range(2, 6), ranks=1)
    return folder


@pytest.fixture
def run(recorded_run):
    return RunFolder(Path(shutil.copytree(recorded_run.path, "run")).resolve())


def test_a_step_done_again_keeps_the_last_attempts_row(run):
    with h5py.File(run.results) as file:
        steps = file["steps"]
        assert steps["step"][:].tolist() == [0, 1, 2, 3, 4, 5]
        assert steps["attempt"][:].tolist() == [0, 0, 1, 1, 1, 1]
        assert steps["world_size"][:].tolist() == [2, 2, 1, 1, 1, 1]
        np.testing.assert_array_equal(steps["seconds"], [[0, 1, 2, 3, 4, 5], [0.1, 1.1, *[np.nan] * 4]])
        assert steps["samples"][1].tolist() == [8, 8, -1, -1, -1, -1]
        assert file["ranks/host"].asstr()[:].tolist() == [["node0", "node1"], ["node0", ""]]


def test_dataframes_are_long_and_named_as_the_file_is(run):
    loaded = ddpjobs.load("run")
    assert loaded.steps[["step", "rank"]].values.tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]] + [
        [step, 0] for step in range(2, 6)
    ]
    assert loaded.metrics.query("name == 'loss' and rank == 0")["value"].tolist() == [0, 0, 1, 1, 1, 1]
    assert loaded.attempts[["first_step", "last_step", "state"]].values.tolist() == [
        [0, 3, "failed"],
        [2, 5, "completed"],
    ]
    assert loaded.ranks["host"].tolist() == ["node0", "node1", "node0"]
    assert loaded.spans.empty
    assert (loaded.state, loaded.attrs["format"], loaded.attrs["arguments"]) == ("completed", 1, ["--lr", "0.1"])


def test_measured_data_has_units_dimensions_and_gzip(run):
    with h5py.File(run.results) as file:
        seconds = file["steps/seconds"]
        assert [axis.label for axis in seconds.dims] == ["rank", "step"]
        assert (seconds.compression, seconds.shuffle) == ("gzip", True)
        measured = [f"{table.name}/{c.name}" for table in RECORDED for c in table.columns if c.kind == "float64"]
        assert all("units" in file[name].attrs for name in measured)


@pytest.mark.skipif(not hasattr(xarray, "open_datatree"), reason="an xarray that opens trees needs a newer pandas")
@pytest.mark.slow
def test_xarray_opens_every_group(run):
    with xarray.open_datatree(run.results, engine="h5netcdf") as tree:
        assert tree["steps"]["seconds"].sel(rank=1, step=1) == 1.1
        assert tree["metrics"]["value"].dims == ("row",)


def test_h5dump_prints_the_values(run, h5dump):
    assert "0.1, 1.1, nan" in h5dump("-d", "/steps/seconds", run.results)
    assert '"loss"' in h5dump(run.results)


def test_a_secret_stays_out_of_the_file_that_people_pass_around(run):
    assert b"hunter2" not in run.results.read_bytes()
    assert ddpjobs.load("run").attrs["settings"]["env"] == {"HF_TOKEN": "(hidden)", "A": "1"}


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:3000])])
def test_a_missing_or_torn_file_is_built_again(run, damage):
    damage(run.results)
    assert len(ddpjobs.load(run.results.parent).steps) == 8


def test_newer_journals_are_read_even_while_the_user_has_the_file_open(run):
    writer = JournalWriter(run.journal(1, 0, 999))
    writer.append({METRICS: [("late \0 <b>", 6, 1.0, -1)]})
    writer.close()
    with h5py.File(run.results):
        assert ddpjobs.load(run.results).metrics["name"].iloc[-1] == "late \N{REPLACEMENT CHARACTER} <b>"


def test_results_are_built_while_python_exits_and_starts_no_threads(run, here):
    run.results.unlink()
    code = "import atexit, ddpjobs.store.results; atexit.register(lambda: print(ddpjobs.load('run')))"
    assert "6 steps" in here.run("python", "-c", code).stdout


def test_a_folder_that_cannot_be_written_is_read_through_a_temporary_file(run, monkeypatch):
    build = results.build_results

    def read_only(folder, manifest, target):  # Permissions do not bind root.
        if target.is_relative_to(run.path):
            raise PermissionError
        return build(folder, manifest, target)

    monkeypatch.setattr(results, "build_results", read_only)
    run.results.unlink()
    assert len(ddpjobs.load("run").steps) == 8
    assert not run.results.exists()


def test_results_outlive_their_journals_and_their_folder(run):
    shutil.rmtree(run.journals)
    assert len(ddpjobs.load("run").steps) == 8
    assert len(ddpjobs.load(shutil.copy(run.results, "copy.h5")).steps) == 8


def test_a_run_that_never_started_has_empty_results():
    made_run("run", state=State.CANCELLED)
    loaded = ddpjobs.load("run")
    assert [len(table) for table in (loaded.steps, loaded.metrics, loaded.ranks, loaded.attempts)] == [0] * 4


def test_foreign_and_newer_files_are_named_as_such(run):
    h5py.File("foreign.h5", "w").close()
    with pytest.raises(UsageError, match="not a results file"):
        ddpjobs.load("foreign.h5")
    with h5py.File(shutil.copy(run.results, "newer.h5"), "r+") as file:
        file.attrs["format"] = 2
    run.manifest.write_text(json.dumps({"format": 2}))
    for newer in ("newer.h5", "run"):
        with pytest.raises(UsageError, match=r"format 2.*Upgrade"):
            ddpjobs.load(newer)


def test_a_file_system_that_refuses_locks_is_written_and_read(here):
    source = "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }"
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    Path("nolock.c").write_text(source)
    here.run("cc", "-shared", "-fPIC", "-o", "nolock.so", "nolock.c")
    env = {"LD_PRELOAD": str(here.folder / "nolock.so")}
    assert "lock" in here.run("python", "-c", "import h5py; h5py.File('x.h5', 'w')", env=env, code=1).stderr
    record_attempt(folder := made_run("run"), range(3))
    folder.results.unlink()
    loaded = here.run("python", "-c", "import ddpjobs; print(len(ddpjobs.load('run').steps))", env=env)
    assert (loaded.stdout, folder.results.exists()) == ("6\n", True)


def test_an_attempt_that_went_back_undoes_the_later_steps_even_if_it_took_none():
    record_attempt(folder := made_run("run"), range(9), state=State.FAILED)
    record_attempt(folder, [], state=State.PAUSED)
    writer = JournalWriter(folder.journal(1, 0, 999))
    writer.append({EVENTS: [("resume", 4, 0.0, np.nan, "a.pt")]})
    writer.close()
    loaded = ddpjobs.load("run")
    assert loaded.steps["step"].max() == loaded.metrics["step"].max() == 3
    assert loaded.events[["name", "attempt"]].values.tolist() == [["failure", 0], ["resume", 1]]


def test_a_file_without_events_opens(run):
    with h5py.File(shutil.copy(run.results, "copy.h5"), "r+") as file:
        del file["events"]
    assert ddpjobs.load("copy.h5").events.empty


def test_a_file_from_before_phases_opens_with_them_not_measured(run):
    with h5py.File(shutil.copy(run.results, "older.h5"), "r+") as file:
        for name in ("steps/sync", "spans/pid", "ranks/gpu_uuid", "gpus", "nodes"):
            del file[name]
    older = ddpjobs.load("older.h5")
    assert older.steps["sync"].isna().tolist() == [True] * len(older.steps)
    assert (set(older.ranks["gpu_uuid"]), len(older.spans["pid"]), older.gpu_joules) == ({""}, 0, None)


def test_a_clock_that_drifts_is_put_right_between_its_two_measurements():
    record_attempt(folder := made_run("drifting"), range(3))
    JournalWriter(folder.journal(0, 1, 101)).append({CLOCKS: [(1000.0, 5.0, 0.0), (1002.0, 6.0, 0.0)]})
    starts = ddpjobs.load("drifting").steps.groupby("rank")["start"].agg(list)
    assert starts.tolist() == [[1000, 1001, 1002], [1005, 1006.5, 1008]]
