"""Finding and reading TOML job templates."""

import os
import re
import tomllib
from pathlib import Path

from ddpjobs.config.errors import UsageError, did_you_mean
from ddpjobs.config.settings import KEYS, Settings, key_name
from ddpjobs.config.shipped import shipped
from ddpjobs.config.textfiles import read_text


def load_template(reference: str | os.PathLike[str], base: Settings | None = None) -> Settings:
    """The settings of a template, given as a file or a name, on top of those that it extends and of `base`."""
    return _load(_find(os.fspath(reference), None), (), base or Settings())


def _load(path: Path, children: tuple[Path, ...], base: Settings) -> Settings:
    if path in children:
        circle = " -> ".join(link.name for link in (*children, path))
        raise UsageError(f"templates extend each other in a circle: {circle}. Remove one `extends`.")
    keys = _parse(path)
    parents = [keys.pop(spelling) for spelling in list(keys) if key_name(spelling) == "extends"]
    match parents:
        case []:
            pass
        case [str(parent)]:
            base = _load(_find(parent, path), (*children, path), base)
        case _:
            raise UsageError(f'{path}: extends takes one name or file, as in extends = "gpu-node".')
    _refuse_misplaced_keys(keys, path)
    return base.overridden(keys, source=str(path))


def _parse(path: Path) -> dict[str, object]:
    text = read_text(path)
    if not text.strip():
        raise UsageError(f"{path} is empty. Save it again, or leave the template out.")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        if re.search("overwrite|twice", str(error)):
            remedy = "Set each key once."
        elif re.search(r"[^\S \t]", line):
            remedy = "It holds a special space, as text pasted from a web page can. Type the line again."
        else:
            remedy = 'Write key = value, with text in straight quotes, as in time = "48:00:00".'
        raise UsageError(f"{path} is not valid TOML: {error}, in {line.strip()[:80]!r}. {remedy}") from None


def _refuse_misplaced_keys(keys: dict[str, object], path: Path) -> None:
    """A key added at the end of a file lands in the last table, where it would do nothing."""
    for table, entries in keys.items():
        if (
            key_name(table) == "env"
            and isinstance(entries, dict)
            and (misplaced := entries.keys() & {*KEYS, "extends"})
        ):
            raise UsageError(f"{path}: the key {min(misplaced)} stands under [env]. Move it above that line.")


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
