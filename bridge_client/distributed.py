"""`DistributedBridge`: a `Bridge` for the ranks of a PyTorch job, with DDP or Lightning Fabric."""

from __future__ import annotations

from bridge_client.bridge import Bridge

__all__ = ["DistributedBridge"]


class DistributedBridge(Bridge):
    """Enter it after the process group exists. Every rank makes the same calls, and gets the same answers.

    An exception that leaves its block on one rank is a `BridgeError` on the others, at their next call.
    """

    _uses_torch = True
