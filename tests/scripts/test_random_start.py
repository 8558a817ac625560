"""A command that a resumed loop depends on draws the same numbers in each attempt, and nothing else draws them."""

import random
import shlex
import sys

import numpy
import pytest

from tests.rig import tools
from tests.rig.agent import run

DRAW = shlex.join([sys.executable, str(tools.CHECKOUT / "tests/workloads/draws.py")])


def attempts(folder, first, second=None, env=None, then=f"{DRAW} saves > /dev/null"):
    """The lines that each of two attempts prints. In the first, a loop `then` saves."""
    shell = f"if [ $REQUEUE_BRIDGE_ATTEMPT = 1 ]; then {first}; {then}; echo; exit 9; fi; {second or first}"
    options = ("--finish", "--stop-after=never", "--requeue-on-exit=9")
    done = run("bridge-agent", "rehearse", *options, "--", "bash", "-c", shell, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return [part.splitlines() for part in done.stdout.split("\n\n")]


def all_differ(*lines):
    numbers = " ".join(lines).split()
    return len(set(numbers)) == len(numbers) > 0


def test_attempts_agree_while_runs_ranks_and_repeats_do_not(tmp_path):
    commands = f"{DRAW} torch; {DRAW}; {DRAW}; SLURM_PROCID=1 {DRAW}; LOCAL_RANK=1 {DRAW}"
    first, second = attempts(tmp_path, commands)
    assert first == second
    another_run, _ = attempts(tmp_path, commands, "true")
    assert len(first) == 5 and all_differ(*first, *another_run)


@pytest.mark.parametrize(
    ("command", "repeats"),
    [
        (DRAW, [False]),
        (f"{DRAW} saves", [False]),
        (f"{DRAW} keeps", [True]),
        (f"{DRAW}; {DRAW} keeps; {DRAW}", [True, True, False]),
        (f"({DRAW} killed || true); {DRAW} --other keeps", [False, True]),
        (f"{DRAW} starts keeps", [True, True]),
    ],
    ids=["no loop", "no random state", "a random state", "before and after", "not completed", "its parent"],
)
def test_only_what_a_resumed_loop_may_depend_on_draws_the_same_again(tmp_path, command, repeats):
    first, second = attempts(tmp_path, command, then="true")
    assert [one == other for one, other in zip(first, second, strict=True)] == repeats
    assert all_differ(*{*first, *second})


def test_a_command_keeps_the_start_that_it_had_when_a_loop_first_saved(tmp_path):
    shell = f"n=$REQUEUE_BRIDGE_ATTEMPT; {DRAW}; ((n == 1)) || {DRAW} saves > /dev/null; ((n == 4)) || exit 9"
    options = ("--finish", "--stop-after=never", "--requeue-on-exit=9")
    first, *later = run(
        "bridge-agent", "rehearse", *options, "--", "bash", "-c", shell, cwd=tmp_path
    ).stdout.splitlines()
    assert len(later) == 3 and len({*later}) == 1 and all_differ(first, later[0])


def test_commands_at_the_same_time_do_not_share_a_start(tmp_path):
    first, second = attempts(tmp_path, f"for n in 1 2 3 4 5 6; do {DRAW} > $n & done; wait; cat [1-6]")
    assert sorted(first) == sorted(second) and all_differ(*first)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("--out runs/2026-12-01/10-00-00", "--out runs/2026-12-02/11-30-00"),
        ("--max-epochs 3 batch_size=2", "--max-epochs 5 batch_size=4"),
        ("keeps killed --name first", "keeps killed --name second || true"),
    ],
)
def test_a_new_name_or_limit_keeps_the_start(tmp_path, before, after):
    first, second = attempts(tmp_path, f"{DRAW} {before}", f"{DRAW} {after}")
    assert first == second != []


def test_a_skipped_command_does_not_hand_its_start_to_the_next(tmp_path):
    first, second = attempts(tmp_path, f"{DRAW} --member 0; {DRAW} --member 1", f"{DRAW} --member 1; {DRAW} --member 2")
    assert second[0] == first[1] and all_differ(*first, second[1])


def test_a_scripts_own_seed_wins(tmp_path):
    [first], _ = attempts(tmp_path, f"{DRAW} seeded")
    assert first == f"{random.Random(1).random()} {numpy.random.RandomState(1).rand()}"


def test_forked_workers_stay_independent(tmp_path):
    first, _ = attempts(tmp_path, f"{DRAW} forks")
    assert len(first) == 5 and all_differ(*first)


def test_a_job_submitted_from_inside_is_not_seeded(tmp_path):
    first, second = attempts(tmp_path, f"SLURM_JOB_ID=77 {DRAW}")
    assert all_differ(*first, *second)


def test_sets_keep_their_order_unless_the_user_chooses(tmp_path):
    command = f'{sys.executable} -c \'import os; print(hash("word"), os.environ["PYTHONHASHSEED"])\''
    first, second = attempts(tmp_path, command)
    assert first == second
    assert attempts(tmp_path, command, env={"PYTHONHASHSEED": "5"})[0][0].endswith(" 5")


def test_the_sitecustomize_that_the_bundle_hides_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'ran'")
    code = "import sitecustomize, random; print(sitecustomize.MINE, random.random())"
    command = f"PYTHONPATH=$PYTHONPATH:$PWD {sys.executable} -c '{code}'"
    first, second = attempts(tmp_path, command)
    assert first == second and first[0].startswith("ran ")


def test_a_folder_that_cannot_be_written_breaks_nothing(tmp_path):
    first, second = attempts(tmp_path, f"REQUEUE_BRIDGE_RUN_FOLDER=/proc/none {DRAW} 2>&1")
    assert len(first) == 1 and all_differ(*first, *second)


def test_after_a_finished_fit_come_new_numbers_until_a_later_loop_depends_on_them(tmp_path):
    options = ("--finish", "--stop-after=never", "--requeue-on-exit=9")
    script = tools.CHECKOUT / "tests/workloads/samples_after_a_fit.py"
    done = run("bridge-agent", "rehearse", *options, "--", sys.executable, script, cwd=tmp_path)
    first, second, third = done.stdout.splitlines()
    assert all_differ(first, second) and second == third and done.stderr.count("not trained again") == 2, done.stderr
