"""Runs every check of the doctor's job on the job's records, in order. Add a new check of the nodes here."""

from collections.abc import Iterator, Mapping

from ddpjobs.doctor.checks import network, nodes
from ddpjobs.doctor.checks.interfaces import check_interfaces
from ddpjobs.doctor.checks.local import check_features
from ddpjobs.doctor.checks.result import Check, CheckStatus, failed, not_checked
from ddpjobs.doctor.plan import SharedDir
from ddpjobs.store import doctor_records as kinds
from ddpjobs.store.doctor_records import ProbeLog
from ddpjobs.store.manifest import Manifest

NAMES = "python", "folders", "interfaces", "mpi", "clocks", "features", "placement", "pinning", "transport", "bandwidth"


def check_job(records: ProbeLog, manifest: Manifest, shared_dirs: Mapping[str, SharedDir]) -> list[Check]:
    """One result for each of NAMES. A check that could not run names the failure that prevented it."""
    found = {check.name: check for check in _possible_checks(records, manifest, shared_dirs)}
    blocker = next((name for name in reversed(found) if found[name].status is CheckStatus.FAILED), None)
    why = f"skipped because the {blocker} check failed" if blocker else "skipped because the job did not get this far"
    return [found.get(name) or not_checked(name, why) for name in NAMES]


def _possible_checks(records: ProbeLog, manifest: Manifest, shared_dirs: Mapping[str, SharedDir]) -> Iterator[Check]:
    if not (env := records.first(kinds.JobEnvironment)):
        return
    if records.first(kinds.NodeInfo):
        yield nodes.check_shared_dirs(records, shared_dirs, manifest)
        yield check_interfaces(records, env.variables)
    yield nodes.check_python(records, manifest)
    if not (attempts := records.all(kinds.LaunchAttempt)):
        return
    yield nodes.check_mpi(records, env.plugins, manifest)
    if not attempts[-1].mpi_started:
        return
    if len(clocks := records.all(kinds.ClockOffset)) >= manifest.ranks:
        yield nodes.check_clocks(clocks, manifest)
    if records.first(kinds.TorchInfo):
        yield check_features(records, name_nodes=True)
    bindings = sorted(records.all(kinds.RankBinding), key=lambda binding: binding.rank)
    error = attempts[-1].error
    if len(bindings) < manifest.ranks:
        fix = (
            "Make sure that torch can be imported on the nodes, and load any modules that it needs in `setup`."
            " If the nodes were only slow, raise the time limit with -t."
        )
        yield failed("placement", f"only {len(bindings)} of {manifest.ranks} ranks finished starting: {error}", fix)
        return
    yield nodes.check_placement(bindings, manifest)
    yield nodes.check_pinning(bindings, records.first(kinds.GpuBindingFailure), manifest)
    if manifest.ranks == 1:
        yield from (not_checked(name, "the job has only one rank") for name in ("transport", "bandwidth"))
    elif len(records.all(kinds.TransportInfo)) < manifest.ranks:
        yield network.failed_all_reduce("transport", records, env.variables, error)
    else:
        yield network.check_transport(records, env.variables)
        if speed := records.first(kinds.AllReduceSpeed):
            yield network.check_bandwidth(speed, records, env.variables)
        else:
            yield network.failed_all_reduce("bandwidth", records, env.variables, error)
