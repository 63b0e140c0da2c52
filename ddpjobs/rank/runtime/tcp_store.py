"""Chooses the store that `init_process_group` joins when a script sets its own address and port."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
"""When this is set, torch assumes that the store is already running, and rank 0 does not start one."""


@dataclass
class JobStore:
    """The TCPStore that rank 0 runs for the job."""

    address: str
    port: int
    world_size: int
    rank_pid: int
    _uses: Counter[int] = field(default_factory=Counter)

    def connect(self, create: Callable[..., Any], host: str, port: int, rank: int, size: int, *rest: Any) -> Any:
        """Replaces torch's `_create_c10d_store`. `create` is the original, which takes the other arguments."""
        import torch.distributed as dist

        if port == self.port:
            return create(self.address, port, rank, size, *rest)
        if os.getpid() == self.rank_pid and size == self.world_size and not dist.is_initialized():
            # These are the job's own ranks. Use its store: the script's port may be taken, or its host be localhost.
            self._uses[port] += 1
            store = create(self.address, self.port, rank, size, *rest)
            return dist.PrefixStore(f"script/{port}/{self._uses[port]}", store)  # type: ignore[attr-defined]
        # These are other processes, such as mp.spawn's. Their rank 0 opens the store, as under plain Python.
        hidden = os.environ.pop(USE_AGENT_STORE, None)
        try:
            return create(host, port, rank, size, *rest)
        finally:
            if hidden is not None:
                os.environ[USE_AGENT_STORE] = hidden
