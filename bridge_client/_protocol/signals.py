"""Signals as users name them."""

from __future__ import annotations

import signal

# These cannot be caught, or already mean something to every program.
_UNUSABLE = {"SIGKILL", "SIGSTOP", "SIGCHLD", "SIGCONT", "SIGPIPE", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"}


def parse_signal(value: str | int) -> signal.Signals:
    """Read `USR1`, `SIGUSR1`, `usr1` or `10`."""
    text = str(int(value) if isinstance(value, signal.Signals) else value).strip().upper()
    try:
        found = signal.Signals(int(text)) if text.isdigit() else signal.Signals["SIG" + text.removeprefix("SIG")]
    except (KeyError, ValueError):
        raise ValueError(f"{value!r} is not a signal; write a name such as USR1, or its number") from None
    if found.name in _UNUSABLE:
        raise ValueError(f"{found.name} cannot carry a warning; use USR1, USR2 or TERM")
    return found
