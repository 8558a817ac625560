"""The callback for `lightning.pytorch` and `pytorch_lightning`."""

# Besides the callback, these are reached through this package.
from bridge_client._fits import optimizers, outline, randomness, script, search  # noqa: F401
from bridge_client.lightning.callback import RequeueCallback
from bridge_client.lightning.exact import data, loaders, order, sums  # noqa: F401

__all__ = ["RequeueCallback"]
