"""Runs the user's `--alert` command. Whatever it does or fails to do, the job goes on as it would without it."""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from host_agent import log
from host_agent.core.events import Alert
from host_agent.settings import format_duration

# Less than Slurm's usual KillWait.
LIMIT_SECONDS = 20.0
_LAST_BYTES = 300
_SHELL = ("/bin/sh", "-c")
_FINDS = 'case $0 in */*) test -x "$0" ;; *) command -v "$0" ;; esac'


class Alerts:
    """`private` is a folder on this node, since the shared disk may be what has failed."""

    def __init__(self, command: str, private: Path) -> None:
        self._command, self._private = command, private
        self._running: list[threading.Thread] = []

    def check(self) -> None:
        """Says at the start what would otherwise go unheard at night."""
        if not self._command:
            return
        program = "".join(re.findall(r"^\s*([\w./~-]+)(?:\s|$)", self._command))
        if subprocess.run(["/bin/sh", "-nc", self._command], capture_output=True).returncode:
            log.say("warning: no alert will be sent, since sh cannot parse the --alert command; check its quotes")
        elif program and subprocess.run([*_SHELL, _FINDS, os.path.expanduser(program)], capture_output=True).returncode:
            log.say(
                f"warning: no alert will be sent, since this node cannot run {program}; check its name, mode and PATH"
            )

    def send(self, alert: Alert) -> None:
        (thread := threading.Thread(target=self._run, args=(alert,), daemon=True)).start()
        self._running = [*filter(threading.Thread.is_alive, self._running), thread]

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + min(seconds, LIMIT_SECONDS + 1)
        for thread in self._running:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self, alert: Alert) -> None:
        try:
            problem = self._problem(json.dumps(alert.fields) + "\n")
        except OSError as error:
            problem = f"did not start ({error})"
        if problem:
            log.say(f"warning: the --alert command {problem}; nothing else is affected; try it by hand on this node")

    def _problem(self, event: str) -> str:
        # Files, because a pipe can block. And not the job's log, where its errors would pass for the workload's.
        with tempfile.TemporaryFile(dir=self._private) as given, tempfile.TemporaryFile(dir=self._private) as said:
            os.pwrite(given.fileno(), event.encode(), 0)
            # `timeout` ends its whole process group, also once we are gone. A new session would count as the workload.
            words = ["timeout", "--signal=KILL", f"{LIMIT_SECONDS:g}", *_SHELL, self._command]
            began, status = time.monotonic(), subprocess.call(words, stdin=given, stdout=said, stderr=said)
            said.seek(max(0, said.seek(0, os.SEEK_END) - _LAST_BYTES))
            last_line = "".join(os.fsdecode(said.read(_LAST_BYTES)).strip().splitlines()[-1:])
        if status and time.monotonic() - began >= LIMIT_SECONDS:
            return f"was ended after {format_duration(LIMIT_SECONDS)}"
        return f"failed with status {status}" + f" ({last_line})" * bool(last_line) if status else ""
