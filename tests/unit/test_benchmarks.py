"""The books of the goodput benchmark and of the simulated week."""

import pytest

from benchmarks import week
from benchmarks.goodput import losses


def test_each_second_of_a_night_is_counted_once_and_under_its_cause():
    launches = [
        [(2, None), (5, 0), (6, 1), (10, 2), (11, 3)],
        [(32, None), (35, 2), (36, 3), (37, 4)],
        [(100, None), (104, 5), (105, 6)],
    ]
    faults, queued = [(11.4, "hang"), (37.2, "preemption")], [(0, 1), (39, 99)]
    spent = losses.account([note for launch in launches for note in launch], queued, faults, 0, 108)
    assert [one.cause for one in spent.breaks] == ["start", "hang", "preemption", "end"]
    assert spent.by_use() == dict(zip(losses.USES, (61, 10, 20, 5, 3, 2)))
    assert spent.kept == 7 and sum(spent.by_use().values()) == pytest.approx(spent.lost)


def test_a_simulated_week_pays_for_each_save_and_for_part_of_a_period_at_each_failure():
    faults = {f"{fault}: {part}": 10 for fault in week.FAULTS for part in ("stopping", "queue")}
    save = {"first_stall": 0.1, "stall": 0.1, "write": 1.0, "meanwhile": 0.0, "plain": 1.0}
    played = week.Week(1, 100, {"saves of 1 GB": save, "faults": {"start-up": 10, **faults}}).play()
    failures = sum(len(one.failures) for one in played.run.attempts)
    assert min(played.periods) == pytest.approx(1000) and failures > 5
    assert played.stalls == pytest.approx(10 * len(played.periods), rel=0.05)
    assert 100 * failures < played.steps - week.WEEK < played.seconds - week.WEEK - played.stalls
