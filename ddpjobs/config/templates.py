"""Finding and reading TOML job templates."""

import os
from pathlib import Path

from ddpjobs.config import validators
from ddpjobs.config.settings import KEYS, Settings, key_name
from ddpjobs.config.toml_files import read_toml
from ddpjobs.util.errors import UsageError, did_you_mean
from ddpjobs.util.log import log
from ddpjobs.util.resources import shipped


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
    keys = read_toml(path)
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
