"""Lines for the job's log."""

import contextlib
import sys


def printable(text: object) -> str:
    """Spell out newlines and terminal escapes, so that a path cannot forge a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(message: object, program: str = "requeue-bridge") -> None:
    # Not `logging` or `warnings`: training scripts silence both. A full disk must not stop a requeue.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"{program}: {printable(message)}\n")
        sys.stderr.flush()
