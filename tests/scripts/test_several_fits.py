"""Unchanged scripts with several fits: each fit ends with its own result."""

import shlex
import shutil
import sys
from collections import Counter

import pytest

from tests.rig import tools
from tests.rig.agent import OFFLINE, run
from tests.rig.selection import full

SCRIPT = tools.CHECKOUT / "tests/workloads/several.py"
TRAIN = shlex.join([sys.executable, str(SCRIPT)])
EACH = "set -e; for n in 0 1; do [ -e result-$n ] || {}; done"


def rehearse(folder, shell, **env):
    options = ("--finish", "--stop-after=never", "--requeue-on-exit=9")
    done = run("bridge-agent", "rehearse", *options, "--", "bash", "-c", shell, cwd=folder, env=env)
    assert done.returncode == 0 and "attempt 2," in done.stderr, done.stderr
    return done.stderr


def assert_own_results(folder, fits, log):
    assert [path.read_text() for path in sorted(folder.glob("result-*"))] == ["0.00", "10.00", "20.00"][:fits], log


def trained_twice(folder):
    return [step for step, count in Counter((folder / "steps").read_text().splitlines()).items() if count > 1]


@pytest.mark.parametrize("way", ["folds", full("folds skip"), full("loop skip"), "lines skip", "order", "one_model"])
def test_stopped_in_the_second_of_three(tmp_path, way):
    log = rehearse(tmp_path, f"{TRAIN} {way}", STOP_IN="1")
    assert_own_results(tmp_path, 3, log)
    assert trained_twice(tmp_path) == []
    assert "resumed at step 5" in log and "approximate" not in log
    assert ("only its order tells this fit" in log.partition("attempt 2,")[0]) == (way in ("order", "one_model"))


@pytest.mark.parametrize("way", ["parameter skip", "folds skip", full("loop skip"), full("lines skip")])
def test_killed_between_two_so_that_the_second_is_unknown(tmp_path, way):
    log = rehearse(tmp_path, f"{TRAIN} {way}", DIE_AFTER="0")
    assert_own_results(tmp_path, 3, log)


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        pytest.param(f"{TRAIN} argument $n", {"STOP_IN": "1"}, id="stopped-argument"),
        full(f"{TRAIN} argument $n", {"DIE_AFTER": "0"}, id="killed between-argument"),
        full(f"MEMBER=$n {TRAIN} variable", {"STOP_IN": "1"}, id="stopped-variable"),
        pytest.param(f"MEMBER=$n {TRAIN} variable", {"DIE_AFTER": "0"}, id="killed between-variable"),
    ],
)
def test_commands_that_the_batch_script_skips(tmp_path, command, fault):
    log = rehearse(tmp_path, EACH.format(command), **fault)
    assert_own_results(tmp_path, 2, log)
    assert trained_twice(tmp_path) == []


@pytest.mark.parametrize("way", ["loop", "lines"])
def test_a_stopped_fit_that_the_script_skips_leaves_the_run_unfinished(tmp_path, way):
    command = ("bridge-agent", "rehearse", "--finish", "--stop-after=never", "--", *shlex.split(TRAIN))
    done = run(*command, way, "skip", "hasty", cwd=tmp_path, env={"STOP_IN": "1"})
    assert done.returncode == 124 and "nothing took that up" in done.stderr, done.stderr


def test_a_stopped_fold_may_come_back_in_another_place_of_its_loop(tmp_path):
    assert_own_results(tmp_path, 3, rehearse(tmp_path, f"{TRAIN} remaining", STOP_IN="1"))
    assert trained_twice(tmp_path) == []


def test_ranks_that_lightning_spawns_know_the_loop_of_their_parent(tmp_path):
    log = rehearse(tmp_path, f"{shlex.join(OFFLINE)} {TRAIN} spawned skip", DIE_AFTER="0")
    assert_own_results(tmp_path, 2, log)


def test_two_side_by_side_that_come_back_in_the_other_order(tmp_path):
    first, later = f"{TRAIN} beside 0 & {TRAIN} beside 1; wait", f"{TRAIN} beside 1; {TRAIN} beside 0"
    log = rehearse(tmp_path, f"if [ $REQUEUE_BRIDGE_ATTEMPT = 1 ]; then {first}; else {later}; fi")
    assert_own_results(tmp_path, 2, log)
    assert trained_twice(tmp_path) == []


def test_two_side_by_side_that_nothing_tells_apart_load_nothing(tmp_path):
    log = rehearse(tmp_path, f"{TRAIN} twin <<<0 & {TRAIN} twin <<<1; wait")
    assert_own_results(tmp_path, 2, log)
    assert "resumed" not in log
    assert (
        "cannot be told from another" in (first := log.partition("attempt 2,")[0]) and "REQUEUE_BRIDGE_STAGE" in first
    )


def test_an_edited_script_in_another_folder_resumes_and_says_so(tmp_path):
    for attempt in "12":
        (tmp_path / attempt).mkdir()
        shutil.copy(SCRIPT, tmp_path / attempt)
    (tmp_path / "2/several.py").write_text("EDITED = True\n\n" + SCRIPT.read_text())
    log = rehearse(tmp_path, f"{sys.executable} $REQUEUE_BRIDGE_ATTEMPT/several.py lines", STOP_IN="1")
    assert_own_results(tmp_path, 3, log)
    assert trained_twice(tmp_path) == []
    assert "warning: the script's code has changed since the checkpoint: several.py" in log
    assert "approximate: the script's code has changed" in log
