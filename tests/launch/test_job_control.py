import signal

from ddpjobs.cluster import slurm
from ddpjobs.launch.exit_reason import SLURM_TIME_LIMIT
from ddpjobs.launch.supervisor import job_control
from tests.support import made_run


def test_a_job_is_requeued_once_even_if_the_notice_of_its_limit_comes_late(monkeypatch):
    handlers, notices, requeued = {}, [None], []
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(job_control, "NOTICE_SECONDS", 0)
    monkeypatch.setattr(slurm, "batch_job_id", lambda: "7")
    monkeypatch.setattr(slurm, "jobs", lambda _: {"7": slurm.QueuedJob("COMPLETING", "", "")})
    monkeypatch.setattr(slurm, "requeue_job", requeued.append)
    control = job_control.JobControl(made_run("run"), lambda: notices.pop() if notices else SLURM_TIME_LIMIT)
    handlers[signal.SIGTERM](signal.SIGTERM, None)
    for _ in range(3):
        control.requeue_before_kill(lambda: True)
    assert requeued == ["7"]
