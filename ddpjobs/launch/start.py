"""Starts or resumes a run or a sweep: through sbatch, or on this machine or allocation."""

from pathlib import Path

from ddpjobs.launch import local
from ddpjobs.launch.request import Request
from ddpjobs.launch.resume import Resumption
from ddpjobs.launch.sweeps.resume import Plan

AnyRequest = Request | Resumption | Plan


def is_queued(request: AnyRequest) -> bool:
    return request.manifest.launcher == "sbatch"


def start(request: AnyRequest, *, attached: bool) -> Path:
    """Returns the folder of the run or the sweep. `attached` work that runs here ends if this process is killed."""
    if is_queued(request):
        from ddpjobs.launch.submit import submit  # submitit is slow to import.

        return submit(request)
    if not isinstance(request, Plan):
        with request.opened() as folder:
            local.start_run(folder, attached=attached)
        return folder.path
    assert request.pack
    with request.opened() as sweep:
        local.start_pack(sweep.pack(request.pack.id), request.manifest, attached=attached)
    return sweep.path
