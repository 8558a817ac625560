"""Which parts of a value belong to the attempt."""

import os
import time
from datetime import datetime, timedelta, timezone

import pytest

from bridge_client._identity.values import spelled
from host_agent.core.differences import Difference, Part

# The batch script's, which this process does not share.
ZONE = timezone(timedelta(hours=5, minutes=45))


@pytest.fixture(autouse=True)
def began_two_days_ago(monkeypatch):
    monkeypatch.setenv("REQUEUE_BRIDGE_ATTEMPT_BEGAN", (datetime.now(ZONE) - timedelta(days=2)).isoformat())


def excuse(then, now):
    return Difference(Part.COMMAND, "", spelled(then), spelled(now)).masked


DATED = "%Y%m%d %Y-%m-%d_%H-%M-%S out/%Y-%m-%d/%H-%M-%S %y%m%d%H%M %b%d_%H-%M-%S_x %d.%m.%Y_%H:%M %Y-%m-%dT%H:%M:%S.%f"
DATED += " %Y%m%d%H%M%S%f %Y%m%d_%H%M%S_123 %Y%m%d%H %Y_%m_%d-%I_%M_%S_%p %a_%d_%B_%Y_at_%H-%M"


@pytest.mark.parametrize("form", ["exp_%H%M%S", "%H:%M", "%Y-%m-%d/exp/%H%M%S", "%Hh%Mm%Ss-%m%d"])
def test_a_time_with_no_date_counts_only_near_the_attempts_start_or_now(form):
    now = datetime.now(ZONE)
    assert excuse((now - timedelta(days=2, seconds=-61)).strftime(form), now.strftime(form))
    assert not excuse((now - timedelta(hours=3, minutes=7)).strftime(form), now.strftime(form))


def test_a_private_folder_is_temporary_only_where_new_folders_are_not(tmp_path):
    def is_excused(umask, *names):
        before = os.umask(umask)
        try:
            for name in names:
                (tmp_path / name).mkdir(0o700)
            return excuse(*(tmp_path / name / "data" for name in names))
        finally:
            os.umask(before)

    assert is_excused(0o022, "job.aB3dE9", "job.Zx81Qq") and not is_excused(0o077, "my-cifar100", "my-imagenet")


@pytest.mark.parametrize("form", DATED.split())
@pytest.mark.parametrize("zone", [ZONE, timezone.utc], ids=["the script's zone", "UTC"])
def test_a_time_counts_only_within_the_attempt(form, zone):
    now = datetime.now(zone)
    earlier, long_ago = now - timedelta(hours=25, minutes=7), now - timedelta(days=400, minutes=7)
    assert excuse(earlier.strftime(form), now.strftime(form)) == "a time within the attempt"
    assert not excuse(long_ago.strftime(form), now.strftime(form))


def test_so_do_the_clocks_own_numbers():
    for scale in (1, 1000, 10**9):
        assert excuse(int((time.time() - 9) * scale), int(time.time() * scale))
        assert not excuse(int((time.time() - 9e5) * scale), int(time.time() * scale))


def test_todays_date_in_a_constant_does_not_stand_in_the_way_tomorrow(monkeypatch):
    now = datetime.now()
    then = spelled(f"{now - timedelta(days=1):%Y-%m-%d}/run-{int(time.time()) - 9}")
    monkeypatch.setenv("REQUEUE_BRIDGE_ATTEMPT_BEGAN", now.astimezone().isoformat())
    assert Difference(
        Part.COMMAND, "", then, spelled(f"{now - timedelta(days=1):%Y-%m-%d}/run-{int(time.time())}")
    ).masked


def test_a_small_job_id_is_not_taken_for_a_folds_number(monkeypatch):
    def under(job, form):
        monkeypatch.setenv("REQUEUE_BRIDGE_JOB_IDS", job)
        return spelled(form.format(job))

    def is_excused(first, second, form):
        return bool(Difference(Part.COMMAND, "", under(first, form), under(second, form)).masked)

    assert is_excused("1", "2", "run-{}") and is_excused("4711", "4712", "{}") and is_excused("4711", "4712", "{}.log")
    assert not (is_excused("1", "2", "{}") or is_excused("1", "2", "0.{}") or is_excused("4711", "4712", "9{}"))


def test_the_rest_of_the_text_must_agree_also_in_a_list():
    now = int(time.time())
    assert excuse(["a", f"x-{now - 9}"], ["a", f"x-{now}"])
    assert not (excuse(["a", f"x-{now - 9}"], ["b", f"x-{now}"]) or excuse(f"x-{now - 9}", f"y-{now}"))


@pytest.mark.parametrize(
    "value", ["hunter2", b"hunter2", ["hunter2"], {"hunter2": 1}, "12345678901234", 12345678901234]
)
def test_what_could_be_a_key_is_only_a_digest(value):
    assert "hunter2" not in spelled(value) and "123456" not in spelled(value)
