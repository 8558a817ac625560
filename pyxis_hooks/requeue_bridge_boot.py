"""Makes a Python of the job use the bundle's client, and joins the start-up code to adapters with no entry point."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


class _BundledClient:
    """A client that is installed may be of another release than the agent, and the bundle is last on the path."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # A `bridge-agent` command that the script calls needs the client that was installed with it.
        if name != "bridge_client" or "host_agent" in sys.modules:
            return None
        return PathFinder.find_spec(name, [os.path.dirname(__file__)])


def _exit(code: object = None, /) -> NoReturn:
    """A script's own answer to the warning signal may end it before it has a client, and that is no finish."""
    signal, name = sys.modules.get("signal"), os.environ.get("REQUEUE_BRIDGE_SIGNAL", "")
    # A script also sends SIGTERM to helpers that it is done with.
    if signal and name not in ("", "SIGTERM") and not code and callable(signal.getsignal(signal.Signals[name])):
        __import__("bridge_client.automatic").automatic.exit_called(code)
    _pythons_exit(code)  # type: ignore[arg-type]


_pythons_exit, sys.exit = sys.exit, _exit
sys.meta_path.insert(0, _BundledClient)
__import__("requeue_bridge_start").install(
    {"transformers.trainer": "bridge_client.automatic:hugging_face", "wandb": "bridge_client.automatic:wandb"}
)
