"""Which store `init_process_group` joins, in a script that chooses its own address and port."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
"""With it, torch takes the store for open, and rank 0 opens none."""


@dataclass
class JobStore:
    """The one that rank 0 has opened."""

    address: str
    port: int
    world_size: int
    rank_pid: int
    _uses: Counter[int] = field(default_factory=Counter)

    def connect(self, create: Callable[..., Any], host: str, port: int, rank: int, size: int, *rest: Any) -> Any:
        """`create` is torch's own function, which takes the other arguments."""
        import torch.distributed as dist

        if port == self.port:
            return create(self.address, port, rank, size, *rest)
        if os.getpid() == self.rank_pid and size == self.world_size and not dist.is_initialized():
            # The job's ranks mean to meet. So they do, also if the script's port is taken or its address is localhost.
            self._uses[port] += 1
            store = create(self.address, self.port, rank, size, *rest)
            return dist.PrefixStore(f"script/{port}/{self._uses[port]}", store)  # type: ignore[attr-defined]
        # Other processes meet, as those of mp.spawn do. Their rank 0 opens the store, as under plain Python.
        hidden = os.environ.pop(USE_AGENT_STORE, None)
        try:
            return create(host, port, rank, size, *rest)
        finally:
            if hidden is not None:
                os.environ[USE_AGENT_STORE] = hidden
