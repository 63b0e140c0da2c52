"""Checks the doctor's job itself: why Slurm would not start the job, or how the job ended."""

import re
from pathlib import Path

from ddpjobs.doctor.checks.result import ADMINS, Check, failed, ok, short_list, toml
from ddpjobs.launch.commands import shell
from ddpjobs.store.doctor_records import JobDone, ProbeLog

NEVER_STARTS = re.compile(r"Partition(Node|Time)Limit|PartitionConfig|BadConstraints|Invalid|(QOS|Assoc)Max\w+PerJob")
"""Slurm's reasons for a pending job that would stay pending even on an idle cluster."""
_FIXES = {
    "account|qos$|invalid ?qos": "Use an account and a QOS from `sacctmgr show associations user=$USER`.",
    "time ?limit|WallDuration": "Set a shorter time limit with -t. `sinfo -s` lists each partition's maximum.",
    "nodelimit|node count": "Request fewer nodes, or choose a larger partition. `sinfo -s` lists their sizes.",
}
_DEFAULT_FIX = f"Request no more than the partition's nodes have (see `sinfo -o '%P %c %m %G %f'`), or ask {ADMINS}."


def check_rejected_job(detail: str, partitions: list[str]) -> Check:
    """`partitions` are as sinfo lists them, with a star on the default."""
    if re.search("invalid partition|no partition", detail, re.IGNORECASE) and partitions:
        names = [name.rstrip("*") for name in sorted(partitions, key=lambda name: not name.endswith("*"))]
        fix = f"Choose one of this cluster's partitions ({short_list(names)}):"
        return failed("job", detail, fix, toml({"partition": names[0]}))
    fixes = (fix for pattern, fix in _FIXES.items() if re.search(pattern, detail, re.IGNORECASE))
    return failed("job", detail, next(fixes, _DEFAULT_FIX))


def check_job_end(name: str, records: ProbeLog, how_it_ended: str, run_dir: Path) -> Check:
    if records.first(JobDone):
        return ok("job", f"{name} finished")
    if setup_errors := [line for line in records.other_lines if line.startswith(shell.SETUP_FAILED)]:
        return failed("job", setup_errors[0].removeprefix("ddpjobs: "), "Fix or remove that line of `setup`.")
    if "CANCELLED" in how_it_ended:
        return failed("job", f"{name} was cancelled", "Run ddpjobs doctor again.")
    if not records.other_lines:
        detail = f"{name} wrote no log ({how_it_ended}). Its first node probably cannot write in {run_dir} or your home"
        return failed("job", detail, "Set --dir to a directory that all nodes share.")
    if "OUT_OF_MEMORY" in how_it_ended:
        return failed("job", f"{name} ran out of memory", "Request more memory:", toml({"mem": "16G"}))
    fix = "Make sure that the first node sees this Python environment at the same path. The job's log has the details."
    if re.search("TIMEOUT|time limit|no progress", how_it_ended):
        fix = "If your setup lines are slow, raise the time limit with -t."
    return failed("job", f"{name} ended early ({how_it_ended}). Its last message: {records.likely_error()}", fix)
