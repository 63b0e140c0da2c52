"""The entry point of the `ddpjobs` command, and the list of its subcommands."""

import codecs
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ddpjobs.cli import check_resume, doctor, explain, export, new, run, status
from ddpjobs.cli.options import Verbose
from ddpjobs.config.states import WRONG_REQUEST
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log
from ddpjobs.util.text import printable
from ddpjobs.util.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


class _Command(TyperCommand):
    """A command with a hand-written usage line, because typer's own cannot show what follows `--`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [self.options_metavar or ""]


# Commands that take template keys refuse unknown flags themselves, with advice.
_TAKES_KEYS = {"ignore_unknown_options": True, "token_normalize_func": lambda flag: flag.replace("_", "-")}
for _function, _usage, _settings in (
    (run.run, "SCRIPT [OPTIONS] [-- ARGS...]", _TAKES_KEYS),
    (run.submit, "SCRIPT [OPTIONS] [-- ARGS...]", _TAKES_KEYS),
    (run.sweep, "SCRIPT --grid NAME=A,B ... [OPTIONS] [-- ARGS...]", _TAKES_KEYS),
    (run.resume, "RUN [OPTIONS] [-- ARGS...]", _TAKES_KEYS),
    (check_resume.check_resume, "SCRIPT [OPTIONS] [-- ARGS...]", _TAKES_KEYS),
    (status.status, "[RUN...] [OPTIONS]", None),
    (status.logs, "RUN [OPTIONS]", None),
    (status.cancel, "RUN... [OPTIONS]", None),
    (explain.explain, "RUN [OPTIONS]", None),
    (explain.compare, "RUN RUN... [OPTIONS]", None),
    (explain.report, "RUN... [OPTIONS]", None),
    (explain.import_logs, "FILE... -o FILE.h5", None),
    (export.export, "RUN --to FORMAT [OPTIONS]", None),
    (doctor.doctor, "[OPTIONS]", _TAKES_KEYS),
    (new.new, "[DIR]", None),
):
    app.command(cls=_Command, options_metavar=_usage, context_settings=_settings)(_function)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ddpjobs {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    verbose: Verbose = False,
) -> None:
    """Launch PyTorch DDP jobs on Slurm, record each run in one HDF5 file, and find out what to change."""


def main() -> None:
    words = sys.argv[1:]
    script_args = None
    command = next((word for word in words if not word.startswith("-")), None)
    if command in ("run", "submit", "sweep", "resume", "check-resume") and "--" in words:
        words, script_args = words[: words.index("--")], words[words.index("--") + 1 :]
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
            if codecs.lookup(stream.encoding).name == "ascii":  # As Python does in the C locale, unless told not to.
                reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        app(words, prog_name="ddpjobs", obj=script_args)
    except UsageError as error:
        log.error(printable(str(error)))
        sys.exit(WRONG_REQUEST)
