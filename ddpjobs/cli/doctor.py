"""The command `doctor`."""

import itertools
import signal
import socket
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ddpjobs.cli.options import INTERRUPTED, keys_from, plain_words, with_request_flags
from ddpjobs.cli.output import as_json, hanging, note, pasteable, say
from ddpjobs.doctor.checks.result import Check, CheckStatus
from ddpjobs.util.errors import UsageError
from ddpjobs.util.text import counted

if TYPE_CHECKING:
    from ddpjobs.doctor.main import Report

_STATUS_WIDTH, _NAME_WIDTH = max(map(len, CheckStatus)), len("interfaces")


@with_request_flags(without=("module", "dir"))
def doctor(
    context: typer.Context,
    dir: Annotated[
        str | None, typer.Option("--dir", metavar="DIR", help="The folder that runs will go in. Default: ./runs.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **flags: Any,
) -> None:
    """Check this machine, and a cluster.

    Here it checks Python, torch, the GPUs, MPI and the run folder. With a template or -N it also submits a short job,
    which checks the nodes and the network between them. Each failure comes with its fix.
    """
    from ddpjobs.doctor.main import run_doctor  # submitit is slow to import.
    from ddpjobs.doctor.plan import make_plan

    given = context.params
    if words := plain_words(context, has_script=False):
        raise UsageError(f"doctor takes no script, so leave out {words[0]!r}. A template goes after --template.")
    plan = make_plan(ranks=given["ranks"], template=given["template"], dir=dir, keys=keys_from(given))
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)
    if not json:
        say(f"Here, on {socket.gethostname()}:")
    try:
        report = run_doctor(plan, (lambda _: None) if json else _show, note)
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    if json:
        print(as_json(report))
    else:
        _show_job(report.job)
        _conclude(report)
    raise typer.Exit(0 if report.passed else 1)


def _show(check: Check) -> None:
    label = f"  {check.status:{_STATUS_WIDTH}}  {check.name:{_NAME_WIDTH}}"
    paragraphs = [(label, check.detail)]
    if check.fix:
        paragraphs.append((f"  {'':{_STATUS_WIDTH}}  fix", check.fix))
    print(hanging(paragraphs), flush=True)
    for line in (check.template or "").splitlines():  # Never wrapped, so that it can be pasted.
        say(" " * (len(label) + 6) + line)


def _show_job(checks: list[Check]) -> None:
    if checks:
        say("In the job:")
    for _, alike in itertools.groupby(checks, lambda check: (check.status, check.detail)):
        if len(group := list(alike)) > 2:  # One fault has kept them all from running.
            names = ", ".join(check.name for check in group)
            group = [Check("the rest", group[0].status, f"{names}: {group[0].detail}")]
        for check in group:
            _show(check)


def _conclude(report: "Report") -> None:
    checks = report.here + report.job
    counts = Counter(check.status for check in checks)
    warnings = counts[CheckStatus.WARNING]
    verdict = "Passed" if report.passed else f"{counted(counts[CheckStatus.FAILED], 'check')} failed"
    say(verdict + f", with {counted(warnings, 'warning')}" * bool(warnings) + ".")
    if any(check.template for check in checks):
        say("The lines under a fix go in your template. Plain keys go above its first [table].")
    if report.log:
        say(f"The job's log is kept: {pasteable(report.log)}")
    if not report.job and any(check.name == "slurm" and check.status is CheckStatus.OK for check in checks):
        say("To check the nodes too: ddpjobs doctor -N 2, or --template with the one that you train with.")
