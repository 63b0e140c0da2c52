"""Every check of the job, from its records. A check that an earlier fault kept from running says which."""

from collections.abc import Iterator, Mapping

from ddpjobs.doctor.checks import network, nodes
from ddpjobs.doctor.checks.interfaces import judge_interfaces
from ddpjobs.doctor.checks.result import Check, CheckStatus
from ddpjobs.doctor.plan import SharedFolder
from ddpjobs.store.doctor_records import Clock, Link, Node, Records, Refusal, Seat, Surveyed, Transport, Trial
from ddpjobs.store.manifest import Manifest

NAMES = "python", "folders", "interfaces", "mpi", "clocks", "placement", "pinning", "transport", "bandwidth"


def judge_job(records: Records, manifest: Manifest, places: Mapping[str, SharedFolder]) -> list[Check]:
    found = {check.name: check for check in _reached(records, manifest, places)}
    blocker = next((name for name in reversed(found) if found[name].status is CheckStatus.FAILED), None)
    why = f"that needs {blocker} to work" if blocker else "the job did not get so far"
    return [found.get(name) or Check(name, CheckStatus.NOT_CHECKED, why) for name in NAMES]


def _reached(records: Records, manifest: Manifest, places: Mapping[str, SharedFolder]) -> Iterator[Check]:
    if not (surveyed := records.first(Surveyed)):
        return
    if records.first(Node):
        yield nodes.judge_folders(records, places, manifest)
        yield judge_interfaces(records, surveyed.variables)
    yield nodes.judge_python(records, manifest)
    if not (trials := records.all(Trial)):
        return
    yield nodes.judge_plugin(records, surveyed.plugins, manifest)
    if not trials[-1].started:
        return
    if len(clocks := records.all(Clock)) >= manifest.ranks:
        yield _needs_two("clocks", "nodes") if manifest.nodes == 1 else nodes.judge_clocks(clocks, manifest)
    seats, trouble = sorted(records.all(Seat), key=lambda seat: seat.rank), trials[-1].trouble
    if len(seats) < manifest.ranks:
        fix = "torch must import on the nodes: load what it needs in setup. If they were only slow, raise -t."
        yield Check(
            "placement", CheckStatus.FAILED, f"{len(seats)} of {manifest.ranks} ranks got ready: {trouble}", fix
        )
        return
    yield nodes.judge_placement(seats, manifest)
    yield nodes.judge_pinning(seats, records.first(Refusal), manifest)
    if manifest.ranks == 1:
        yield from (_needs_two(name, "ranks") for name in ("transport", "bandwidth"))
    elif len(records.all(Transport)) < manifest.ranks:
        yield network.judge_broken_exchange(records, surveyed.variables, trouble, "transport")
    else:
        yield network.judge_transport(records, surveyed.variables)
        if link := records.first(Link):
            yield network.judge_bandwidth(link, records, surveyed.variables)
        else:
            yield network.judge_broken_exchange(records, surveyed.variables, trouble, "bandwidth")


def _needs_two(name: str, things: str) -> Check:
    return Check(name, CheckStatus.NOT_CHECKED, f"that needs two {things}")
