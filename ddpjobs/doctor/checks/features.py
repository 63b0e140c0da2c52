"""Checks that the installed torch has every name that the features of ddpjobs need."""

from ddpjobs.doctor.checks.result import Check, not_checked, ok, short_list, warning
from ddpjobs.store.doctor_records import DisabledFeature, ProbeLog, TorchInfo


def check_features(records: ProbeLog, *, name_nodes: bool) -> Check:
    versions = [torch.version for torch in records.all(TorchInfo)]
    if not versions:
        return not_checked("features", "skipped because torch cannot be imported")
    disabled = records.all(DisabledFeature)
    if not disabled:
        return ok("features", f"torch {short_list(versions)} has everything that ddpjobs needs")
    nodes_by_feature: dict[tuple[str, str, str], list[str]] = {}
    for record in disabled:
        nodes_by_feature.setdefault((record.feature, record.reason, record.loss), []).append(record.node)
    sentences = []
    for (feature, reason, loss), nodes in nodes_by_feature.items():
        where = f" on {short_list(nodes)}" if name_nodes else ""
        sentences.append(f"{feature} is off{where}: {reason}, so {loss}")
    fix = "Upgrade ddpjobs, or install a release of torch that has the missing names."
    return warning("features", ". ".join(sentences), fix)
