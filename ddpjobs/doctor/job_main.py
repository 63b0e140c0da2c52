"""The job's own process, on its first node. It surveys the nodes, and then starts ranks on them.

It steps round each fault that it can, so that one does not hide the next.
"""

import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Mapping

import msgspec

from ddpjobs.doctor.checks.interfaces import VARIABLES, misnamed
from ddpjobs.doctor.plan import JobSpec
from ddpjobs.doctor.run_probe import ProbeOutput, listen_to, module
from ddpjobs.launch.commands.mpiexec import launch_command
from ddpjobs.launch.commands.shell import BASH
from ddpjobs.launch.commands.srun import nodes_step
from ddpjobs.launch.supervisor.worker_group import say
from ddpjobs.store.doctor_records import Done, Lost, Mpi, Node, Records, Surveyed, Trial, as_line
from ddpjobs.store.manifest import Manifest
from ddpjobs.util.errors import UsageError

SILENT_SHARE = 0.2
"""A stage that tells nothing for this share of the time limit hangs."""
_LOST = "ddpjobs: no survey of "
# A node that cannot start Python must still give its name.
_OR_SAY_WHY = (
    f'said=$("$@" 2>&1) && echo "$said" || echo "{_LOST}${{SLURMD_NODENAME:-$HOSTNAME}}: ${{said##*$\'\\n\'}}"'
)


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def conduct(orders: JobSpec) -> None:
    manifest, env = orders.manifest, dict(os.environ)
    survey = _survey(orders)
    offered = _ask(["srun", "--mpi=list"], manifest)
    plugins = offered_plugins("\n".join(offered))
    variables = {name: env[name] for name in VARIABLES if env.get(name)}
    say(as_line(Surveyed(variables, plugins)))
    if len(survey.all(Node)) == manifest.nodes:
        for name in misnamed(variables, survey):
            del env[name]
        tried: list[list[str]] = []
        for mpi in (manifest.settings.mpi, *alternatives(plugins)):
            if _try(mpi, manifest, env, tried):
                break
    say(as_line(Done()))


def offered_plugins(listing: str) -> list[str]:
    """From `srun --mpi=list`. Before Slurm 22.05, each of its lines begins with `srun:`."""
    return list(
        dict.fromkeys(
            re.findall(r"(?m)(?:^(?:srun:)?\s*|available: |,)(none|pmi2|pmix\w*|cray_\w+)\b(?=,|\s*$)", listing)
        )
    )


def alternatives(plugins: list[str]) -> list[str]:
    """Values of the key `mpi` that this srun could serve, the likeliest first."""
    needs = {"pmi2": "pmi2", "openmpi": "pmix", "pmix": "pmix", "cray_shasta": "cray_shasta"}
    return [value for value, plugin in needs.items() if plugin in plugins]


def _survey(orders: JobSpec) -> Records:
    manifest, env = orders.manifest, dict(os.environ)
    launcher, env = nodes_step(manifest.nodes, manifest.id, env) if manifest.launcher == "sbatch" else ([], env)
    peers = _ask(["scontrol", "show", "hostnames"], manifest)[:2]
    survey = module("rank.probes.node", msgspec.json.encode(orders.places).decode(), *peers)
    records, trouble = _run([*launcher, BASH, "-c", _OR_SAY_WHY, "survey", *survey], env, manifest)
    lost = [line.removeprefix(_LOST).partition(":") for line in records.other_lines if line.startswith(_LOST)]
    for node, _, text in lost:
        say(as_line(Lost(text.strip()[:300], node=node)))
    if trouble and not lost:
        say(as_line(Lost(trouble)))
    return records


def _try(mpi: str, manifest: Manifest, env: Mapping[str, str], tried: list[list[str]]) -> bool:
    """Whether MPI started with that value of the key."""
    settings = dataclasses.replace(manifest.settings, mpi=mpi)
    try:
        launcher, env = launcher_prefix(msgspec.structs.replace(manifest, settings=settings), env)
    except UsageError as error:
        say(as_line(Trial(mpi, None, False, str(error))))
        return False
    if (way := [*launcher, env.get("MPI4PY_LIBMPI", "")]) in tried:
        return False
    tried.append(way)
    records, trouble = _run(
        [*launcher, *module("rank.probes.ranks", msgspec.json.encode(settings).decode())], env, manifest
    )
    plugin = next((word.removeprefix("--mpi=") for word in launcher if word.startswith("--mpi=")), None)
    started = records.first(Mpi) is not None
    say(as_line(Trial(mpi, plugin, started, trouble)))
    return started


def _run(command: list[str], env: Mapping[str, str], manifest: Manifest) -> ProbeOutput:
    say(f"+ {shlex.join(command)}")
    return listen_to(command, env, SILENT_SHARE * manifest.settings.limit_seconds, say)


def _ask(question: list[str], manifest: Manifest) -> list[str]:
    return _run(question, os.environ, manifest).records.other_lines if manifest.launcher == "sbatch" else []


if __name__ == "__main__":
    conduct(msgspec.json.decode(sys.argv[1], type=JobSpec))
