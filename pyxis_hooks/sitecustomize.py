"""Any Python of the job imports this from the client bundle as it starts, so the syntax is that of the oldest."""

import os
import sys

if sys.hexversion >= 0x030900F0:
    __import__("requeue_bridge_boot")
if sys.hexversion >= 0x030500F0:
    # Python imports only the first module of this name, and the one that this hides must still run.
    import importlib.machinery

    _others = [path for path in sys.path if not os.path.exists(os.path.join(path, "requeue_bridge_start.py"))]
    _hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
    if _hidden is not None and _hidden.loader is not None:
        import importlib.util

        _module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
        _hidden.loader.exec_module(_module)
