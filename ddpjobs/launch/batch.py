"""Submission through submitit and sbatch."""

import io
import os
import re
import shutil
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import SlurmExecutor

from ddpjobs.config import slurm
from ddpjobs.config.durations import slurm_limit
from ddpjobs.config.environment import without_job
from ddpjobs.config.errors import UsageError
from ddpjobs.launch import shell
from ddpjobs.launch.locate import remember_job
from ddpjobs.launch.request import Request
from ddpjobs.launch.resume import Resumption
from ddpjobs.store.folder import RunFolder
from ddpjobs.store.manifest import Manifest, editing_manifest


def batch_script(request: Request) -> str:
    """The script that `submit` would hand to sbatch. It writes nothing, and needs no Slurm."""
    return _Executor(request.manifest, request.proposed_folder(), scratch=Path()).script()


def submit(request: Request | Resumption) -> RunFolder:
    if not shutil.which("sbatch"):
        raise UsageError("there is no sbatch here. Submit from a Slurm login node, or use ddpjobs run on this machine.")
    request.manifest.cluster = slurm.cluster_name()
    with tempfile.TemporaryDirectory() as scratch, request.opened() as folder:
        job_id = _Executor(request.manifest, folder, Path(scratch)).queue()
    with editing_manifest(folder) as manifest:
        if len(manifest.attempts) == manifest.resumed_at:  # A quick job has already named itself.
            manifest.job_id, manifest.holder = job_id, None
    remember_job(job_id, folder)
    return folder


def sbatch_options(manifest: Manifest, folder: RunFolder) -> dict[str, str | bool]:
    if re.search(r"[\\\x00-\x1f]", str(folder.path)):
        raise UsageError(
            f"Slurm cannot write a log under {str(folder.path)!r}, for its backslash or line break."
            " Choose another folder with --dir."
        )
    settings = manifest.settings
    log = str(folder.launcher_log).replace("%", "%%")
    options = {
        "job-name": re.sub(r"[\\\x00-\x1f]", "_", manifest.name),
        "nodes": manifest.nodes,
        "ntasks-per-node": manifest.ranks // manifest.nodes,
        "gpus-per-node": settings.gpus_per_node if settings.gpu_count else None,
        "cpus-per-task": settings.cpus_per_task,
        "time": slurm_limit(settings.limit_seconds) if settings.time else None,
        **{key: getattr(settings, key) for key in ("mem", "partition", "account", "qos", "constraint", "dependency")},
        "output": log,
        "error": log,
        "open-mode": "append",
        "requeue": not settings.sbatch.get("no-requeue"),  # Some sites' default forbids it.
        **settings.sbatch,
    }
    return {name: value is True or str(value) for name, value in options.items() if value not in (None, False)}


class _Executor(SlurmExecutor):
    """submitit's executor, made to submit the supervisor's command in place of a pickled function.

    Its own files go to `scratch`, since it would replace any `%j` or `%t` in the run folder's path.
    """

    def __init__(self, manifest: Manifest, folder: RunFolder, scratch: Path) -> None:
        super().__init__(scratch)
        self._options = sbatch_options(manifest, folder)
        self._command = shell.start_supervisor(folder)
        self._script_file = folder.batch_script(manifest.id)
        self.update_parameters(
            additional_parameters=self._options,
            setup=shell.preamble(manifest.settings, manifest.cwd),
            use_srun=False,  # The supervisor runs srun, so that it outlives the ranks.
            job_name=None,  # It would stand beside ours.
            time=None,  # submitit's default is five minutes; ours is the partition's.
            wckey=None,  # Some sites reject any.
        )

    @classmethod
    def affinity(cls) -> int:
        return 2  # Lets a dry run work without Slurm.

    def script(self) -> str:
        return self._make_submission_file_text(self._command, "")

    def queue(self) -> str:
        try:
            with redirect_stderr(io.StringIO()):  # submitit prints sbatch's message as well as raising it.
                return self._submit_command(self._command).job_id
        except (FailedJobError, FailedSubmissionError) as error:
            said = "; ".join(line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines())
            raise UsageError(
                f"sbatch refused the job: {said.rstrip('.')}. Change the template or the flags;"
                " sinfo lists the partitions, and --dry-run prints what was asked for."
            ) from None

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        text = super()._make_submission_file_text(command, uid)
        # submitit always asks for a USR2 before the limit, which would kill a script that has no handler for it.
        return text if "signal" in self._options else re.sub(r"(?m)^#SBATCH --signal=.*\n", "", text, count=1)

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        shutil.copyfile(submission_file_path, self._script_file)
        unset = [f"--unset={name}" for name in os.environ.keys() - without_job(os.environ).keys()]
        # SBATCH_* variables beat the lines of a script, and only the command line beats them.
        flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in self._options.items()]
        return ["env", *unset, "sbatch", *flags, str(self._script_file)]
