"""What the ranks' reports and the launchers' words add up to."""

import pytest

from bridge_client._protocol.files import ExitRecord, Sample
from host_agent.runtime import first_error, stacks
from host_agent.runtime.reports import Report

RESET = "RuntimeError: Connection reset by peer"
ENDED = "srun: Terminating StepId=7.0\nsrun: error: a: task 0: Terminated\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 1\nKeyError: 3\n'


def rank(number, error="", at=0.0):
    return ExitRecord(number, "ab"[number % 2], 100 + number, not error, error, failed_at=at, is_fatal=bool(error))


CASES = {
    "the earlier error": ([rank(0, "B", 2), rank(1, "A", 1)], "", 1, "rank 1 on b: A"),
    "not one in its wake, whatever the clocks say": ([rank(0, RESET, 1), rank(1, "A", 2)], "", 1, "rank 1 on b: A"),
    "out of memory": (
        [rank(0, RESET, 1), rank(1)],
        f"srun: error: b: task 1: Out Of Memory\n{ENDED}",
        1,
        "rank 1 on b: it was killed, out of memory",
    ),
    "a signal, with a core": (
        [rank(0), rank(1)],
        f"srun: error: b: task 1: Segmentation fault (core dumped)\n{ENDED}",
        143,
        "rank 1 on b: it was killed by SIGSEGV",
    ),
    "a kill that no log shows": ([rank(0, RESET, 1), rank(1)], "", 1, "rank 1 on b: it died without a word"),
    "an exit": (
        [rank(0, RESET, 1), rank(1)],
        f"srun: error: b: task 1: Exited with exit code 3\n{ENDED}",
        143,
        "rank 1 on b: it exited with status 3",
    ),
    "a Python with no client": ([], TRACEBACK, 1, "the workload: KeyError: 3"),
    "a traceback that the script outlived": ([], TRACEBACK + "step\n" * 9, 1, None),
    "scancel of the step": (
        [rank(0), rank(1)],
        "slurmstepd: error: *** STEP 7.0 ON a CANCELLED AT 2026 ***\nsrun: error: a: task 0: Killed\n",
        137,
        None,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_error(name):
    reports, output, status, expected = CASES[name]
    found = first_error.find(reports, output, status, 0.0)
    assert (found and str(found)) == expected


def test_an_error_that_the_script_has_dealt_with_is_none():
    assert first_error.find([rank(0, "A", 10)], "", 0, 20.0) is None


def test_an_error_on_every_node_is_no_nodes_fault():
    assert first_error.find([rank(0, "A", 1), rank(1, "A", 2)], "", 1, 0.0).shared


def stuck(number, file, **sample):
    return Report(
        rank(number), Sample(**sample), f'Thread 0x1 (most recent call first):\n  File "{file}", line 1 in f\n'
    )


def test_equal_stacks_are_shown_once_and_the_odd_one_first():
    reports = [stuck(number, "load.py" if number == 700 else "/torch/distributed/c10d.py") for number in range(1024)]
    assert list(stacks.lines(reports))[::2] == [
        "stack of rank 700 on a, innermost call first:",
        "stack of ranks 0-699,701-1023 on a, b, innermost call first:",
    ]
    assert stacks.behind(reports, []).record.rank == 700


def test_the_rank_with_fewer_collectives_is_behind_and_among_equals_none():
    assert stacks.behind([stuck(0, "a.py", collectives=9), stuck(1, "b.py", collectives=8)], []).record.rank == 1
    assert stacks.behind([stuck(0, "a.py"), stuck(1, "a.py")], []) is None
