"""Files that others' jobs wrote, against the answers that come with them."""

import numpy as np
import pytest

import ddpjobs
from ddpjobs.analysis.importers import import_logs
from ddpjobs.store.schema import PHASES
from tests.support import NCCL_TRANSPORTS, ROOT

DATA = ROOT.parent / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the shared data is absent")


def imported(name):
    import_logs([DATA / name], "imported.h5")
    results = ddpjobs.load("imported.h5")
    steps = results.steps.dropna()
    np.testing.assert_allclose(steps[[phase.name for phase in PHASES]].sum(axis=1), steps["seconds"])
    return results


def test_rank_7_of_dlrm_arrives_last():
    results = imported("traces/dlrm-8-ranks")
    kernels = results.spans[results.spans["name"].str.startswith("nccl")].groupby("rank")["seconds"].sum()
    assert (results.steps["seconds"] * 1000).round(1).tolist() == [14.5, 19.9, 13.0, 19.3, 18.0, 17.8, 13.1, 12.5]
    assert (kernels * 1000).round(1).tolist() == [5.8, 11.3, 3.5, 9.8, 6.6, 6.3, 3.6, 1.7]
    assert results.steps.set_index("rank")["sync"].idxmin() == 7


@pytest.mark.parametrize(("workers", "milliseconds", "waiting"), [(0, 174.9, 39.6), (4, 139.7, 1.0)])
def test_resnet_waits_for_data_without_workers(workers, milliseconds, waiting):
    results = imported(f"traces/resnet50-workers-{workers}.json.gz")
    steps = results.steps
    assert (len(steps), round(steps["seconds"].mean() * 1000, 1)) == (6, milliseconds)
    assert round(100 * steps["data"].sum() / steps["seconds"].sum(), 1) == waiting
    assert results.host_syncs[["name", "count"]].values.tolist() == [["resnet50_profiler_api.py:44", 12]]


@pytest.mark.parametrize(
    ("name", "ranks", "steps", "device", "syncs"),
    [
        ("alexnet", [], 0, "cuda:0", 21),
        ("event-sync", [0], 1, "cuda:0", 3),
        ("cpu-only", [34], 1, "cpu", 0),
        ("no-rank", [0], 1, "", 0),
        ("nanoseconds", [0], 5, "cuda:0", 0),
    ],
)
def test_odd_traces(name, ranks, steps, device, syncs):
    results = imported(f"traces/{name}.json.gz")
    recorded = results.steps.dropna()
    assert (recorded["rank"].unique().tolist(), len(recorded)) == (ranks, steps)
    assert (results.ranks.query("pid > 0")["device"].item(), results.host_syncs["count"].sum()) == (device, syncs)


@pytest.mark.parametrize(("name", "transports"), NCCL_TRANSPORTS)
def test_transports(name, transports):
    assert set(imported(f"nccl/{name}.log").network["detail"]) == transports


@pytest.mark.parametrize(
    ("name", "joules"),
    [
        ("rtx3090", 3814),
        ("a100", 1776),
        ("no-header", 159221),
        ("h100-all-fields", None),
        ("h100-mig-all-fields", None),
    ],
)
def test_energy(name, joules):
    results = imported(f"nvidia-smi/{name}.csv")
    assert results.gpu_joules == (joules and pytest.approx(joules, abs=0.5))
    assert (results.gpus["uuid"].nunique(), results.gpus["mig"].max() == 1) == (1, "mig" in name)
