"""The record of a run's code snapshot, and the rules for which files are code, configuration or secret."""

import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ddpjobs.config.secrets import hide, is_secret_name, words_of
from ddpjobs.store.manifest import FORMAT, Manifest, read_record, write_record
from ddpjobs.store.run_dir import RunFolder

CODE = {".py", ".pyi", ".pyx", ".pxd", ".so", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".sh"}
MAYBE_DATA = {".json", ".txt"}
CONFIG = {".toml", ".yaml", ".yml", ".jsonnet", ".cfg", ".conf", ".ini", ".gin", ".jinja", ".j2", *MAYBE_DATA}
MAX_CONFIG_BYTES = 1_000_000

_CONFIG_WORDS = {
    *("config", "configs", "configuration", "conf", "cfg", "settings", "args", "arguments", "options", "opts"),
    *("param", "params", "parameters", "hparams", "hyperparams", "hyperparameters", "deepspeed"),
    *("experiment", "recipe", "recipes", "preset", "presets"),
}

Stamp = tuple[int, int]


class SnapshotRecord(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    taken: float = msgspec.field(default_factory=time.time)
    copied: dict[str, Stamp] = {}
    """The copied files, by path in code/. Any other file there was written by the script."""
    named: list[str] = []
    """The copied files that the script's arguments name as configuration."""
    outside: dict[str, str] = {}
    """Configuration files outside the tree: real path -> name of the copy beside this record."""
    withheld: dict[str, str] = {}
    """Configuration files left uncopied for their secrets: real path -> digest of the rest of the file."""
    above: list[str] = []
    """What the script looks for in the folder above its tree."""


def read_snapshot(folder: RunFolder, manifest: Manifest) -> SnapshotRecord:
    """A run of 0.1.0 has no record. Its copies are older than its first attempt."""
    if folder.snapshot_record.exists():
        return read_record(folder.snapshot_record, SnapshotRecord)
    began = manifest.attempts[0].start if manifest.attempts else time.time()
    files = {path: stamp_of(folder.code / path) for path in entries_of(folder.code) if path.suffix in CODE | CONFIG}
    copied = {
        str(path): stamp for path, stamp in files.items() if stamp and (path.suffix in CODE or stamp[1] < began * 1e9)
    }
    return SnapshotRecord(taken=manifest.created, copied=copied)


def write_snapshot(folder: RunFolder, record: SnapshotRecord) -> None:
    folder.snapshot_state.mkdir(mode=0o700, exist_ok=True)
    write_record(folder.snapshot_record, record)


def entries_of(tree: Path) -> Iterator[Path]:
    """Every relative path in `tree`, each directory after its contents. Links are not followed."""
    for parent, folders, files in os.walk(tree, topdown=False):
        yield from (Path(parent, name).relative_to(tree) for name in (*files, *folders))


def stamp_of(path: str | Path) -> Stamp | None:
    """A copy has the size and the modification time of its original."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def speaks_of_configuration(text: str) -> bool:
    return not _CONFIG_WORDS.isdisjoint(words_of(text))


def is_configuration(path: Path) -> bool:
    """JSON and text are as often data or results, so for those the path must say so."""
    return path.suffix in CONFIG and (path.suffix not in MAYBE_DATA or speaks_of_configuration(str(path)))


def is_named_as_secret(path: Path) -> bool:
    words = words_of(path.stem) + words_of(path.parent.name)
    is_key = words_of(path.stem)[-1:] in (["token"], ["key"], ["keys"], ["auth"]) and path.suffix not in CODE
    is_key &= path.suffix == ".txt" or len(words_of(path.stem)) == 1 or is_secret_name(path.stem)  # Not cls_token.yaml.
    return is_key or any(word.startswith(("secret", "credential", "creds", "passw", "apikey")) for word in words)


def has_secrets(path: Path) -> bool:
    text = path.read_text(errors="replace")
    return hide(text) != text


def digest_without_secrets(path: Path) -> str:
    """A digest that stays the same when a token is renewed."""
    return hashlib.sha256(hide(path.read_text(errors="replace")).encode()).hexdigest()


def is_link_to(link: str | Path, original: str | Path) -> bool:
    return os.path.islink(link) and os.readlink(link) == os.fspath(original)


def mark_removed(folder: RunFolder, original: str) -> None:
    """Records that the script deleted a file from its snapshot. The run does not see the original until it changes."""
    (folder.snapshot_state / "removed").mkdir(exist_ok=True)
    inside = () if os.path.islink(original) else entries_of(Path(original))
    for path in (original, *(os.path.join(original, entry) for entry in inside)):
        _removal_mark(folder, path).touch()


def is_removed(folder: RunFolder, original: str | Path) -> bool:
    try:
        return (folder.snapshot_state / "removed").is_dir() and _removal_mark(folder, original).exists()
    except OSError:
        return False


def _removal_mark(folder: RunFolder, original: str | Path) -> Path:
    version = os.fsencode(f"{original} {os.lstat(original).st_ctime_ns}")
    return folder.snapshot_state / "removed" / hashlib.sha256(version).hexdigest()[:32]
