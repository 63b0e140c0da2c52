"""One run of train.py, which is interrupted three times on two ranks, and then goes on on three."""

import json
import math
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

import ddpjobs
from ddpjobs.cli.export import export
from ddpjobs.store.checkpoints import list_checkpoints
from ddpjobs.store.run_dir import RunFolder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.xdist_group("sharded"),
    pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public from torch 2.6"),
]
MODELS = "fsdp2", "zero", "flat", "original", "parallel"
EXACTLY = {"rtol": 0, "atol": 0}


def load(path):
    return torch.load(path, weights_only=True)


def flip_a_bit(path, place=0.5):
    data = bytearray(path.read_bytes())
    data[int(place * len(data))] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    base = tmp_path_factory.mktemp("sharded")
    script, began = shutil.copy(Path(__file__).with_name("train.py"), base), time.monotonic()
    mishaps = "sigterm@1", "limit@4", "kill@9"
    run = ddpjobs.run(script, [12, *mishaps], ranks=2, dir=base / "run", checkpoint_every="3steps")
    limit = math.ceil(2 * (time.monotonic() - began))  # The first attempt shows how slow the machine is.
    assert run.resume(time=f"{limit}s").state == "paused", run.reason
    assert run.resume(time="1h").state == "completed", run.reason
    shutil.copytree(run.dir, on_two := base / "on-two")
    older, newest = list_checkpoints(run.folder)
    flip_a_bit(newest.path / "__1_0.distcp")
    assert run.resume([16], ranks=3).state == "completed", run.reason
    return SimpleNamespace(run=run, dir=run.dir, on_two=on_two, older=older, damaged=newest)


def test_sharded_models_end_on_the_unbroken_weights_after_a_limit_a_preemption_and_a_kill_in_mid_save(job):
    assert_close(load(job.dir / "end-12.pt"), load(job.dir / "unbroken-12.pt"), **EXACTLY)
    assert job.run.results().attempts["state"].tolist()[:2] == ["paused", "paused"]
    assert "time limit" in job.run.results().attempts["reason"][1]
    resumes = job.run.results().events.query("name == 'resume' and rank == 0")["step"].tolist()
    assert len(resumes) == 4
    assert 0 < resumes[0] < resumes[1] <= resumes[2] < 10
    assert not list((job.on_two / "checkpoints").glob(".*"))


def test_they_go_on_on_three_ranks_from_the_checkpoint_before_a_damaged_one(job):
    assert_close(load(job.dir / "end-16.pt"), load(job.dir / "unbroken-16.pt"), rtol=1e-4, atol=1e-5)
    log = job.run.folder.rank_log(4, 0).read_text()
    assert f"{job.damaged.path.name} is damaged (wrong checksum of __1_0.distcp). Using {job.older.path.name}" in log
    assert "differently" not in log
    assert "overriding" not in log


def test_each_rank_writes_its_half_in_torchs_own_format(job):
    path = list_checkpoints(RunFolder(job.on_two))[-1].path
    first, second = ((path / f"__{rank}_0.distcp").stat().st_size for rank in range(2))
    assert first == pytest.approx(second, rel=0.3)  # Rank 0 has more of the tiny tensors, each with a header.
    assert sum(file.stat().st_size for file in path.glob("*.pt")) < first / 5
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state := {"fsdp2.up.weight": torch.empty(30_000, 5)}, checkpoint_id=path)
    assert torch.equal(state["fsdp2.up.weight"], load(job.dir / "end-12.pt")["fsdp2"]["up.weight"])


def test_job_save_and_export_give_one_file_of_whole_tensors(job, capsys):
    wanted, saved = load(job.dir / "end-12.pt"), load(job.on_two / "checkpoints" / "final.pt")
    export(str(job.on_two), "weights", "weights.pt")
    assert "Weights of step 12: weights.pt" in capsys.readouterr().out
    assert load("weights.pt").keys() == set(MODELS)
    for file in saved, load("weights.pt"):
        assert_close({name: file[name] for name in MODELS}, {name: wanted[name] for name in MODELS}, **EXACTLY)
    assert saved["fsdp2"]["tied.weight"].data_ptr() == saved["fsdp2"]["again.weight"].data_ptr()
    weights = [torch.nn.Parameter(one) for name, one in saved["zero"].items() if name != "again.weight"]
    (plain := torch.optim.Adam(weights)).load_state_dict(saved["zero_optimizer"])
    assert [plain.state[weight]["exp_avg"].shape for weight in weights] == [weight.shape for weight in weights]


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "rank-1.pt", "state.pt", "checksums.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink], ids=["flipped", "deleted"])
def test_damage_to_any_part_is_found(job, name, damage):
    _, newest = list_checkpoints(RunFolder.at(shutil.copytree(job.on_two, "run")))
    damage(newest.path / name)
    with pytest.raises(ddpjobs.UsageError, match=f"is damaged .*{name}"):
        export(str(newest.path), "weights")


def test_the_export_falls_back_on_the_checkpoint_before_a_damaged_one(job, capsys):
    older, newest = list_checkpoints(RunFolder.at(shutil.copytree(job.on_two, "run")))
    flip_a_bit(newest.path / "state.pt")
    export("run", "weights")
    assert f"Weights of step {older.step}: run/weights.pt" in capsys.readouterr().out


def test_sharded_weights_are_not_taken_for_diverged_replicas(job):
    assert "replicas-diverged" not in [finding.cause for finding in ddpjobs.explain(job.dir).findings]


def test_backward_gives_fsdp_the_gradient_of_one_process_with_any_accumulation(job):
    errors = json.loads((job.dir / "gradients-0.json").read_text())
    assert errors == pytest.approx(dict.fromkeys(["FSDP2 by 1", "FSDP2 by 3", "large FSDP2", "FSDP1"], 0), abs=1e-6)


def test_evaluate_gives_each_sample_once_while_ranks_without_a_batch_lend_their_shards(job):
    ranks = [json.loads(path.read_text()) for path in job.dir.glob("evaluations-*.json")]
    assert len(ranks) == 3
    for evaluations in zip(*ranks, strict=True):
        wanted = evaluations[0]["wanted"]
        assert sorted(one for rank in evaluations for one in rank["outputs"]) == pytest.approx(sorted(wanted))
        longest = max((rank["means"] for rank in evaluations), key=len)
        assert longest[-1] == pytest.approx(wanted[-1])
        assert all(rank["mode"] for rank in evaluations)
