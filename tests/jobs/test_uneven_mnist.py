import gzip
import re
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest

import ddpjobs
from jobs.uneven_mnist import idx_folder
from tests.support import ROOT

FASHION = Path("/usr/share/datasets/fashion-mnist")


def last_accuracy(path):
    with h5py.File(path) as file:
        metrics = file["metrics"]
        return metrics["value"][:][metrics["names"].asstr()[:][metrics["name"][:]] == "accuracy"][-1]


def test_the_demo_draws_a_bar_passes_95_percent_and_says_where_its_results_are(here):
    code, drawn = here.in_terminal(ROOT / "scripts/demo")
    assert code == 0, drawn
    assert "\N{BOX DRAWINGS HEAVY HORIZONTAL}" in drawn
    assert "step 200/200" in drawn
    path = re.search(r"Results: (\S+)", drawn)[1]
    assert last_accuracy(path) > 0.95
    steps = ddpjobs.load(path).steps
    assert (set(steps["rank"]), set(steps["samples"])) == ({0, 1}, {100})


@pytest.mark.parametrize(("mpi", "plugin"), [("auto", "pmi2"), ("openmpi", "pmix")])
def test_it_does_the_same_across_two_nodes(login, h5dump, request, mpi, plugin):
    if mpi == "openmpi":
        request.getfixturevalue("open_mpi")
    done = login.ddpjobs("submit", "uneven-mnist", "-N", 2, "--wait", "--mpi", mpi, "--", "--epochs", 2)
    path = Path(re.search(r"Results: (\S+)", done.stdout)[1])
    assert "step 40/40" in done.stderr
    assert last_accuracy(path) > 0.8
    assert '"node1", "node2"' in h5dump("-d", "/ranks/host", path)
    assert f"srun --mpi={plugin}" in login.ddpjobs("logs", path).stdout


def write_idx(path, array):
    data = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.astype("uint8").tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def test_it_learns_from_a_folder_of_idx_files(here):
    if not FASHION.is_dir():
        pytest.skip("Fashion-MNIST is missing. Run: apt-get install dataset-fashion-mnist")
    train, held_out, classes = idx_folder(FASHION)
    assert (len(train), len(held_out), classes) == (60_000, 10_000, 10)
    images, labels = train[:4000]
    write_idx(here.folder / "train-images-idx3-ubyte", images[:, 0].numpy())
    write_idx(here.folder / "train-labels-idx1-ubyte.gz", labels.numpy())
    run = ddpjobs.run("uneven-mnist", ["--data", here.folder, "--epochs", 3], ranks=2)
    assert last_accuracy(run.dir / "results.h5") > 0.7


def test_a_folder_without_whole_idx_files_is_refused(tmp_path):
    with pytest.raises(ddpjobs.UsageError, match="holds no train-images"):
        idx_folder(tmp_path)
    write_idx(images := tmp_path / "train-images.gz", np.zeros((3, 28, 28)))
    write_idx(tmp_path / "train-labels", np.zeros(2))
    with pytest.raises(ddpjobs.UsageError, match="3 images for 2 labels"):
        idx_folder(tmp_path)
    images.write_bytes(images.read_bytes()[:-12])
    with pytest.raises(ddpjobs.UsageError, match="cut short"):
        idx_folder(tmp_path)
