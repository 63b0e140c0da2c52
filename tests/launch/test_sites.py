"""Under each obstacle of a real centre, a job on two nodes trains, pauses at its limit, and finishes untouched.

Obstacles that do not disturb each other share a job, or their jobs are queued at once.
"""

import json

import pytest

import ddpjobs
from tests.containers import container_options
from tests.doubles import async_gpu, site_libraries
from tests.launch.helpers import NO_REQUEUE, controller_down, ended, manifest, resolving, states, submit
from tests.support import ROOT, wait_until, write

TRAINS = """
    import time, torch, ddpjobs
    job = ddpjobs.init()
    model = job.ddp(torch.nn.Linear(1, 1, bias=False))
    job.track(model=model)
    if not (taken := job.state.setdefault("taken", [])):
        torch.nn.init.zeros_(model.module.weight)
    for step in job.steps(range(200)):
        model(torch.tensor([job.rank * 2.0])).backward()
        model.module.weight.data += model.module.weight.grad
        model.zero_grad()
        taken.append(step)
        if step == 50 and job.is_main:
            while os.path.exists("hold"):
                time.sleep(0.05)
            deadline = job._engine.context.deadline
            deadline.follow(deadline.left() - 600)  # As if the ten minutes had passed.
    ends = {"weight": model.module.weight.item(), "taken": taken, "env": dict(os.environ)}
    (job.dir / f"end-{job.rank}.json").write_text(json.dumps(ends))
"""


def start_story(login, run, *options, prologue=""):
    return submit(login, login.script(prologue, TRAINS), "-N", 2, "-t", "10m", *options, run=run)


def finished_untouched(run):
    """Returns each rank's environment in the last attempt."""
    assert (ended(run).state, states(run)) == ("completed", ["paused", "completed"])
    assert "time limit" in manifest(run).attempts[0].reason
    ends = [json.loads((run / f"end-{rank}.json").read_text()) for rank in range(2)]
    assert [(end["weight"], end["taken"]) for end in ends] == [(200, list(range(200)))] * 2
    return [end["env"] for end in ends]


def with_amd_gpus():
    """Options for one simulated GPU per node, which only ROCm's variable names, as under Slurm's amd_gpu_env."""
    lines = "#!/bin/sh", "echo export ROCR_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES", "echo unset CUDA_VISIBLE_DEVICES"
    prolog = write("prolog", "\n".join(lines)).absolute()
    prolog.chmod(0o755)
    double = async_gpu.environment(gpus=2)
    variables = f"PYTHONPATH={double['PYTHONPATH']}:{ROOT}/tests/doubles/rocm", f"GPU_DOUBLE={double['GPU_DOUBLE']}"
    return "--gpus-per-node=1", f"--srun=task-prolog={prolog}", *(f"--env={variable}" for variable in variables)


@pytest.mark.release
def test_a_sites_libfabric_on_the_path_amds_variables_and_no_mpi_at_all(login):
    with_site, without_mpi = login.folder / "with-site", login.folder / "without-mpi"
    # MPICH 5.0 sends Slurm some of its heap, which is too long for PMI-1 unless it has many zeros.
    variables = site_libraries.build(login.folder / "lib") | {"MALLOC_PERTURB_": "85"}
    prologue = f"{site_libraries.ASK_PLUGIN}assert network == {site_libraries.SITES_NETWORK}, network\n"
    options = *(f"--env={name}={value}" for name, value in variables.items()), *with_amd_gpus()
    start_story(login, with_site, *options, prologue=prologue)
    hook = write("site/sitecustomize.py", "import sys; sys.modules['mpi4py'] = None")
    start_story(login, without_mpi, "--env", f"PYTHONPATH={hook.parent.absolute()}")
    for run, notes in ((with_site, 0), (without_mpi, 2)):
        finished_untouched(run)
        assert sum(log.read_text().count("runs without MPI") for log in run.glob("logs/*/rank-*.log")) == notes
    assert all("CUDA_VISIBLE_DEVICES" not in env for env in finished_untouched(with_site))
    results = ddpjobs.load(with_site)
    assert set(results.ranks["device"]) == {"cuda:0"}
    readings = results.gpus[["host", "name", "power", "sm_clock"]].itertuples(index=False, name=None)
    assert set(readings) == {(host, "AMD Instinct MI250X", 400, 1650) for host in ("node1", "node2")}


@pytest.mark.release
def test_apptainer_with_an_image_that_has_only_torch(login):
    start_story(login, run := login.folder / "run", *container_options(login.folder))
    assert {env["IMAGE_CHOICE"] for env in finished_untouched(run)} == {"image"}


@pytest.mark.release
def test_names_on_a_dead_network_a_controller_that_is_down_at_the_limit_and_a_refused_requeue(login):
    run, hold = login.folder / "run", write("hold")
    with resolving(login, lambda node, line: line.replace("10.77.", "10.78.") if "node" in line else line):
        first = start_story(login, run, *NO_REQUEUE)
        login.run("sbatch", f"--dependency=afterok:{first}", "--wrap", "touch after")
        waiting = login.start("ddpjobs", "status", first, "--watch")
        wait_until((run / "logs/progress.json").exists)
        with controller_down():
            hold.unlink()
            wait_until(lambda: "Slurm does not answer" in (run / "logs/launcher.log").read_text())
        environments = finished_untouched(run)
    assert waiting.wait() == 0
    assert {(env["MASTER_ADDR"], env["GLOO_SOCKET_IFNAME"]) for env in environments} == {("10.77.0.11", "eth0")}
    added = environments[0].keys() - {"OMPI_MCA_plm_slurm_args"}  # Slurm 24.11 sets that itself.
    assert not [name for name in added if name.startswith(("UCX_", "FI_", "OMPI_", "DDPJOBS_MPI_"))]
    assert "without MPI" not in login.ddpjobs("logs", first).stdout
    assert first == manifest(run).attempts[0].job_id != manifest(run).job_id == ddpjobs.Run(first).job_id
    assert wait_until((login.folder / "after").exists)
