"""The commands that judge runs: explain, compare, report and import-logs. Their slow imports wait till needed."""

from typing import Annotated

import typer

from ddpjobs.cli.output import as_json, hanging, pasteable, say, short_path, table
from ddpjobs.util.errors import UsageError

_Runs = Annotated[list[str], typer.Argument(metavar="RUN", hidden=True)]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def explain(
    words: _Runs,
    what_if: Annotated[
        list[str] | None,
        typer.Option(
            "--what-if",
            metavar="KEY=VALUE",
            help="Predict a change: bandwidth=400Mbit, compress=fp16, accumulate=4, workers=4, stragglers=none,"
            " nodes=1. Several apply together.",
        ),
    ] = None,
    json: _Json = False,
) -> None:
    """Say where a run's time and energy went, and what to change.

    RUN is a run's folder, its job id or a results file.
    """
    from ddpjobs import api
    from ddpjobs.analysis.explain.text import paragraphs

    run, *more = words
    if more and not (what_if and all("=" in word for word in more)):
        raise UsageError("name one run. For several, there is ddpjobs compare.")
    explanation = api.explain(run, [*(what_if or ()), *more])
    print(as_json(explanation) if json else hanging(paragraphs(explanation)))


def compare(runs: _Runs, json: _Json = False) -> None:
    """Lay runs side by side, and say why their speeds differ.

    The first is the baseline. Name a run alone and then the same run in company, and it says what slows it down.
    RUN is a run's folder, its job id, a results file, or a folder of runs such as a sweep's.
    """
    from ddpjobs import api
    from ddpjobs.analysis.compare.interference_text import paragraphs, slowdowns
    from ddpjobs.analysis.compare.text import rows

    comparison = api.compare(*runs)
    if json:
        print(as_json(comparison))
        return
    cells, sentences = rows(comparison)
    print(table(cells))
    if sentences:
        print("\n" + hanging([("", sentence) for sentence in sentences]))
    for told in slowdowns(comparison):
        print("\n" + hanging(paragraphs(told)))


def report(
    runs: _Runs,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE.html", help="Default: report.html, in a run's or a sweep's folder."
        ),
    ] = None,
) -> None:
    """Write one HTML page about runs, which works offline.

    RUN is a run's folder, its job id, a results file, or a folder of runs such as a sweep's.
    """
    from ddpjobs import api

    say(f"Report: {short_path(api.report(*runs, output=output))}")


def import_logs(
    files: Annotated[list[str], typer.Argument(metavar="FILE", hidden=True)],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE.h5", help="The results file to write.")],
) -> None:
    """Make a results file from the logs of a job that ran without ddpjobs.

    FILE is a trace of PyTorch's profiler, a CSV of nvidia-smi, an NCCL log, or a folder of them.
    """
    from ddpjobs.analysis import importers

    for line in importers.import_logs(files, output):
        say(line)
    say(f"Next: ddpjobs explain {pasteable(output)}")
