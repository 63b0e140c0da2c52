"""Starts the TCPStore, and sets the variables by which torch.distributed finds the other ranks, as torchrun does."""

import os
import socket
from datetime import timedelta

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from ddpjobs.rank.runtime.addresses import own_address
from ddpjobs.rank.runtime.binding import Placement
from ddpjobs.rank.runtime.mpi import MpiGroup
from ddpjobs.rank.runtime.tcp_store import USE_AGENT_STORE


def set_up_rendezvous(
    group: MpiGroup, placement: Placement, run_id: str, attempt: int
) -> tuple[TCPStore | None, dict[str, str]]:
    """The store, which rank 0 must keep alive, and the variables. The OS chooses the port, so it is always free."""
    address, variables = group.agree(lambda: own_address(placement.host, placement.hosts))
    store = None
    if group.rank == 0:
        store = _open_store(address, is_private=len(placement.hosts) == 1)
    address, port = group.broadcast(lambda: (address, store.port if store else 0))
    values = {
        "RANK": group.rank,
        "WORLD_SIZE": group.size,
        "LOCAL_RANK": placement.scripts_local_rank,
        "LOCAL_WORLD_SIZE": placement.local_size,
        "GROUP_RANK": placement.hosts.index(placement.host),
        "GROUP_WORLD_SIZE": len(placement.hosts),
        "ROLE_NAME": "default",
        "ROLE_RANK": group.rank,
        "ROLE_WORLD_SIZE": group.size,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        USE_AGENT_STORE: True,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    return store, variables | {name: str(value) for name, value in values.items()}


def _open_store(address: str, *, is_private: bool) -> TCPStore:
    """By default, TCPStore listens on every interface and accepts anyone. One node needs only loopback."""
    port, descriptor = 0, None
    if is_private:
        listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        port, descriptor = listener.getsockname()[1], listener.detach()
    timeout = timedelta(minutes=5)
    return TCPStore(address, port, is_master=True, wait_for_workers=False, timeout=timeout, master_listen_fd=descriptor)
