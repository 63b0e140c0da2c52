"""A large run is read in parts, with labels as numbers and constants as one value. Its answers must be the same."""

import msgspec
import numpy as np
import pytest

from benchmarks import many_ranks
from ddpjobs.analysis.explain.explain import explain
from ddpjobs.analysis.model import overlap, table
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.report.page import write_report
from ddpjobs.store import results, schema
from ddpjobs.store.hdf5 import chunks, read
from ddpjobs.store.manifest import read_manifest
from ddpjobs.store.results import Results
from ddpjobs.store.run_dir import RunFolder

RANKS, STEPS = 9, 1000
UNUSED = {"events", "failures"}
"""A run that completes without a save records none."""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    many_ranks.write_run(path := tmp_path_factory.mktemp("large") / "run", RANKS, STEPS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_VALUES", 2048)
        return Results.of_run(folder := RunFolder.at(path), read_manifest(folder))


@pytest.fixture
def in_parts(whole, monkeypatch):
    monkeypatch.setattr(results, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 2048)
    monkeypatch.setattr(chunks, "_UNIFORM_RATIO", 2)
    monkeypatch.setattr(read, "SMALL_BYTES", 0)
    monkeypatch.setattr(read, "BLOCK_VALUES", 3000)
    monkeypatch.setattr(table, "BLOCK_VALUES", 1000)
    monkeypatch.setattr(table, "_SORTED_AT_ONCE", 100)
    return Results(whole.path, sparing=True)


def test_the_benchmark_fills_every_table_that_a_real_run_does(whole):
    assert {one.name for one in schema.ROW_TABLES if not len(whole.arrays(one.name)["rank"])} == UNUSED


def test_every_column_reads_the_same_in_parts(whole, in_parts):
    assert read.is_uniform(in_parts.arrays("metrics")["name"])
    for one in schema.RECORDED:
        for name, values in whole.arrays(one.name).items():
            if values.dtype != object:
                np.testing.assert_array_equal(
                    read.rows_of(in_parts.arrays(one.name), name, np.s_[3:2500]), values[3:2500]
                )
            np.testing.assert_array_equal(in_parts.arrays(one.name)[name], values)


def test_the_explanation_and_the_report_are_the_same_in_parts(whole, tmp_path, request):
    def answers(run):
        write_report({"large": run}, tmp_path / "report.html")
        return msgspec.to_builtins(explain(run)), (tmp_path / "report.html").read_text()

    expected = answers(whole)
    assert [(one["cause"], one["ranks"]) for one in expected[0]["findings"]] == [("straggler", [6])]
    assert answers(request.getfixturevalue("in_parts")) == expected


def test_overlap_is_summed_across_parts(whole, in_parts):
    run = RunData(in_parts)
    rows = whole.overlap[whole.overlap["step"].isin(run.steps.indices)]
    least = rows.groupby("step")["gradient_sync"].min().mean()
    assert overlap.gradient_share(run) == pytest.approx(least / run.steps.network.mean(), rel=1e-12)
    np.testing.assert_allclose(overlap.hidden_loading(run), rows.groupby("rank")["hidden_data"].mean())


@pytest.mark.parametrize("seed", range(8))
def test_rows_are_filtered_and_grouped_as_by_pandas(whole, in_parts, seed):
    draw, frame = np.random.default_rng(seed), whole.lines
    first, last = np.sort(draw.choice(frame["start"], 2))
    rows = table.Rows(in_parts.arrays("lines")).where(role="rank").between("start", first, last)
    frame = frame[frame["start"].between(first, last)]
    if seed % 2:
        rows, frame = rows.passing("phase", lambda phase: phase != "data"), frame[frame["phase"] != "data"]
    keys = draw.choice(["attempt", "rank", "pid", "name", "phase", "start"], 2, replace=False).tolist()
    found = [(key, own["seconds"].tolist(), own.first("inside")) for key, own in rows.groups(*keys)]
    groups = frame.groupby(keys, sort=False)
    assert found == [(key, own["seconds"].tolist(), own["inside"].iloc[0]) for key, own in groups]
    assert rows.read("samples").tolist() == frame["samples"].tolist()
    assert rows.distinct(keys[0]) == frame[keys[0]].value_counts().to_dict()
    totals = {key: total for key, total in rows.totals("samples", keys[0]).items() if total}
    assert totals == frame.groupby(keys[0])["samples"].sum().to_dict()
    ranges, least = groups["samples"].transform(np.ptp), draw.integers(1, 8)
    varying = rows.varying("samples", "attempt", within=tuple(keys), by_at_least=least)
    assert varying["seconds"].tolist() == frame["seconds"][ranges >= least].tolist()
    limits = draw.choice(frame["start"], 4)
    assert rows.count_below("start", limits).tolist() == frame["start"].searchsorted(limits).tolist()
