"""`DistributedBridge`: a `Bridge` for the ranks of a PyTorch job, with DDP or Lightning Fabric."""

from __future__ import annotations

import itertools
import os
from typing import Any

import torch.distributed as dist

from bridge_client import workers
from bridge_client.bridge import Bridge
from bridge_client.ranks import Ranks

__all__ = ["DistributedBridge"]

_loops = itertools.count()


class DistributedBridge(Bridge):
    """Enter it after the process group exists. Every rank makes the same calls, and gets the same answers."""

    def _join(self) -> Ranks:
        self._cleanup.enter_context(workers.shielded(self._listen().signals))
        if not self._has_peers():
            return Ranks()
        # torchrun keeps its store when it restarts the ranks.
        prefix = f"requeue-bridge/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_loops)}"
        store: Any = dist.PrefixStore(prefix, _own_connection())
        return Ranks(store, dist.get_rank(), dist.get_world_size())

    def _has_peers(self) -> bool:
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _own_connection() -> Any:
    """To the store that the ranks met through. NCCL may hold the first connection while it waits for a rank."""
    store: Any = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return dist.TCPStore(store.host, store.port) if isinstance(store, dist.TCPStore) else store
