"""What a test has happen to a script."""

import os
import signal
from unittest import mock

import pytest

from bridge_client import Interrupted
from tests.contract.scripts import Script


class Killed(BaseException):
    pass


def warn(*_):
    signal.raise_signal(signal.SIGUSR1)


def kill(*_):
    raise Killed


def undisturbed(run, **options):
    with mock.patch.dict(os.environ, REQUEUE_BRIDGE_SOCKET=""):
        return run(Script(**options))


def stop(agent, run, at, **options):
    with pytest.raises(Interrupted) as raised:
        run(script := Script(**{**options, "before": {**options.get("before", {}), at: warn}}))
    agent.next_attempt(raised.value.code)
    return script


def crash(agent, run, at, **options):
    with pytest.raises(Killed):
        run(Script(before={at: kill}, **options))
    agent.next_attempt(99)


def how_it_resumed(said):
    """The word "exactly", or what is approximate."""
    [line] = [line for line in said.splitlines() if "resumed at step" in line]
    return "exactly" if line.endswith(", exactly") else line.partition("; approximate: ")[2]
