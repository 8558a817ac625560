"""How a job's dependency is rewritten when a run goes to another job, and how many tasks are named at once."""

import pytest

from host_agent.scheduler import arrays
from host_agent.scheduler.dependents import Move, repointed


@pytest.mark.parametrize(
    ("target", "shown", "expected"),
    [
        ("12", "afterok:12(unfulfilled),afterany:120(unfulfilled)", "afterok:50,afterany:120"),
        ("12", "afternotok:12(unfulfilled)?afterok:3(unfulfilled)", "afternotok:50?afterok:3"),
        ("12_3", "afterok:12_*(unfulfilled)", "afterok:12_*,afterok:50"),
        ("12_3", "aftercorr:12_*(unfulfilled)", "aftercorr:12_*,afterok:50"),
        ("12_3", "afterok:12_*(unfulfilled),afterok:50(unfulfilled)", None),
        ("12_3", "afterok:12_*(unfulfilled)?afterok:3(unfulfilled)", None),
        ("12_3", "afterok:12_4(unfulfilled)", None),
        ("12", "singleton(unfulfilled)", "singleton,afterany:50"),
        ("12", "afterok:3(failed),afterok:12(failed)", "afterok:3(failed),afterok:50(unfulfilled)"),
        ("12", "(null)", None),
    ],
)
def test_a_dependency_on_the_job_becomes_one_on_its_successor(target, shown, expected):
    assert repointed(shown, "99", "train", Move({target: "50"}, "train")) == expected


@pytest.mark.parametrize(
    ("waiter", "state", "expected"),
    [("99_3", "unfulfilled", "afterok:50_3"), ("99_4", "unfulfilled", None), ("99_4", "failed", "afterok:12_4")],
)
def test_a_task_waits_only_for_the_one_that_corresponds_to_it(waiter, state, expected):
    move = Move({"12_3": "50_3", "12_4": "12_4"})
    assert repointed(f"aftercorr:12_*({state})", waiter, "", move) == expected


@pytest.mark.parametrize(
    ("left", "expected"),
    [
        (["12_1", "50_3"], "afterok:12_1,afterok:50_3"),
        ([], ""),
        (None, "afterok:12_*(failed),afterok:50_3(unfulfilled)"),
    ],
)
def test_an_array_that_has_failed_gives_way_to_its_unfinished_tasks(left, expected):
    move = Move({"12_3": "50_3"}, in_place_of=lambda array, has_failed: left)
    assert repointed("afterok:12_*(failed)", "99", "", move) == expected


def test_tasks_are_named_together_but_never_by_their_arrays_id():
    assert [*arrays.folded(["12_2", "7", "12_0", "12_1", "13_4", "12_9", "8"])] == ["12_[0-2,9]", "7", "13_4", "8"]


def test_one_of_several_alternatives_gives_way_only_to_a_single_task():
    def repaired(*left):
        return repointed("afterok:12_*(failed)?afterok:3(unfulfilled)", "99", "", Move({}, None, lambda *_: left))

    assert (repaired("50_3"), repaired("50_3", "50_4")) == ("afterok:50_3?afterok:3", None)
