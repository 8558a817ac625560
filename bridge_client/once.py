"""`bridge-requeue once`: runs a command, unless it has already succeeded in this run."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
import stat
import subprocess
from collections.abc import Sequence

from bridge_client._protocol import environment
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.fingerprints import digest
from bridge_client._protocol.signals import parse_signal
from bridge_client._protocol.text import say
from bridge_client._transport import link

_NOT_FOUND, _CANNOT_RUN = 127, 126
_PASSED_ON: tuple[int, ...] = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def run(name: str, command: Sequence[str]) -> int:
    """Returns the command's exit status. With no agent around, it only runs the command."""
    if not environment.agent_present():
        return _run(command)[0]
    # Each task of a step may have a share of the work.
    key = digest(name, list(command), os.getcwd(), environment.task(), _step_size())
    if link.once(name, key, "STARTING"):
        say(f"once {name}: done already, so it is skipped")
        if _output_is_an_empty_file():
            say(f"warning: once {name}: if a `>` follows it, that has emptied its file; put both in `bash -c '...'`")
        return 0
    status, signals = _run(command)
    # Much code exits with 0 when it is told to stop.
    has_succeeded = status == 0 and not signals
    try:
        is_recorded = link.once(name, key, "DONE" if has_succeeded else "UNSPECIFIED")
        why = "it may have ended early, since it was told to stop"
    except BridgeError as error:
        is_recorded, why = False, str(error)
    if status == 0 and not is_recorded:
        say(f"warning: once {name}: a later attempt runs it again: {why}")
    return status


def _output_is_an_empty_file() -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISREG((output := os.fstat(1)).st_mode) and not output.st_size
    return False


def _start(command: Sequence[str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no `#!` line, which a shell would run too.
    return subprocess.Popen(["sh", shutil.which(command[0]) or command[0], *command[1:]], close_fds=False)


def _step_size() -> str:
    return os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS", "1")


def _run(command: Sequence[str]) -> tuple[int, list[int]]:
    """Its status as a shell gives it, and the signals that came meanwhile."""
    signals: list[int] = []
    children: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _: object) -> None:
        signals.append(number)
        for child in children:
            child.send_signal(number)

    for number in {*_PASSED_ON, parse_signal(os.environ.get(environment.SIGNAL, "USR1"))}:
        # One that the script ignores must stay ignored for the command.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, pass_on)
    try:
        children.append(_start(command))
    except OSError as error:
        say(f"cannot run {command[0]!r}: {error.strerror}; check its name and PATH, or use `bash -c` for shell code")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN, signals
    for number in signals[:]:
        children[0].send_signal(number)
    status = children[0].wait()
    return (128 - status if status < 0 else status), signals
