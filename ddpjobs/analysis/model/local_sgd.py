"""Whether the nodes trained by themselves and shared their weights periodically."""

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.util import comm_hooks


def uses_local_sgd(run: RunData) -> bool:
    return not comm_hooks.LOCAL_SGD.isdisjoint(run.latest("training").where(name="hook")["detail"].tolist())
