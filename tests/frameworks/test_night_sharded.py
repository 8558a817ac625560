"""Periodic saves of a model in shards, on two CPU ranks."""

import functools
import re
import sys
import tempfile

import pytest

from tests.rig import tools
from tests.rig.agent import OFFLINE, run
from tests.rig.night import Night, results
from tests.rig.selection import full

SCRIPT = (sys.executable, tools.CHECKOUT / "tests/workloads/night_sharded.py", "--steps=50")
OPTIONS = "--recover --save-every=0.1s"


def environ():
    return {"PYTHONPATH": str(tools.installed(tools.DEEPSPEED))}


@functools.cache
def expected(strategy):
    with tempfile.TemporaryDirectory() as folder:
        command = (*OFFLINE, *SCRIPT, f"--strategy={strategy}", "--step-seconds=0")
        return results(run(*command, cwd=folder, env=environ(), check=True).stdout)


def night_of(folder, strategy, *mishap):
    command = (*SCRIPT, f"--strategy={strategy}", "--step-seconds=0.25", *mishap)
    return Night(folder, OPTIONS, *command, before=OFFLINE, env=environ())


@pytest.mark.parametrize("strategy", [full("fsdp1"), "fsdp2", full("zero2"), full("zero3")])
def test_after_a_crash_it_goes_on_from_a_periodic_save(tmp_path, strategy):
    night = night_of(tmp_path, strategy, "exception", "--at=40")
    assert (night.status, night.results, night.launches) == (0, expected(strategy), 2), night.log
    assert re.search(r"resumed at step [1-9]", night.log) and len(night.results) == 2


@pytest.mark.parametrize(("strategy", "rank"), [("fsdp2", 1), full("zero3", 0), full("zero2", 1)])
def test_a_save_that_fails_on_one_rank_is_a_warning(tmp_path, strategy, rank):
    night = night_of(tmp_path, strategy, "run_out_of_quota", f"--rank={rank}")
    assert (night.status, night.results, night.launches) == (0, expected(strategy), 1), night.log
    assert re.search("a periodic save failed, and training goes on.*space and quota", night.log), night.log
    assert re.search("training has finished, but.*space and quota", night.log), night.log
    assert not list(tmp_path.rglob(".partial-*"))
