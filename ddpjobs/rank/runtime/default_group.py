"""`ddpjobs.init` starts torch.distributed, and a script for torchrun then does so again by itself."""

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
        """Ours gives way, since the script's may have another backend or timeout."""
        if self._is_ours and dist.is_initialized():
            store = dist.PrefixStore("script", dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]
            meeting = {
                "store": store,
                "rank": dist.get_rank(),
                "world_size": dist.get_world_size(),
                "init_method": None,
            }
            dist.barrier()
            dist.destroy_process_group()
            kwargs, args = dict(zip(("init_method", "timeout"), args, strict=False)) | kwargs | meeting, ()
        self._is_ours = False
        init(backend, *args, **kwargs)
