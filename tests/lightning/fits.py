"""Ways to run a `Fit` in the test's own process."""

import os
from unittest import mock

from bridge_client import Interrupted
from tests.workloads.models import QUIET, At, Fit, pl

PLAIN = "shuffle and dropout"


class Killed(BaseException):
    pass


def kill():
    raise Killed


def trainer(*callbacks, **options):
    defaults = {"max_epochs": 2, "logger": False, "enable_checkpointing": False, **QUIET}
    return pl.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def alone():
    """With no agent, so this is stock Lightning."""
    return mock.patch.dict(os.environ, REQUEUE_BRIDGE_SOCKET="")


def how_it_resumed(said):
    """The word "exactly", or what is approximate."""
    [line] = [line for line in said.splitlines() if "resumed at step" in line]
    return "exactly" if line.endswith(", exactly") else line.partition("; approximate: ")[2]


def undisturbed(name, folder, **options):
    counter = At(0)
    with alone():
        fit = Fit(name, folder / "undisturbed", 0, counter, **options).run()
    return fit.outcome(), fit.model.seen, counter.count


def stopped(fit):
    try:
        fit.run()
    except Interrupted:
        return True
    return False


def interrupt(agent, fit):
    assert stopped(fit)
    agent.next_attempt()
