"""The callback for `lightning.pytorch` and `pytorch_lightning`."""

from bridge_client.lightning.callback import RequeueCallback

# These are also reached through this package.
from bridge_client.lightning.exact import data, loaders, order, sums  # noqa: F401

__all__ = ["RequeueCallback"]
