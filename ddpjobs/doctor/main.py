"""One whole visit of the doctor: this machine, and then the job."""

from collections.abc import Callable, Iterator

import msgspec

from ddpjobs.doctor.checks import local
from ddpjobs.doctor.checks.job import judge_job
from ddpjobs.doctor.checks.result import Check, CheckStatus
from ddpjobs.doctor.job import CheckingJob
from ddpjobs.doctor.plan import Plan


class Report(msgspec.Struct, kw_only=True):
    """`doctor --json`."""

    passed: bool = True
    here: list[Check] = []
    job: list[Check] = []
    job_id: str | None = None
    log: str | None = None
    """The job's, which is kept only if one of its checks failed."""


def run_doctor(plan: Plan, show: Callable[[Check], None], progress: Callable[[str], None]) -> Report:
    """`show` gets each check of this machine as it is made, and `progress` gets news of the job."""
    report = Report()
    for check in _checks_here(plan):
        report.here.append(check)
        show(check)
    if plan.job:
        job, keep_log = CheckingJob(plan.job, plan.folder, progress), False
        try:
            report.job = [job.run(), *judge_job(job.records(), plan.job, job.places)]
            keep_log = _any_failed(report.job)
        finally:
            job.clear_up(keep_log=keep_log)
        report.job_id, report.log = job.id, str(job.log) if job.log else None
    report.passed = not _any_failed(report.here + report.job)
    return report


def _checks_here(plan: Plan) -> Iterator[Check]:
    for check in local.check_software(plan.here):
        # The job checks the same on the nodes, after its set-up lines, and that is what counts.
        is_moot = plan.job and check.status is CheckStatus.FAILED
        yield msgspec.structs.replace(check, status=CheckStatus.WARNING) if is_moot else check
    yield local.check_folder(plan.folder)
    yield local.check_slurm()


def _any_failed(checks: list[Check]) -> bool:
    return any(check.status is CheckStatus.FAILED for check in checks)
