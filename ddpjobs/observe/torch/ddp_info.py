"""What a replay of the steps must know, and only the training thread can tell: its threads, and how DDP exchanges."""

import weakref
from typing import Any

import torch

from ddpjobs.observe.steps.events import Attachment
from ddpjobs.store.schema import TRAINING

LOOKS = 5
"""By then DDP has rebuilt its buckets, and the script has set its threads and its comm hook."""


class DdpInfo:
    def __init__(self) -> None:
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._known: set[tuple[str, int, str]] = set()
        self._looks = 0

    def follow(self, model: Any) -> None:
        self._models.add(model)
        self._looks = 0

    def news(self) -> Attachment | None:
        if self._looks == LOOKS:
            return None
        self._looks += 1
        facts = {("threads", torch.get_num_threads(), "")}
        logs = [model._get_ddp_logging_data() for model in self._models if getattr(model, "logger", None)]
        if sizes := [log.get("rebuilt_bucket_sizes") or log.get("bucket_sizes") for log in logs]:
            facts.add(("last_bucket", sum(int(str(each or 0).rpartition(",")[2]) for each in sizes), ""))
        facts |= {("hook", -1, log["comm_hook"]) for log in logs if log.get("comm_hook")}
        new, self._known = sorted(facts - self._known), facts
        return (lambda step: [(TRAINING, (name, step, value, detail)) for name, value, detail in new]) if new else None
