"""What RUN names: a run folder, a file in one, a folder of runs, or a Slurm job id."""

import os
from contextlib import suppress
from pathlib import Path

from ddpjobs.config.errors import UsageError
from ddpjobs.store.folder import DEFAULT_PARENT, RunFolder
from ddpjobs.store.manifest import read_manifest


def find_runs(reference: str | int | os.PathLike[str]) -> list[RunFolder]:
    text = str(reference) if isinstance(reference, int) else os.fspath(reference)
    folder = RunFolder.at(text)
    if folder.holds_run():
        return [folder]
    if os.path.isfile(folder.path) and (above := RunFolder(folder.path.parent)).holds_run():
        return [above]
    if text.isascii() and text.isdigit() and not os.path.exists(text):
        return [_find_job(text)]
    if runs := runs_in(folder.path):
        return runs
    if (named := RunFolder.at(DEFAULT_PARENT / text)).holds_run():
        return [named]
    problem = "holds no run" if os.path.exists(folder.path) else "does not exist"
    raise UsageError(f"{text} {problem}. Name a run's folder or its job id; ddpjobs status lists those under ./runs.")


def find_run(reference: str | int | os.PathLike[str]) -> RunFolder:
    first, *others = find_runs(reference)
    if others:
        raise UsageError(f"{reference} holds {len(others) + 1} runs. Name one of them, such as {others[-1].path}.")
    return first


def runs_in(parent: Path) -> list[RunFolder]:
    return sorted((RunFolder.at(path.parent) for path in parent.glob("*/run.json")), key=lambda run: run.path)


def remember_job(job_id: str, folder: RunFolder) -> None:
    """Notes where a job's run is, so that its id finds it from any directory. Runs work without the note."""
    with suppress(OSError):
        _index().mkdir(parents=True, exist_ok=True)
        (_index() / job_id).write_bytes(bytes(folder.path))


def _index() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "ddpjobs", "jobs")


def _find_job(job_id: str) -> RunFolder:
    """The newest run with that id, among those under ./runs and the one on note."""
    candidates = runs_in(DEFAULT_PARENT)
    with suppress(OSError):
        candidates.append(RunFolder.at(os.fsdecode((_index() / job_id).read_bytes())))
    created = {}
    for folder in candidates:
        with suppress(UsageError):
            manifest = read_manifest(folder)
            if job_id in (manifest.job_id, *(attempt.job_id for attempt in manifest.attempts)):
                created[folder] = manifest.created
    if not created:
        raise UsageError(f"no run with the job id {job_id} was submitted by you or lies under ./runs. Name its folder.")
    return max(created, key=created.__getitem__)
