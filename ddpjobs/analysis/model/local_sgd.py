"""Whether the nodes trained by themselves and shared their weights periodically."""

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.util import comm_hooks


def hook_names(run: RunData) -> list[str]:
    return list(run.latest("training").where(name="hook")["detail"].tolist())


def uses_local_sgd(run: RunData) -> bool:
    return not comm_hooks.LOCAL_SGD.isdisjoint(hook_names(run))
