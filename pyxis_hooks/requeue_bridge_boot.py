"""Makes a Python of the job use the bundle's client, and joins the start-up code to adapters with no entry point."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


class _BundledClient:
    """A client that is installed may be of another release than the agent, and the bundle is last on the path."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # A `bridge-agent` command that the script calls needs the client that was installed with it.
        if name != "bridge_client" or "host_agent" in sys.modules:
            return None
        return PathFinder.find_spec(name, [os.path.dirname(__file__)])


sys.meta_path.insert(0, _BundledClient)
__import__("requeue_bridge_start").install({"transformers.trainer": "bridge_client.automatic:hugging_face"})
