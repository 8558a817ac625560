"""A run goes on from an earlier checkpoint than its newest: by itself, or because its owner says so."""

import json
import sys
from pathlib import Path

import pytest

from bridge_client import Bridge
from tests.agent.test_bridge import save
from tests.rig.agent import run
from tests.rig.night import Night

# It cannot load the checkpoints of the steps in $POISONED, and crashes once after its second save.
LOOP = """
import os, pathlib, bridge_client
with bridge_client.Bridge() as bridge:
    step = found.step if (found := bridge.resume_checkpoint()) else 0
    print("from", step, flush=True)
    assert str(step) not in os.environ["POISONED"]
    for step in range(step + 1, 7):
        bridge.stop_requested()
        if step == 6 and os.environ["REQUEUE_BRIDGE_LAUNCH"] == "1":
            raise RuntimeError("once")
        if step % 2 == 0:
            bridge.save_checkpoint(lambda path: pathlib.Path(path).write_text("whole"), step)
"""


@pytest.mark.parametrize(("poisoned", "status"), [("4", 0), ("24", 1)])
def test_launches_that_keep_failing_from_the_newest_try_the_one_before(tmp_path, poisoned, status):
    night = Night(tmp_path, "--recover --run-id=it", "env", f"POISONED={poisoned}", sys.executable, "-c", LOOP)
    assert (night.status, night.out.split()[1::2]) == (status, ["0", "4", "4", "2"]), night.log
    assert "no launch gets past its first step from" in night.log
    # The fault may be the script's, so the newest is not lost.
    assert list(tmp_path.rglob("attempt-0001-step-00000004.ckpt"))
    assert not status or "step-00000004.ckpt; to go on" in night.log


def test_its_owner_lists_the_checkpoints_and_goes_back_and_forth(start_agent):
    def tell(*words):
        return run("bridge-agent", *words)

    def resumed(attempt, *saves):
        (agent := start_agent("--run-id=it")).attempt = attempt
        with agent.join() and Bridge(keep=4) as bridge:
            step = getattr(bridge.resume_checkpoint(), "step", None)
            paths = [save(bridge, one) for one in saves]
        agent.finish(1)
        return step, paths

    _, (first, damaged, _, _) = resumed(1, 10, 20, 30, 40)
    damaged.write_text("step 99")
    listed = json.loads(tell("checkpoints", "it", "--json").stdout)
    assert [(one["step"], one["size"], one["sound"]) for one in listed] == [(n, 7, n != 20) for n in (10, 20, 30, 40)]
    for wanted, cause in (("20", "it has changed"), ("25", "no checkpoint with the step"), ("x", "or the path x")):
        assert cause in (refused := tell("resume", "it", "--from", wanted)).stderr and refused.returncode == 1
    # No Slurm knows a rehearsal, so it is submitted by hand.
    assert f"goes back to {first}" in tell("resume", "it", "--from", Path(first).relative_to(Path.cwd())).stderr
    assert resumed(2, 11, 12, 13, 14, 15)[0] == 10 and resumed(3)[0] == 15
    assert "sound, gone back from" in tell("checkpoints", "it").stdout
    tell("resume", "it", "--from", " 40")
    assert resumed(4)[0] == 40
