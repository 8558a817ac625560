"""Ways to run a trainer in the test's own process."""

import os
from unittest import mock

import pytest

from bridge_client import Interrupted
from tests.workloads.trainers import At, outcome


class Killed(BaseException):
    pass


def kill():
    raise Killed


def alone():
    """With no agent, so this is the stock trainer."""
    return mock.patch.dict(os.environ, REQUEUE_BRIDGE_SOCKET="")


def named(stage):
    return mock.patch.dict(os.environ, REQUEUE_BRIDGE_STAGE=str(stage))


def train(trainer, *arguments, **options):
    """The function that makes the call is among a fit's marks."""
    return trainer.train(*arguments, **options)


def finish(trainer, **options):
    return outcome(trainer, train(trainer, **options))


def undisturbed(make, **options):
    with alone():
        return finish(make("undisturbed", **options))


def interrupt(agent, trainer, **options):
    with pytest.raises(Interrupted):
        train(trainer, **options)
    agent.next_attempt()


def crash(agent, trainer):
    with pytest.raises(Killed):
        train(trainer)
    agent.next_attempt(99)


def untrained():
    """A callback for a train() that must take no step."""
    return At(1, lambda: pytest.fail("it trains again"))


def verdicts(capsys):
    """Of each resume since the last call: "exactly", or what is approximate."""
    lines = [line for line in capsys.readouterr().err.splitlines() if "resumed at step" in line]
    return ["exactly" if line.endswith(", exactly") else line.partition("; approximate: ")[2] for line in lines]
