import codecs
import shutil
import sys
import unicodedata

import pytest
import torch

import ddpjobs
from jobs.gpu_neighbours import LENGTH, cut_into_windows, parse_arguments, read_text
from tests.doubles import async_gpu
from tests.support import ROOT, write

JOB = ROOT / "jobs" / "gpu_neighbours.py"


def logged(run, name):
    return run.results().metrics.query("name == @name")["value"].tolist()


@pytest.mark.release
@pytest.mark.slow
def test_both_versions_learn_the_same_and_explain_names_the_lines_of_the_one_that_waits():
    script = shutil.copy(JOB, write("project/.ddpjobsignore").parent)
    env = async_gpu.environment(gpus=1)
    args = ["--text", write("text.txt", read_text(None)[:16000]), "--hidden", 32, "--lr", 0.02]
    waiting = ddpjobs.run(script, [*args, "--sync", "every-op", "--epochs", 2], ranks=1, env=env)
    free = ddpjobs.run(script, [*args, "--sync", "none", "--epochs", 2], ranks=1, env=env)
    assert (waiting.state, free.state) == ("completed", "completed")

    (finding,) = [finding for finding in ddpjobs.explain(waiting.dir).findings if finding.cause == "host-sync"]
    source = JOB.read_text().splitlines()
    waits = {source[int(line.partition("neighbours.py:")[2]) - 1]: n for line, n in finding.figures["lines"].items()}
    known = {".cpu()": LENGTH, ".item()": LENGTH, "if ends.any()": LENGTH, "non_blocking": 1}
    assert {words: n for line, n in waits.items() for words in known if words in line} == known
    assert finding.figures["syncs_per_step"] == sum(known.values())
    assert set(free.results().host_syncs["count"]) == {0}

    for name in ("loss", "state_norm", "held_out_loss"):
        assert logged(free, name) == logged(waiting, name)
    assert logged(free, "accuracy") == pytest.approx(logged(waiting, "accuracy"))
    first, second = logged(free, "held_out_loss")
    assert second < first < 4  # A guess among all bytes has 5.5.


def test_every_byte_is_predicted_once():
    text = "one two three\n" * 20
    windows = cut_into_windows(text)
    assert bytes(windows[:, 1:].flatten().tolist()) == text.encode()[1 : 1 + len(windows) * LENGTH]
    assert torch.equal(windows[1:, 0], windows[:-1, -1])


TEXT = "Un café, s'il vous plaît.\n" * 5


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.replace("\n", " \r\n\r\n").encode(),
        TEXT.replace("\n", "\r").encode("utf-16"),
        unicodedata.normalize("NFD", TEXT).replace(" ", "\t").encode(),
    ],
    ids=["notepad", "utf-16", "decomposed"],
)
def test_a_text_gives_the_same_windows_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "text").write_bytes(data)
    assert torch.equal(cut_into_windows(read_text(path)), cut_into_windows(TEXT))


@pytest.mark.parametrize(
    ("data", "remedy"),
    [
        (None, "No such file"),
        (b"\x1f\x8b\x08\0", "Decompress"),
        (TEXT.encode("cp1252"), "iconv"),
        (b"text with a \0 byte", "iconv"),
        (b"\n", "0 bytes"),
    ],
    ids=["absent", "packed", "cp1252", "binary", "empty"],
)
def test_a_bad_text_is_refused_with_its_remedy(tmp_path, data, remedy):
    if data:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(ddpjobs.UsageError, match=remedy):
        cut_into_windows(read_text(tmp_path / "text"))


@pytest.mark.parametrize("argument", ["--lr=nan", "--hidden=0", "--max-steps=-1", "--seed=-1", "--sync=some"])
def test_a_bad_argument_is_refused_by_name(monkeypatch, capsys, argument):
    monkeypatch.setattr(sys, "argv", ["gpu-neighbours", argument])
    with pytest.raises(SystemExit):
        parse_arguments()
    assert argument.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]
