"""What a command that starts a script takes: the script, a few options, and a flag for each template key."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, TypeVar

import typer

from ddpjobs.config.settings import KEYS
from ddpjobs.util.errors import UsageError, did_you_mean

_Command = TypeVar("_Command", bound=Callable[..., None])

INTERRUPTED = 130
Wait = Annotated[bool, typer.Option("--wait", help="Show what was queued until it is over, and exit with its code.")]

_REPEATABLE = ("setup", "env", "sbatch")
_OTHER_SPELLINGS = {"name": ["--job-name"]}
_TORCHRUNS = {"--nproc-per-node": "--ntasks-per-node", "--nnodes": "--nodes"}
_REQUEST = {
    "words": Annotated[list[str] | None, typer.Argument(hidden=True)],
    "module": Annotated[
        str | None, typer.Option("--module", "-m", metavar="MODULE", help="Run a module, as python -m does.")
    ],
    "ranks": Annotated[
        str | None, typer.Option("--ranks", "--ntasks", "-n", metavar="N", help="Ranks over all nodes.")
    ],
    "template": Annotated[
        str | None, typer.Option("--template", "--extends", metavar="FILE|NAME", help="Settings, which flags beat.")
    ],
    "dir": Annotated[
        str | None, typer.Option("--dir", metavar="RUN", help="The run's folder. Default: new, under ./runs.")
    ],
}


def with_request_flags(*, without: Collection[str] = ()) -> Callable[[_Command], _Command]:
    """Shows typer those parameters, around the command's own, in place of its `**flags`."""

    def decorate(command: _Command) -> _Command:
        context, *own, _flags = inspect.signature(command).parameters.values()
        request = _parameters({name: hint for name, hint in _REQUEST.items() if name not in without})
        parameters = [context, *request, *own, *_parameters({name: _option(name) for name in KEYS})]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameters(annotations: Mapping[str, Any]) -> list[inspect.Parameter]:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [inspect.Parameter(name, kind, default=None, annotation=hint) for name, hint in annotations.items()]


def _option(name: str) -> Any:
    key, flag = KEYS[name], _flag(name)
    if not key.metavar:
        return Annotated[bool | None, typer.Option(f"{flag}/--no-{flag[2:]}", help=key.help, show_default=False)]
    spellings = [flag, *_OTHER_SPELLINGS.get(name, []), *filter(None, [key.short_flag])]
    if name in _REPEATABLE:
        return Annotated[
            list[str] | None, typer.Option(*spellings, help=f"{key.help} Repeatable.", metavar=key.metavar)
        ]
    return Annotated[str | None, typer.Option(*spellings, help=key.help, metavar=key.metavar)]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def keys_from(flags: Mapping[str, Any]) -> dict[str, object]:
    keys = {name: flags[name] for name in KEYS if flags[name] not in (None, [], ())}
    for name in keys.keys() & {"env", "sbatch"}:
        entries = [entry.partition("=") for entry in keys[name]]
        if name == "env" and (bare := [variable for variable, equals, _ in entries if not equals]):
            raise UsageError(f"--env takes NAME=VALUE, and {bare[0]!r} has no value. Add one.")
        keys[name] = {entry: value if equals else True for entry, equals, value in entries}
    return keys


def plain_words(context: typer.Context, *, has_script: bool = True) -> list[str]:
    """The words that were no known flag. One that looks like a flag is a mistake."""
    words = list(context.params["words"] or [])
    known = [flag for parameter in context.command.params for flag in parameter.opts if flag.startswith("--")]
    for word in (word for word in words if word.startswith("-")):
        flag = word.partition("=")[0].replace("_", "-")
        hint = did_you_mean(_TORCHRUNS.get(flag, flag), known, cutoff=0.75)
        others = "The script's own arguments go after --, and any" if has_script else "Any"
        raise UsageError(
            f"unknown option {word.partition('=')[0]}.{hint} {others} other sbatch option is --sbatch NAME=VALUE."
        )
    return words


def script_from(words: list[str], module: str | None) -> str:
    scripts = [f"-m {module}", *words] if module is not None else words
    if not scripts:
        raise UsageError("no script was named. Give a Python file, -m MODULE, or a shipped job such as uneven-mnist.")
    if len(scripts) > 1:
        if scripts[0] in ("python", "python3", "torchrun"):
            raise UsageError(f"leave out {scripts[0]}: ddpjobs starts Python itself. Name the script alone.")
        raise UsageError(f"{scripts[1]!r} follows the script. The script's own arguments go after --.")
    return scripts[0]
