"""Finding and reading TOML job templates."""

import os
import re
import tomllib
from pathlib import Path

from ddpjobs.config import validators
from ddpjobs.config.settings import KEYS, Settings, key_name
from ddpjobs.util.errors import UsageError, did_you_mean
from ddpjobs.util.files import read_text
from ddpjobs.util.log import log
from ddpjobs.util.resources import shipped

# Strings and comments are matched only so that nothing inside them is taken for a value.
_PIECE = re.compile(
    r"""
      "{3} (?: \\. | [^\\] )*? (?: "{3,5} | \\?\Z ) | '{3} .*? (?: '{3,5} | \Z )
    | " (?: \\. | [^"\\\n] )* "? | ' [^'\n]* '? | \# [^\n]*
    | = [ \t]* (?P<word> [\w./~:,+@&|*%-]* [\w/] ) (?= [ \t]+ \# | [ \t]* $ )
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_NO_TEXT = re.compile(r"true|false|[+-]?(0|[1-9](_?[0-9])*)|0[xob][0-9a-fA-F_]+")
_DIRECTIVE = re.compile(r"^#SBATCH\s", re.MULTILINE)
_FROM_SBATCH = 'Write each #SBATCH line as a key, as in time = "48:00:00", and put the shell lines in setup.'


def load_template(reference: str | os.PathLike[str], base: Settings | None = None) -> Settings:
    """The settings of a template, given as a file or a name, on top of those that it extends and of `base`."""
    return read_template(reference, base or Settings())[0]


def read_template(reference: str | os.PathLike[str], base: Settings) -> tuple[Settings, tuple[Path, ...]]:
    """The same, and the files that were read."""
    return _load(_find(os.fspath(reference), None), (), base)


def _load(path: Path, children: tuple[Path, ...], base: Settings) -> tuple[Settings, tuple[Path, ...]]:
    if path in children:
        circle = " -> ".join(link.name for link in (*children, path))
        raise UsageError(f"templates extend each other in a circle: {circle}. Remove one `extends`.")
    keys = _read_toml(path)
    parents = [keys.pop(spelling) for spelling in list(keys) if key_name(spelling) == "extends"]
    match parents:
        case []:
            files = (*children, path)
        case [str(parent)]:
            base, files = _load(_find(parent, path), (*children, path), base)
        case _:
            raise UsageError(f'{path}: extends takes one name or file, as in extends = "gpu-node".')
    _check_places(keys, path)
    return base.overridden(keys, source=str(path)), files


def _check_places(keys: dict[str, object], path: Path) -> None:
    """A key added at the end of a file lands in the last table, where it would do nothing. A doubtful one warns."""
    for table, entries in keys.items():
        if key_name(table) in ("env", "sbatch") and isinstance(entries, dict):
            for name in entries:
                is_variable = key_name(table) == "env"
                if key_name(name) not in (*KEYS, "extends") or (is_variable and name.isupper()):
                    continue
                message = f"{path}: the key {name} stands under [{table}]. Move it above that line."
                if is_variable and name == key_name(name):
                    raise UsageError(message)
                if is_variable or name.replace("_", "-").lower() not in validators.RESERVED:
                    log.warning(message)


def _find(reference: str, child: Path | None) -> Path:
    """A file first, then a name. Both are looked for beside the template that extends them."""
    here = child.parent if child else Path()
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    folders = [here, Path("templates"), config_home / "ddpjobs" / "templates", shipped("templates")]
    file = here / os.path.expanduser(reference)
    # A template may extend the one of its own name that it hides.
    named = [path for folder in folders if (path := (folder / f"{reference}.toml").resolve()) != child]
    for candidate in (file, *named):
        if os.path.isfile(candidate):
            return candidate.resolve()
    names = sorted({path.stem for folder in folders[1:] for path in folder.glob("*.toml")})
    where = f"{child}: " if child else ""
    raise UsageError(
        f"{where}there is no template {reference!r}.{did_you_mean(reference, names)}"
        f" Give a TOML file, or one of: {', '.join(names)}."
    )


def _read_toml(path: Path) -> dict[str, object]:
    text = read_text(path)
    if not text.strip():
        raise UsageError(f"{path} is empty. Save it again, or leave the template out.")
    try:
        keys = tomllib.loads(_PIECE.sub(_quoted, text))
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        remedy = _FROM_SBATCH if _DIRECTIVE.search(text) else _remedy(str(error), line)
        raise UsageError(f"{path} is not valid TOML: {error}, in {line.strip()[:80]!r}. {remedy}") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{path} holds an endless number or nesting. Check that it is the right file.") from None
    if not keys and _DIRECTIVE.search(text):
        log.warning(f"{path} sets nothing, since TOML takes #SBATCH lines for comments. {_FROM_SBATCH}")
    return keys


def _quoted(piece: re.Match[str]) -> str:
    """TOML itself would refuse 48:00:00, read 12.10 as 12.1, and from its version 1.1 read 10:30 as hours."""
    word = piece["word"]
    return piece[0] if not word or _NO_TEXT.fullmatch(word) else f'= "{word}"'


def _remedy(error: str, line: str) -> str:
    if re.search("overwrite|twice", error):
        return "Set each key once, and begin each [table] once."
    if not line.replace("\t", " ").isprintable():
        return "It holds a special space or a hidden character, as text pasted from a web page can. Type it again."
    if line.lstrip().startswith("```"):
        return "Remove the ``` lines that were copied with the text."
    if "\\" in line:
        return "Put text with a backslash in single quotes."
    return 'Write key = value, with text in straight quotes, as in time = "2 hours".'
