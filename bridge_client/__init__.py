"""The client that runs beside the training loop, usually in a container."""

from typing import TYPE_CHECKING, Any

from bridge_client._protocol import environment
from bridge_client._protocol.errors import BridgeError, Interrupted
from bridge_client._protocol.version import VERSION

if TYPE_CHECKING:
    from bridge_client._protocol.checkpoints import Checkpoint
    from bridge_client.bridge import Bridge
    from bridge_client.resumable import Resumable

__version__ = VERSION
__all__ = ["Bridge", "BridgeError", "Checkpoint", "Interrupted", "Resumable"]


def __getattr__(name: str) -> Any:
    """The agent imports this file on its way to `_protocol`, and must not load the client with it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from bridge_client import bridge, resumable

    return getattr(resumable if name == "Resumable" else bridge, name)


if environment.agent_present():
    from bridge_client._health import exit_record

    exit_record.current()
