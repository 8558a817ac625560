"""Ways to run a `Fit` in the test's own process."""

import os
from unittest import mock

from bridge_client import Interrupted
from tests.workloads.models import At, Fit

PLAIN = "shuffle and dropout"


class Killed(BaseException):
    pass


def kill():
    raise Killed


def undisturbed(name, folder, **options):
    """With no agent, so this is stock Lightning."""
    counter = At(0)
    with mock.patch.dict(os.environ, REQUEUE_BRIDGE_SOCKET=""):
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
