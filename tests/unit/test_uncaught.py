"""Which of the exceptions that have ended Pythons, if any, is a launch's first error."""

import pytest

from bridge_client._protocol.files import Uncaught
from host_agent.core.records import Fault
from host_agent.runtime import first_error
from tests.unit.test_first_error import ENDED, RESET, TRACEBACK, rank

NOW = 1000.0
LAUNCHER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: train.py FAILED"


def python(number, error, at=NOW, in_group=False, began=0.0):
    return Uncaught(error, number, "ab"[(number or 0) % 2], in_group, began, at, at)


def task(number, how):
    return f"srun: error: {'ab'[number]}: task {number}: {how}\n{ENDED}"


CASES = {
    "the earlier error": ([python(0, "B"), python(1, "A", 999)], "", 143, "rank 1 on b: A"),
    "not one in its wake, whatever the clocks say": ([python(0, RESET, 999), python(1, "A")], "", 1, "rank 1 on b: A"),
    "not the launcher's": ([python(1, "A", 970), python(1, LAUNCHER)], "", 1, "rank 1 on b: A"),
    "a peer that waited long": ([python(1, "A", 9, True), python(0, RESET)], "", 1, "rank 1 on b: A"),
    "not a helper of another rank": ([python(0, "H", 980), python(1, "A")], "", 1, "rank 1 on b: A"),
    "not a helper of long ago": ([python(0, "H", 9), python(0, LAUNCHER)], "", 1, None),
    "not a step before": ([python(0, "H", 990, True), python(1, "A", began=995)], "", 1, "rank 1 on b: A"),
    "a long epilogue": ([python(1, "A", 8), python(0, "KeyError: 3", 9)], TRACEBACK, 1, "rank 1 on b: A"),
    "status 0": ([python(1, "A", in_group=True)], task(1, "Exited with exit code 1"), 0, None),
    "a pipe": (
        [python(1, "A", 999), python(0, "KeyError: 3")],
        TRACEBACK + task(0, "Exited with exit code 1"),
        0,
        "rank 1 on b: A",
    ),
    "a peer that aborts": ([python(1, "A")], task(0, "Aborted"), 134, "rank 1 on b: A"),
    "a peer that Lightning kills": (
        [python(1, "A", in_group=True)],
        "[rank: 1] Child process with PID 7 terminated with code 1. Forcefully terminating all other processes",
        137,
        "rank 1 on b: A",
    ),
    "a kill": ([python(0, "B", in_group=True)], task(1, "Killed"), 137, "rank 1 on b: it was killed by SIGKILL"),
    "an exit with no exception": (
        [python(0, "KeyError: 3", 9), python(0, RESET)],
        TRACEBACK + task(1, "Exited with exit code 1"),
        143,
        "rank 1 on b: it exited with status 1",
    ),
    "an error that only the log has": ([python(0, RESET)], TRACEBACK, 1, "the workload: KeyError: 3"),
    "nothing but the wake": ([python(0, RESET)], "", 1, f"rank 0 on a: {RESET}"),
    "a container that hides the task": ([python(None, "A")], task(0, "Exited with exit code 1"), 1, "rank 0 on a: A"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_error(name):
    uncaught, output, status, expected = CASES[name]
    found = first_error.find([], output, status, 0.0, uncaught, NOW)
    assert (found and str(found)) == expected


def test_a_rank_that_fails_before_its_loop_is_named_and_not_the_peer_in_its_loop():
    assert str(first_error.find([rank(0, RESET, NOW)], "", 1, 0.0, [python(1, "A")], NOW)) == "rank 1 on b: A"


def test_an_abort_behind_a_pipe_is_explained_and_stays_a_kill():
    found = first_error.find([], task(1, "Aborted"), 0, 0.0, [python(1, "A")], NOW)
    assert (found.text, found.fault) == ("A", Fault.SIGNAL)


def test_an_error_on_every_node_is_no_nodes_fault():
    assert first_error.find([], "", 1, 0.0, [python(0, "A"), python(1, "A")], NOW).shared
