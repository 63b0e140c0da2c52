import ctypes
import importlib
import runpy

import pytest
import torch

from tests.support import ROOT, write

ON_THE_DOUBLE = """
    import pathlib, sys, torch, gpu_check

    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
    gpu_check.DEVICE, gpu_check.JOBS = "cpu", pathlib.Path("jobs")
    sys.exit(gpu_check.main())
"""
PACKED = """
    import json, os, pathlib, time, pynvml, ddpjobs

    start, visible = time.time(), os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    pynvml.nvmlInit()
    uuid = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(int(visible[0])))
    (listed := pathlib.Path(os.environ["NVML_DOUBLE"], f"pids-{visible[0]}")).write_text(str(os.getpid()))
    while 0 not in ddpjobs.load(pathlib.Path(__file__).parents[1]).arrays("gpu_processes")["rank"]:
        time.sleep(0.1)
    listed.unlink()  # Or the pack would wait for the GPU to be free.
    print("TOLD", json.dumps(dict(uuid=uuid, visible=len(visible), cores=[0], start=start, end=time.time())))
"""


@pytest.fixture
def no_submitit(here):
    return str(write(here.folder / "site/submitit.py", "raise ImportError").parent)


def test_without_a_gpu_it_says_so_and_it_needs_no_submitit(here, no_submitit):
    env = {"PYTHONPATH": no_submitit, "PYTHON": "python"}
    assert "finds no GPU" in here.run(ROOT / "scripts" / "gpu-check", env=env, code=2).stderr
    program = f"import ddpjobs; print(ddpjobs.run({here.script('', name='project/train.py')!r}, ranks=1).state)"
    assert here.run("python", "-c", program, env=env).stdout == "completed\n"


def test_a_job_finds_its_gpus_uuid_under_a_torch_that_does_not_tell_it(nvml_library, monkeypatch):
    driver = ctypes.CDLL(f"{nvml_library}/libnvidia-ml.so.1")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: object())
    assert runpy.run_path(f"{ROOT}/scripts/gpu_checks/kit.py")["own_uuid"]().startswith("GPU-50000000-0000-")


def test_packing_passes_on_the_double_of_one_gpu_in_exclusive_mode(here, driver, no_submitit):
    write("jobs/.ddpjobsignore"), write("jobs/packed.py", PACKED)
    env = driver.env | {"PYTHONPATH": f"{ROOT / 'scripts'}:{no_submitit}", "CUDA_VISIBLE_DEVICES": "5"}
    said = here.run("python", write("check.py", ON_THE_DOUBLE), "packing", env=env).stdout
    assert said.count("was given GPU-5") == said.count("NVML saw it there") == 2
    assert "ok    with share_gpus, no two runs held a GPU in exclusive mode" in said


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("gpu_check")


@pytest.fixture
def stays(gpu_check):
    """Four runs that take turns on two GPUs. The keywords change the first."""

    def stays(mode=0, **changes):
        first, *rest = (
            gpu_check.Stay(f"run-{n}", gpu, 1, [n % 2], n // 2, n // 2 + 0.9, gpu, [gpu], True, False, mode)
            for n, gpu in enumerate(["GPU-a", "GPU-b"] * 2)
        )
        return [first._replace(**changes), *rest]

    return stays


def with_outcome(outcome, findings):
    return "\n".join(words for passed, words in findings if passed is outcome)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"given": "GPU-b"}, "run-0 was given GPU-b. CUDA ran on GPU-a"),
        ({"visible": 2}, "2 visible"),
        ({"seen_on": ["GPU-a", "GPU-b"], "ok": False}, "NVML saw it on GPU-a and GPU-b"),
        ({"end": 1.5}, "a GPU at once; but run-0 and run-2 did"),
        ({"cores": [0, 1]}, "a core at once; but run-0 and run-1 did"),
    ],
)
def test_packing_names_a_misplaced_run(gpu_check, stays, fault, words):
    assert all(passed for passed, _ in gpu_check.judge_placement(stays(), gpus=2, cores=2))
    assert words in with_outcome(False, gpu_check.judge_placement(stays(**fault), gpus=2, cores=2))


def test_packing_says_what_the_machine_cannot_show(gpu_check, stays):
    findings = [*gpu_check.judge_placement(stays(seen_on=[], ok=None), 2, 2), *gpu_check.judge_sharing(stays(end=1.5))]
    assert not with_outcome(False, findings)
    assert "NVML cannot tell where 1 of 4 runs were" in with_outcome(None, findings)
    assert "exclusive mode, so that is not checked" in with_outcome(None, findings)


def test_packing_fails_where_runs_share_an_exclusive_gpu_or_never_share_another(gpu_check, stays):
    assert "but run-0 and run-2 did" in with_outcome(False, gpu_check.judge_sharing(stays(mode=3, end=1.5)))
    assert "default mode: 0" in with_outcome(False, gpu_check.judge_sharing(stays()))
