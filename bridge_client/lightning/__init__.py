"""The callback for `lightning.pytorch` and `pytorch_lightning`."""

from bridge_client.lightning.callback import RequeueCallback

__all__ = ["RequeueCallback"]
