import atexit
import io
import multiprocessing
import os
import re
import signal
import socket
import zipfile

import numpy as np
import psutil
import pytest
import torch
from scipy import sparse

import ddpjobs
from jobs import graphsage
from jobs.graphsage import FEATURES, Graph, Sampler, fetch, partition, parts_of_ranks, read_graph, start_servers
from tests.support import ROOT, Host, is_gone, kill, wait_until

CORA = ROOT.parent / "shared" / "data" / "graphs" / "cora.npz"
TOKEN = bytes(range(16))
SIZE = 90


@pytest.fixture(scope="module")
def graph_run(tmp_path_factory):
    """The folder of 40 steps on the digits, on two ranks with two samplers each, which a slow server holds up."""
    args = "--batch", 20, "--max-steps", 40, "--samplers", 2, "--latency", 27, "--service", 33
    with Host(tmp_path_factory.mktemp("graphsage")) as host:
        host.ddpjobs("run", "graphsage", "-n", 2, "--dir", "run", "--", *args)
    return host.folder / "run"


@pytest.fixture
def graph():
    """A vertex's first feature is its number. Vertex 0 has no link, and vertex 1 has one to itself."""
    draws = np.random.default_rng(0)
    links = draws.random((SIZE, SIZE)) < 0.05
    links[0], links[:, 0], links[1, 1] = False, False, True
    features = np.column_stack([np.arange(SIZE), draws.random(SIZE)]).astype(np.float32)
    return Graph(sparse.csr_array(links), features, np.arange(SIZE) % 3)


@pytest.fixture
def served(graph):
    """The graph's three parts, and the address of each one's two servers."""
    parts, before = partition(graph, 3), set(multiprocessing.active_children())
    yield parts, [start_servers(part, "127.0.0.1", TOKEN, 2) for part in parts]
    for server in set(multiprocessing.active_children()) - before:
        atexit.unregister(server.kill)
        server.kill()
        server.join()


def test_it_learns_the_digits_and_leaves_no_process_behind(graph_run):
    results = ddpjobs.load(graph_run)
    accuracy = results.metrics.query("name == 'accuracy'")["value"].iloc[-1]
    assert accuracy > 0.8
    assert f"step 40: held-out accuracy {accuracy:.1%}" in Host(graph_run).ddpjobs("logs", graph_run).stdout
    assert set(results.steps.groupby("step")["samples"].sum()) == {40}
    assert wait_until(lambda: all(is_gone(int(pid)) for pid in set(results.spans["pid"])))


def test_explain_splits_the_wait_into_sampling_fetching_and_serving(graph_run):
    explanation = ddpjobs.explain(graph_run, "samplers=4")
    said = " ".join([*explanation.notes, *(finding.evidence for finding in explanation.findings)])
    assert all(re.search(rf"{span} \d", said) for span in ("sampling", "remote fetch", "serving")), said
    assert "2 samplers" in said
    assert explanation.what_if.step_seconds >= 0.9 * 2 * 0.033


def test_a_samplers_spans_follow_one_another_and_each_request_is_served_inside_a_fetch(graph_run):
    spans = ddpjobs.load(graph_run).spans.sort_values("start")
    spans = spans.assign(end=spans["start"] + spans["seconds"])
    fetches, servings = (spans[spans["name"] == name] for name in ("remote fetch", "serving"))
    assert (fetches["pid"].nunique(), servings["pid"].nunique()) == (2 * 2 + 2, 2)  # The ranks fetch to evaluate.
    assert min(fetches["seconds"]) >= 0.009 + 0.011
    for _, own in spans[spans["name"].isin(["sampling", "remote fetch", "serving"])].groupby("pid"):
        assert (own["start"].to_numpy()[1:] > own["end"].to_numpy()[:-1] - 1e-3).all()
    for serving in servings.head(2 * 2 * 30).itertuples():  # At the end, a sampler may be stopped in a fetch.
        theirs = fetches[fetches["rank"] != serving.rank]
        assert ((theirs["start"] < serving.start) & (serving.end < theirs["end"] + 1e-3)).any()


@pytest.mark.release
@pytest.mark.skipif(not CORA.exists(), reason="the shared data are absent")
def test_accuracy_on_cora_passes_78_percent(here):
    done = here.ddpjobs("run", "graphsage", "-n", 2, "--", "--graph", CORA, "--epochs", 3, "--samplers", 0)
    assert float(re.search(r"held-out accuracy (.*)%", done.stdout)[1]) > 78


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_parts_hold_each_vertex_and_link_once_and_the_same_labels_out(graph, count):
    parts = partition(graph, count)
    names = np.concatenate([part.features[:, 0] for part in parts]).astype(int)
    assert sorted(names) == list(range(SIZE))
    assert [len(part.labels) for part in parts] == pytest.approx([SIZE / count] * count, abs=2)
    assert np.array_equal(np.concatenate([part.labels for part in parts]), graph.labels[names])
    links = (graph.links + graph.links.T).toarray()
    np.fill_diagonal(links, np.arange(SIZE) == 0)
    assert np.array_equal(sparse.vstack([part.links for part in parts]).toarray(), links[names][:, names])
    (whole,) = partition(graph, 1)
    assert np.array_equal(np.concatenate([part.held_out for part in parts]), whole.held_out[names])
    assert whole.held_out.sum() == SIZE / 5


def test_the_ranks_of_a_node_share_a_part_unless_it_is_the_only_node():
    assert parts_of_ranks(["b", "b", "a", "a"]) == [0, 0, 1, 1]
    assert parts_of_ranks(["a", "a", "a"]) == [0, 1, 2]


def test_a_batch_from_three_parts_equals_one_from_the_whole_graph(graph, served):
    parts, addresses = served
    whole = graphsage.Part(
        *(0, np.array([0, SIZE]), sparse.vstack([part.links for part in parts], "csr")),
        *(np.concatenate([getattr(part, name) for part in parts]) for name in ("features", "labels", "held_out")),
        classes=3,
    )
    neighbours = (graph.links + graph.links.T).toarray()
    neighbours[0, 0] = True
    for part in parts:
        batches = []
        for sampler in Sampler(part, addresses, TOKEN), Sampler(whole, [], TOKEN):
            np.random.seed(part.number)
            batches.append(sampler(part.vertices[::-1]))
        remote, local = batches
        assert torch.equal(remote.features, local.features)
        assert all(map(np.array_equal, [*remote.hops, remote.labels], [*local.hops, local.labels]))
        names = remote.features[:, 0].long().numpy()
        assert set(names) > set(part.features[:, 0])
        for hop in remote.hops:
            assert neighbours[names[hop[:, :1]], names[hop[:, 1:]]].all()
            names = names[hop[:, 0]]
        assert np.array_equal(names, part.features[::-1, 0])
        assert np.array_equal(remote.labels, graph.labels[names])


def test_a_server_refuses_a_wrong_request_and_answers_the_next(served):
    (part, other, _), (address, *_) = served
    own, answer = part.vertices[:1, None], np.zeros((1, 2), np.float32)
    for token, kind, rows in [(bytes(16), FEATURES, own), (TOKEN, 7, own), (TOKEN, FEATURES, other.vertices[:1, None])]:
        with pytest.raises(RuntimeError, match="Connection closed by the graph's server"):
            fetch(address, token, kind, rows, answer)
    socket.create_connection(address).close()
    assert not answer.any()
    fetch(address, TOKEN, FEATURES, own, answer)
    assert np.array_equal(answer, part.features[:1])


def test_a_server_outlives_slurms_sigterm_but_not_its_killed_rank(graph):
    (part,), answer = partition(graph, 1), np.zeros((1, 2), np.float32)
    ours, theirs = multiprocessing.Pipe()

    def be_a_rank():
        theirs.send(start_servers(part, "127.0.0.1", TOKEN, 1))
        signal.pause()

    (rank := multiprocessing.get_context("fork").Process(target=be_a_rank)).start()
    try:
        fetch(address := ours.recv(), TOKEN, FEATURES, np.array([[1]]), answer)
        (server,) = psutil.Process(rank.pid).children()
        os.kill(server.pid, signal.SIGTERM)
        fetch(address, TOKEN, FEATURES, np.array([[2]]), answer)
        assert answer[0, 0] == 2
    finally:
        kill(rank.pid)
        rank.join()
    assert wait_until(lambda: is_gone(server.pid))


def as_csr(name, matrix):
    return {f"{name}_{key}": getattr(matrix, key) for key in ("data", "indices", "indptr", "shape")}


def saved(graph, **changes):
    arrays = as_csr("adj", graph.links) | {"attr_matrix": graph.features, "labels": graph.labels} | changes
    np.savez_compressed(file := io.BytesIO(), **{key: value for key, value in arrays.items() if value is not None})
    return file.getvalue()


def test_features_may_be_dense_or_sparse_and_pickled_extras_are_left_unread(graph, tmp_path):
    as_sparse = as_csr("attr", sparse.csr_array(graph.features)) | {"attr_matrix": None}
    for changes in as_sparse, {"names": np.array([{}], object)}:
        (path := tmp_path / "graph.npz").write_bytes(saved(graph, **changes))
        links, features, labels = read_graph(path)
        assert np.array_equal(links.toarray(), graph.links.toarray())
        assert np.array_equal(features, graph.features / (SIZE - 1))
        assert np.array_equal(labels, graph.labels)


def test_a_bad_file_is_refused_with_its_remedy(graph, tmp_path, monkeypatch):
    good, path = saved(graph), tmp_path / "graph.npz"
    with zipfile.ZipFile(other := io.BytesIO(), "w") as archive:
        archive.writestr("notes.txt", "no arrays")
    wide = as_csr("attr", sparse.csr_array((SIZE, 2**30))) | {"attr_matrix": None}
    with pytest.raises(ddpjobs.UsageError, match=r"No such file.*--graph"):
        read_graph(path)
    for data, message in [
        (b"", "truncated"),
        (good[:-100], "Download it again"),
        (good[:100] + bytes(100) + good[200:], "Download it again"),
        (b"source,target\n0,1\n", ".npz file"),
        (other.getvalue(), "adj_data is not"),
        (saved(graph, labels=graph.labels.astype(object)), "Object arrays cannot be loaded"),
        (saved(graph, labels=graph.labels[1:]), "shape mismatch"),
        (saved(graph, labels=graph.labels - 1), "non-negative"),
        (saved(graph, adj_indices=graph.links.indices + SIZE), "not a graph"),
        (saved(graph, attr_matrix=graph.features * np.nan), "finite features"),
        (saved(graph, **wide), "the limit is 1 GB"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ddpjobs.UsageError, match=message):
            read_graph(path)
    monkeypatch.setattr(graphsage, "MAX_GRAPH_BYTES", 10_000)
    path.write_bytes(saved(graph, padding=np.zeros(10_000)))
    with pytest.raises(ddpjobs.UsageError, match="too large"):
        read_graph(path)
    with pytest.raises(ddpjobs.UsageError, match="Use fewer nodes or ranks"):
        partition(graph, SIZE + 1)
