"""Placeholders, and the runs of a sweep that would share a checkpoint without them."""

import json
from pathlib import Path

import pytest
import torch

import ddpjobs
from ddpjobs.launch.grid import with_point
from ddpjobs.rank.script.checkpoint_owners import CheckpointOwners
from tests.support import made_run, write

RESUMING = """
    import torch
    out = sys.argv[sys.argv.index("--output_dir") + 1]
    os.makedirs(out, exist_ok=True)
    try:
        step = torch.load(f"{out}/net")["step"]
    except Exception:
        step = 0
    torch.save({"step": step + 5}, f"{out}/net.tmp")
    os.replace(f"{out}/net.tmp", f"{out}/net")
    with open(os.environ["DDPJOBS_RUN_DIR"] + "/seen.json", "w") as file:
        json.dump([step, *sys.argv[1:]], file)
"""


def test_a_run_fails_before_it_touches_anothers_checkpoint_and_goes_on_with_a_folder_of_its_own(here):
    options = "--grid", "lr=1,2", "--local", "--slots", 1, "--dir", "sweep"
    done = here.ddpjobs("sweep", here.script(RESUMING), *options, "--", "--output_dir", "out", code=1)
    first, second = ddpjobs.Sweep("sweep").runs
    assert "1 completed, 1 failed" in done.stdout
    assert f"{here.folder}/out/net, a checkpoint of run 0-lr=1" in second.reason
    assert "{dir}" in second.reason
    assert torch.load("out/net", weights_only=True) == {"step": 5}

    here.ddpjobs("resume", "sweep", "--", "--output_dir", "{dir}/out", "optim.lr={lr}", "${dir}")
    assert json.loads((second.dir / "seen.json").read_text()) == [
        0,
        "--output_dir",
        f"{second.dir}/out",
        "optim.lr=2",
        "${dir}",
    ]
    assert first.state == "completed"


@pytest.mark.parametrize(
    ("args", "given"),
    [
        (["optim.lr={lr}"], ["optim.lr=1", "--a.b", "{lr}"]),
        (["--lr={lr}", "--name", "{a.b}-{lr}"], ["--lr=1", "--name", "{lr}-1"]),
        (["--lr", "{lr}", "{dir}/{a.b}"], ["--lr", "1", "{dir}/{lr}"]),
        (['{"lr":{lr}}', "${lr} {} {step} { lr } {"], ['{"lr":1}', "${lr} {} {step} { lr } {", "--a.b", "{lr}"]),
        (["${lr}"], ["${lr}", "--lr", "1", "--a.b", "{lr}"]),
    ],
)
def test_a_value_goes_where_its_name_stands_and_other_braces_stay(args, given):
    assert with_point(args, {"lr": "1", "a.b": "{lr}"}) == given


def test_a_grid_cannot_take_the_name_of_the_runs_folder():
    assert with_point([], {"dir": "a"}) == ["--dir", "a"]
    with pytest.raises(ddpjobs.UsageError, match="named dir"):
        with_point(["{dir}"], {"dir": "a"})


@pytest.mark.parametrize(
    ("name", "contents", "has_trained", "is_checkpoint"),
    [
        ("out/checkpoint-500/trainer_state.json", None, False, True),
        ("lightning_logs/epoch=0-step=9.ckpt", None, False, True),
        ("out/a.bin", {"epoch": 1}, False, True),
        ("out/mnist_cnn.pt", {"fc.weight": 1}, True, True),
        ("out/mnist.pt", {"net": {"fc.weight": 1}, "it": 5}, True, True),
        ("out/mnist.pt", [5, {"param_groups": []}], True, True),
        ("out/final_metrics.json", None, True, False),
        ("out/model.safetensors", None, True, True),
        ("pretrained/model.safetensors", None, False, False),
        (".cache/torch/hub/checkpoints/resnet.pth", None, True, False),
        ("features/17.pt", [1, 2], True, False),
        ("checkpoints/train.log", None, True, False),
        ("data/statements.json", None, True, False),
    ],
)
def test_checkpoints_belong_to_one_run_and_downloads_caches_and_logs_to_all(name, contents, has_trained, is_checkpoint):
    first, second = (CheckpointOwners(made_run(f"sweep/{run}"), 0, 0) for run in "ab")
    Path("sweep/logs").mkdir()
    first.has_trained = has_trained
    first.before_write(name, contents)
    write(name)
    first.before_read(name, by_torch=True)
    for use in (
        lambda: second.before_read(name, by_torch=True),
        lambda: second.before_write(name),
        lambda: second.before_removal(str(Path(name).parent)),
    ):
        if is_checkpoint:
            with pytest.raises(ddpjobs.UsageError, match=r"\{dir\}"):
                use()
        else:
            use()
    Path(name).unlink()
    second.before_write(name, contents)
