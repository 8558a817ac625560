"""The layer that makes a resume exact. It reaches into Lightning's loops, and is off where they lack a name."""

from bridge_client.lightning.exact.layer import Exact, why_not
from bridge_client.lightning.exact.place import HOOKS, Place

__all__ = ["HOOKS", "Exact", "Place", "why_not"]
