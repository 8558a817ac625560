"""A status of 0 is believed only where the work was done."""

import sys

import pytest

from tests.rig.agent import records, run

LOOP = """
import os, signal, sys
from pathlib import Path
from bridge_client import Bridge, Interrupted
FIRST = os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1"

def train(stage=None, at_step_3=lambda: None, goes_on=lambda: True):
    with Bridge(stage) as bridge:
        found = bridge.resume_checkpoint()
        for step in range(found.step if found else 0, 6):
            if not goes_on():
                return
            if bridge.stop_requested():
                bridge.request_requeue(bridge.save_checkpoint(lambda path: Path(path).write_text("."), step), step)
                raise Interrupted
            print("step", step, flush=True)
            if step == 3 and FIRST:
                at_step_3()

def warn():
    signal.raise_signal(signal.SIGUSR1)
"""


def job(folder, code, script="$TRAIN"):
    (folder / "train.py").write_text(LOOP + code)
    (folder / "job.sh").write_text(script.replace("$TRAIN", f"{sys.executable} train.py"))
    done = run("bridge-agent", "rehearse", "--stop-after=never", "--finish", "--", "bash", "job.sh", cwd=folder)
    done.outcomes = [record["outcome"] for record in records(folder, "end")]
    return done


CRASHES = {
    "train(at_step_3=lambda: 1 / 0)": "raised ZeroDivisionError: division by zero",
    "train(at_step_3=lambda: os.kill(os.getpid(), 9))": "was killed in its loop",
    "train(at_step_3=lambda: sys.exit(3))": "exited with status 3",
    "try: train(at_step_3=lambda: 1 / 0)\nexcept Exception: sys.exit(1)": "raised ZeroDivisionError",
    "try: train(at_step_3=lambda: 1 / 0)\nexcept Exception: exit(2)": "exited with status 2",
    "Bridge(); quit(4)": "exited with status 4",
    "import multiprocessing as m\n(p := m.Process(target=train, args=(None, lambda: 1 / 0))).start()\n"
    "p.join(); assert not p.exitcode": "raised AssertionError",
}


@pytest.mark.parametrize("script", ["set -e; $TRAIN 2>&1 | tee log", "$TRAIN\necho done", "$TRAIN &\nwait"])
@pytest.mark.parametrize("code", CRASHES)
def test_a_crash_that_the_script_hides_is_a_failure(tmp_path, code, script):
    done = job(tmp_path, code, script)
    assert (done.returncode, done.outcomes) == (1, ["failed"]), done.stderr
    assert f"failed: a training process {CRASHES[code]}" in done.stderr


def test_so_is_a_kill_while_a_thread_trains(tmp_path):
    code = "import threading as t\n(one := t.Thread(target=train, args=(None, os.abort))).start(); one.join()"
    assert job(tmp_path, code, "$TRAIN | cat").outcomes == ["failed"]


def test_so_is_one_after_the_loop(tmp_path):
    assert job(tmp_path, "train(); 1 / 0", "$TRAIN | cat").outcomes == ["failed"]


@pytest.mark.parametrize(
    "script",
    [
        "$TRAIN a\n$TRAIN b",
        "set -e; $TRAIN a &\nwait\n$TRAIN b",
        "set -e; for x in a b; do $TRAIN $x && echo trained; done",
        "set -e; for x in 1 2; do $TRAIN a && break; done; echo done",
    ],
)
def test_so_is_one_that_a_later_program_does_not_mend(tmp_path, script):
    code = "train(sys.argv[1], lambda: sys.argv[1] == 'a' and 1 / 0)"
    assert job(tmp_path, code, script).outcomes == ["failed"]


def test_a_script_that_leaves_its_training_running_has_not_finished(tmp_path):
    code = "train(at_step_3=lambda: (Path('begun').touch(), signal.pause()))"
    done = job(tmp_path, code, "$TRAIN &\nuntil [ -e begun ]; do sleep 0.05; done")
    assert done.outcomes == ["failed"] and "still in its loop" in done.stderr


@pytest.mark.parametrize(
    ("code", "script"),
    [
        ("try: train(at_step_3=lambda: 1 / 0)\nexcept ZeroDivisionError: pass", "$TRAIN | cat"),
        ("try: train(at_step_3=lambda: signal.raise_signal(2))\nexcept KeyboardInterrupt: pass", "$TRAIN | cat"),
        ("import threading as t; t.Thread(target=train, args=(None, lambda: 1 / 0)).start()", "$TRAIN | cat"),
        ("train(at_step_3=lambda: sys.exit(0))", "$TRAIN | cat"),
        ("Bridge().resume_checkpoint()", "$TRAIN | cat"),
        ("train(); os._exit(0)", "$TRAIN | cat"),
        ("train(sys.argv[1], lambda: sys.argv[1] == 'a' and 1 / 0)", "set -e; $TRAIN a || $TRAIN b"),
        (
            "train(None, lambda: os.path.exists('x') or os.mkdir('x') or 1 / 0)",
            "for x in 1 2; do $TRAIN && break; done",
        ),
        ("train(); sys.exit(3)", "set -e; $TRAIN || echo 'as expected'"),
    ],
)
def test_what_a_script_has_dealt_with_is_no_failure(tmp_path, code, script):
    done = job(tmp_path, code, script)
    assert (done.returncode, done.outcomes) == (0, ["finished"]), done.stderr


def test_a_stage_that_nothing_takes_up_is_not_finished(tmp_path):
    done = job(tmp_path, "train(at_step_3=warn)", "[ $REQUEUE_BRIDGE_ATTEMPT = 1 ] && $TRAIN\necho done")
    assert (done.returncode, done.outcomes) == (124, ["requeued", "unfinished"]), done.stderr
    assert "stopped in stage main, and nothing took that up" in done.stderr


def test_a_search_may_drop_the_trial_that_was_cut_off(tmp_path):
    done = job(tmp_path, "train('trial-1', warn) if FIRST else train('trial-2')")
    assert done.outcomes == ["requeued", "finished"] and "stage trial-1 was stopped and never finished" in done.stderr


def test_the_next_stage_does_not_stand_in_for_one_that_was_skipped(tmp_path):
    done = job(tmp_path, "FIRST and train('pretrain', warn); train('tune')")
    assert done.outcomes == ["requeued", "unfinished"] and "stopped in stage pretrain" in done.stderr


@pytest.mark.parametrize("first", ["Bridge('a').resume_checkpoint()", "train('a', sys.exit)"])
def test_a_stage_whose_process_left_in_peace_may_be_skipped(tmp_path, first):
    code = f"train('b', warn) if sys.argv[1:] else {first}"
    done = job(tmp_path, code, "set -e; [ $REQUEUE_BRIDGE_ATTEMPT = 2 ] || $TRAIN\n$TRAIN b")
    assert done.outcomes == ["requeued", "finished"] and "never finished" not in done.stderr


@pytest.mark.parametrize("leave", ["sys.exit(0)", "exit()", "sys.exit(1)"])
def test_a_handler_that_exits_gives_way_to_the_save(tmp_path, leave):
    code = f"signal.signal(signal.SIGUSR1, lambda *_: (print('mine'), {leave}))\ntrain(at_step_3=warn)"
    done = job(tmp_path, code)
    assert done.outcomes == ["requeued", "finished"], done.stderr
    assert done.stdout.split("\n") == ["step 0", "step 1", "step 2", "step 3", "mine", "step 4", "step 5", ""]


@pytest.mark.parametrize(
    "code",
    [
        "signal.signal(signal.SIGUSR1, lambda *_: os._exit(0)); train(at_step_3=warn)",
        "signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)\ntry: train(at_step_3=warn)\nexcept Exception: pass",
        "got = []; signal.signal(signal.SIGUSR1, lambda *_: got.append(1)); train(None, warn, lambda: not got)",
        "train(at_step_3=lambda: (signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0)), warn()))",
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0)); train('a'); warn(); train('b')",
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0)); Bridge(); warn(); train()",
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0)); warn(); train()",
    ],
)
def test_a_handler_that_ends_the_work_in_another_way_has_not_finished_it(tmp_path, code):
    done = job(tmp_path, code)
    assert (done.returncode, done.outcomes) == (124, ["unfinished"]), done.stderr
