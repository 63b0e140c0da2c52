"""Lets a script call `init_process_group` although `ddpjobs.init` has already done so."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist


class DefaultGroup:
    def __init__(self) -> None:
        self._is_ours = False

    def start(self, backend: str) -> None:
        if not dist.is_initialized():
            dist.init_process_group(backend)
            self._is_ours = True

    def init_for_script(self, init: Callable[..., None], backend: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Replaces the group that ddpjobs started, since the script may want another backend or timeout."""
        if self._is_ours and dist.is_initialized():
            store = dist.PrefixStore("script", dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]
            ranks = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
            dist.barrier()
            dist.destroy_process_group()
            kwargs = dict(zip(("init_method", "timeout"), args, strict=False)) | kwargs
            kwargs |= {"store": store, "init_method": None, **ranks}
            args = ()
        self._is_ours = False
        init(backend, *args, **kwargs)
