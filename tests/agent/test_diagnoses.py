"""What goes wrong is called by its true cause."""

import json
import socket
import sys
from pathlib import Path

import pytest

from bridge_client import Bridge, BridgeError
from tests.agent.test_bridge import save
from tests.rig.agent import Agent, run
from tests.rig.night import Night
from tests.rig.wait import until

FULL = "No space left on device"


def on_a_full_disk(path):
    Path("/dev/full").write_text("weights")


@pytest.mark.parametrize("has_saved", [False, True])
def test_saves_that_fail_are_named_at_the_first_failure_and_at_the_end(start_agent, has_saved):
    agent = start_agent("--run-id=full", "--alert=cat >> alerts", "--max-stalled-attempts=1").join()
    for attempt in range(1 + has_saved):
        with Bridge() as bridge:
            if has_saved and not attempt:
                save(bridge, 1)
            with pytest.raises(BridgeError, match=FULL):
                bridge.save_checkpoint(on_a_full_disk, 2)
            until(lambda: FULL in run("bridge-agent", "status", "full").stdout.splitlines()[0])
            assert FULL in run("bridge-agent", "status").stdout
        agent.warn()
        agent.exit(1)
        if attempt < has_saved:
            agent.join()
    assert agent.wait() == 124
    alerts = [json.loads(line) for line in Path("alerts").read_text().splitlines()]
    assert [one["event"] for one in alerts] == ["cannot_save", "gave_up"] and all(FULL in one["why"] for one in alerts)
    assert "--time" not in agent.log.splitlines()[-1] and FULL in run("bridge-agent", "history", "full").stdout


def test_a_save_that_works_again_ends_the_warning(agent):
    with Bridge() as bridge:
        with pytest.raises(BridgeError):
            bridge.save_checkpoint(on_a_full_disk, 1)
        save(bridge, 2)
    assert json.loads(run("bridge-agent", "status", "--json").stdout)[0]["warning"] is None


def test_a_busy_port_is_waited_for_before_the_run_has_ever_trained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        code = f"import socket; socket.create_server({holder.getsockname()})"
        agent = Agent(tmp_path, "--recover", command=(sys.executable, "-c", code))
        until(lambda: agent.records("failure"), 60, lambda: agent.log)
    assert agent.wait() == 0 and "recovering: launch 2" in agent.log


@pytest.mark.parametrize("final", [False, True])
def test_a_crash_after_the_final_save_has_lost_no_training(tmp_path, final):
    code = f"""if True:
        import bridge_client
        with bridge_client.Bridge() as bridge:
            bridge.save_checkpoint(lambda path: open(path, "w").write("whole"), 1, final={final})
            raise RuntimeError("in the evaluation")
    """
    assert ("a shorter --save-every" in Night(tmp_path, "", sys.executable, "-c", code).log) is not final
