"""The client that runs beside the training loop, usually in a container."""

from bridge_client import environment
from bridge_client._transport import last_word
from bridge_client.bridge import Bridge
from bridge_client.checkpoints import Checkpoint
from bridge_client.errors import BridgeError, Interrupted

__version__ = "0.1.0"
__all__ = ["Bridge", "BridgeError", "Checkpoint", "Interrupted"]

if environment.agent_present():
    last_word.of_exceptions()
