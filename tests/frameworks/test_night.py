"""Crashes and hangs of one of two Lightning ranks, under each launcher, and periodic saves of Hugging Face."""

import re
import sys

import pytest

from tests.rig import tools
from tests.rig.agent import OFFLINE, TORCHRUN, records, run
from tests.rig.night import FIT, Night, logged, results
from tests.rig.selection import full

TWO = {"DEVICES": "2"}
LAUNCHERS = {"lightning": FIT, "torchrun": (*TORCHRUN, FIT[1]), "spawn": (*FIT, "--strategy=ddp_spawn")}
STEPS = ("--steps=100", "--at=70", "--rank=1")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    done = run(*OFFLINE, *FIT, *STEPS, "--step-seconds=0", cwd=tmp_path_factory.mktemp("alone"), env=TWO, check=True)
    return results(done.stdout)


@pytest.mark.parametrize(
    ("launcher", "mishap", "text"),
    [
        full("lightning", "exception", "RuntimeError: the night's error"),
        ("lightning", "kill", "it was killed by SIGKILL|it died without a word"),
        full("lightning", "hang", r"it hung for \d\ds"),
        ("spawn", "exception", "RuntimeError: the night's error"),
        ("torchrun", "exception_and_hang_at_exit", "RuntimeError: the night's error"),
        full("torchrun", "segfault", "it was killed by SIGSEGV"),
        ("torchrun", "hang_with_the_gil", "it hung for .*"),
    ],
)
def test_the_second_rank_is_named_and_the_weights_are_the_same(tmp_path, expected, launcher, mishap, text):
    options = "--recover --save-every=0.5s" + " --hang-timeout=12s" * (mishap == "hang_with_the_gil")
    night = Night(tmp_path, options, *LAUNCHERS[launcher], mishap, *STEPS, before=logged(*OFFLINE), env=TWO)
    if launcher == "spawn":
        # Its ranks have random states of their own.
        alone = run(*OFFLINE, *LAUNCHERS[launcher], *STEPS, "--step-seconds=0", cwd=tmp_path, env=TWO, check=True)
        expected = results(alone.stdout)
    assert (night.status, night.results, night.launches) == (0, expected, 2), night.log
    [failure] = night.failures
    assert failure["rank"] == 1 and re.fullmatch(text, failure["text"]), night.log
    assert re.search(r"resumed at step [1-9].*, exactly", night.log)
    if mishap.startswith("hang"):
        assert re.search(rf"stack of rank 1 on .*\n(.*\n){{0,2}}.* in {mishap}\n", night.log), night.log
        assert re.search(r"stack of rank 0 on .*\n.*backward", night.log), night.log


@pytest.mark.parametrize(
    ("launcher", "mishap"), [("torchrun", "exit"), ("torchrun", "exit_at_once"), ("spawn", "exit")]
)
def test_one_ranks_deliberate_exit_gives_the_status(tmp_path, launcher, mishap):
    night = Night(tmp_path, "--recover", *LAUNCHERS[launcher], mishap, "--rank=1", before=logged(*OFFLINE), env=TWO)
    assert (night.status, night.launches) == (3, 1), night.log


def test_ranks_with_quick_steps_agree_on_periodic_saves(tmp_path):
    command = (*FIT, "--steps=4000", "--step-seconds=0")
    alone = results(run(*OFFLINE, *command, cwd=tmp_path, env=TWO, check=True).stdout)
    night = Night(tmp_path, "--save-every=0.1s", *command, before=OFFLINE, env=TWO)
    assert (night.status, night.results) == (0, alone), night.log
    assert night.log.count("periodic save at step") >= 2 and "warning: a periodic" not in night.log


@pytest.mark.parametrize("crash_at", [full(0), 31], ids=["undisturbed", "crashed"])
def test_hugging_faces_periodic_saves_change_nothing_and_resume_exactly(tmp_path, crash_at):
    env = {"PYTHONPATH": str(tools.installed(tools.EXTRAS)), "HF_HUB_OFFLINE": "1"}
    command = (sys.executable, tools.CHECKOUT / "tests/workloads/night_hf.py", "exception", "--steps=40")
    (alone := tmp_path / "alone").mkdir()
    expected = results(run(*command, "--at=0", "--rank=1", cwd=alone, env=env, check=True).stdout)
    where = (f"--at={crash_at}", f"--rank={int(not crash_at)}", "--step-seconds=0.2")
    night = Night(tmp_path, "--recover --save-every=0.1s", *command, *where, env=env)
    assert (night.status, night.results, night.launches) == (0, expected, 1 + bool(crash_at)), night.log
    assert night.log.count("periodic save at step") >= 3
    if crash_at:
        ledger = [one for one in records(tmp_path) if one["type"] in ("checkpoint", "failure")]
        newest = ledger[[one["type"] for one in ledger].index("failure") - 1]
        assert f"training from {newest['step']}\n" in night.out and ".requeue-bridge" in newest["path"]


@pytest.mark.parametrize("mishap", ["exception", "kill"])
def test_a_search_finishes_after_a_crash_in_a_fit_that_has_no_checkpoint(tmp_path, mishap):
    night = Night(
        tmp_path, "--recover", sys.executable, tools.CHECKOUT / "tests/workloads/night_search.py", mishap, "--at=4"
    )
    assert (night.status, night.launches) == (0, 2), night.log
    assert records(tmp_path, "relaunch")[0]["cut_off"].startswith("fit-")


@pytest.mark.full
@pytest.mark.parametrize("work", ["wait_for_a_subprocess", "wait_for_a_slow_thread", "work_with_the_gil"])
def test_ranks_may_wait_for_minutes_for_one_that_is_only_slow(tmp_path, work):
    script = tools.CHECKOUT / "tests/workloads/night_ranks.py"
    night = Night(tmp_path, "--recover", *TORCHRUN, script, work, "--at=20", before=OFFLINE)
    assert (night.status, night.results, night.launches) == (0, {"870"}, 1) and "a hang" not in night.log, night.log
