"""The layer that makes a resume exact. It reaches into Lightning's loops, and so serves only versions that it knows."""

from bridge_client.lightning.exact.layer import Exact, why_not

__all__ = ["Exact", "why_not"]
