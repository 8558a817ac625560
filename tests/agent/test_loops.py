"""What the agent's books say of loops: which are still there, and how far apart their safe points are."""

import contextlib
import itertools
import signal
import sys
from unittest import mock

import pytest

from bridge_client import Bridge, BridgeError
from bridge_client._ranks import stop_coordinator
from bridge_client._transport import calls
from host_agent.core import timing
from tests.rig.agent import run

CRASHES = {"raises": "1 / 0", "exits": "os._exit(1)", "is killed": "os.kill(os.getpid(), 9)"}


def crash(agent, how, before="pass"):
    code = f"import os, time, bridge_client\nwith bridge_client.Bridge('first') as bridge:\n {before}\n {CRASHES[how]}"
    assert run(sys.executable, "-c", code, env=agent.environ).returncode in (1, -9)


@pytest.mark.parametrize("how", CRASHES)
def test_a_run_finishes_although_an_earlier_loop_crashed(agent, how):
    crash(agent, how)
    with Bridge("second"):
        pass
    agent.warn()
    assert (agent.finish(), agent.records("end")[0]["outcome"]) == (0, "finished")


def test_so_it_does_after_an_exception_that_the_script_caught(agent):
    with contextlib.suppress(KeyError), Bridge():
        raise KeyError("pruned")
    agent.warn()
    assert agent.finish() == 0


@pytest.mark.parametrize("how", CRASHES)
def test_a_loop_that_crashes_once_a_stop_is_due_has_not_finished(agent, how):
    agent.warn()
    crash(agent, how)
    assert (agent.finish(), agent.records("end")[0]["outcome"]) == (124, "unfinished")


@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: 1 / 0", "lambda *_: sys.exit(0)"])
def test_a_loop_that_dies_of_the_warning_before_the_agent_hears_it_has_not_finished(agent, handler):
    code = f"""if True:
        import signal, sys, bridge_client
        with bridge_client.Bridge():
            signal.signal(signal.SIGUSR1, {handler})
            signal.raise_signal(signal.SIGUSR1)
    """
    run(sys.executable, "-c", code, env=agent.environ)
    agent.warn()
    assert (agent.finish(), agent.records("end")[0]["outcome"]) == (124, "unfinished")


def test_a_crashed_loop_does_not_hold_back_the_exit_grace(start_agent):
    agent = start_agent("--exit-grace=0.1s")
    crash(agent, "is killed")
    agent.call()
    agent.wait_for("outstayed --exit-grace", timeout=30)


def test_a_loop_lives_on_when_its_forked_child_ends(agent):
    agent.warn()
    code = """if True:
        import os, sys, bridge_client
        with bridge_client.Bridge() as bridge:
            os.waitpid(os.fork() or os._exit(0), 0)
            os.system("bridge-requeue due")
    """
    run(sys.executable, "-c", code, env=agent.environ, check=True)
    assert agent.finish() == 0


def test_a_bridge_that_could_not_open_does_not_then_offer_a_start_from_zero(agent):
    bridge = Bridge(dirpath="/proc/nowhere")
    for _ in range(2):
        with pytest.raises(BridgeError, match="checkpoints cannot be kept"):
            bridge.resume_checkpoint()


def learned(agent, waits):
    """What the agent takes for the wait between safe points, after a loop that had these. Its clock is ours."""
    times = itertools.accumulate([0, 1, *(wait + at / 1e6 for at, wait in enumerate(waits))])
    with Bridge() as bridge:
        bridge.resume_checkpoint()
        for now in times:
            with mock.patch.object(stop_coordinator, "clock", return_value=now):
                assert not bridge.stop_requested()
    agent.next_attempt(99)
    return agent.records("decision")[-1]["wait_seconds"]


@pytest.mark.parametrize(
    ("waits", "expected"),
    [
        ([30, 30, 5000, 30, 30], 30),
        ([30, 5000, 30, 7000, 30], timing.DOUBTED_WAIT_SECONDS),
        ([1, 100, 1, 100, 1], 100),
        ([1, 900, 1, 900, 1, 900], 900),
        ([2000], 2000),
    ],
    ids=["one hang", "two hangs", "slow twice", "slow in each epoch", "the only step"],
)
def test_only_a_wait_that_recurs_is_learned(agent, waits, expected):
    assert learned(agent, waits) == pytest.approx(expected, abs=0.01)


def test_a_hang_that_never_ends_is_not_learned(agent):
    with Bridge() as bridge:
        bridge.resume_checkpoint()
        for now in (0, 1, 3):
            with mock.patch.object(stop_coordinator, "clock", return_value=now):
                bridge.stop_requested()
        with mock.patch.object(stop_coordinator, "clock", return_value=5000):
            signal.raise_signal(signal.SIGUSR1)
            agent.wait_for("stop due")
    agent.next_attempt(99)
    assert agent.records("decision")[0]["wait_seconds"] == 2


@pytest.mark.parametrize("wait", [float("nan"), -1.0, 1e9])
def test_a_wait_that_cannot_be_is_refused(agent, wait):
    with pytest.raises(BridgeError, match="give seconds from 0"):
        calls.get_status(waits=[1.0, wait])
