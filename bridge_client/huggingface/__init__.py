"""The adapter for the Hugging Face `Trainer`."""

from bridge_client.huggingface.callback import RequeueCallback

__all__ = ["RequeueCallback"]
