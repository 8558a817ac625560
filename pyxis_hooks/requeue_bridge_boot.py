"""Makes a Python of the job use the bundle's client, and joins the start-up code to its imports and to its exit.

`sys.excepthook` stays Python's own: scripts replace it, and libraries act on whether anybody has.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_REPORTS = os.environ.get("REQUEUE_BRIDGE_REPORTS", "")
_BEGAN_AT = time.time()
# A program that is still running this long after its `sys.exit` has caught that.
_UNWINDING_SECONDS = 10.0
# What is known of the exception that ends this process, and whether the process has begun its exit with it.
_failure: dict[str, Any] | None = None
_is_final = False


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
    threading = sys.modules.get("threading")
    # Hydra, click and `torch.multiprocessing.spawn` turn an exception into status 1.
    is_one = code == 1 if isinstance(code, int) else code is not None
    if is_one and not (threading and threading.current_thread() is not threading.main_thread()):
        _note(sys.exc_info()[1], exits=False)
    _pythons_exit(code)  # type: ignore[arg-type]


def _python_exits() -> None:
    _note(getattr(sys, "last_value", None), exits=True)


def _note(error: BaseException | None, exits: bool) -> None:
    global _failure, _is_final
    is_new = isinstance(error, Exception) and not _is_final
    if not (_REPORTS and (is_new or _failure)):
        return
    try:
        # By its path, since the script may have changed `sys.path`.
        path = os.path.join(os.path.dirname(__file__), "bridge_client", "_startup", "uncaught.py")
        SourceFileLoader("uncaught", path).exec_module(uncaught := type(sys)("uncaught"))
        _failure = uncaught.describe(error, _BEGAN_AT) if is_new else _failure
        if exits and _failure and (_is_final or time.time() < _failure["failed_at"] + _UNWINDING_SECONDS):
            _is_final = True
            uncaught.write(_REPORTS, _failure)
    except Exception:
        # The script's own error is what its user must see, and the agent still has the log.
        pass


def threading_imported() -> None:
    """`atexit` comes only after the other threads and the script's own handlers, and a launcher may not wait."""
    threading = sys.modules["threading"]
    if hasattr(threading, "_register_atexit") and not getattr(threading, "_SHUTTING_DOWN", False):
        threading._register_atexit(_python_exits)


_pythons_exit, sys.exit = sys.exit, _exit
sys.meta_path.insert(0, _BundledClient)
_start = __import__("requeue_bridge_start")
if _start.is_of_the_job():
    atexit.register(_python_exits)
_start.install(
    {
        "threading": f"{__name__}:threading_imported",
        "transformers.trainer": "bridge_client.automatic:hugging_face",
        "wandb": "bridge_client.automatic:wandb",
    }
)
