"""Runs all of the doctor's checks: first on this machine, then in a job."""

from collections.abc import Callable, Iterator

import msgspec

from ddpjobs.doctor.checks import local
from ddpjobs.doctor.checks.job import check_job
from ddpjobs.doctor.checks.result import Check, CheckStatus
from ddpjobs.doctor.job import DoctorJob
from ddpjobs.doctor.plan import DoctorPlan
from ddpjobs.doctor.run_probe import log_probe_line


class DoctorReport(msgspec.Struct, kw_only=True):
    """The output of `doctor --json`."""

    passed: bool = True
    here: list[Check] = []
    job: list[Check] = []
    job_id: str | None = None
    log: str | None = None
    """The job's log, which is kept only if a check of the job failed."""


def run_doctor(plan: DoctorPlan, show: Callable[[Check], None]) -> DoctorReport:
    """`show` gets each check of this machine as soon as its result is known."""
    report = DoctorReport()
    for check in _local_checks(plan):
        report.here.append(check)
        show(check)
    if plan.job:
        job = DoctorJob(plan.job, plan.run_dir)
        try:
            report.job = [job.run(), *check_job(records := job.records(), plan.job, job.shared_dirs)]
        finally:
            job.clean_up(keep_log=_any_failed(report.job))
        for line in records.other_lines:
            log_probe_line(plan.job.secrets.in_output(line))
        report.job_id = job.id
        report.log = str(job.log_file) if job.log_file else None
    report.passed = not _any_failed(report.here + report.job)
    return report


def _local_checks(plan: DoctorPlan) -> Iterator[Check]:
    for check in local.check_software(plan.local_settings):
        # The job checks the software again on the nodes, after the setup lines, and that result is what counts.
        is_moot = plan.job and check.status is CheckStatus.FAILED
        yield msgspec.structs.replace(check, status=CheckStatus.WARNING) if is_moot else check
    yield local.check_run_dir(plan.run_dir)
    yield local.check_slurm()


def _any_failed(checks: list[Check]) -> bool:
    return any(check.status is CheckStatus.FAILED for check in checks)
