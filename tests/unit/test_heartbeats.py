"""What the agent reads from a loop's heartbeat, which another process keeps."""

import contextlib
import subprocess
import sys

import pytest

from bridge_client._protocol.work import Work
from host_agent.core.events import Beat, LoopGone
from host_agent.runtime.heartbeats import Heartbeats

LOOP = """
import sys
from bridge_client._health.heartbeat import Heartbeat
(heartbeat := Heartbeat()).share("a")
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""
OPEN = frozenset({"a"})


class Loop(subprocess.Popen):
    def do(self, code):
        print(code, file=self.stdin, flush=True)
        assert self.stdout.readline()
        return self

    def die(self):
        self.kill()
        self.wait()


@pytest.fixture
def start(tmp_path):
    env = {"REQUEUE_BRIDGE_SOCKET": str(tmp_path / "agent.sock")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as loops:
        yield lambda: loops.enter_context(Loop([sys.executable, "-c", LOOP], env=env, **pipes)).do("pass")


def test_each_beat_is_told_once(tmp_path, start):
    loop, heartbeats = start(), Heartbeats(tmp_path)
    assert list(heartbeats.beats(OPEN)) == [Beat("a", Work.STARTING, None)]
    loop.do("heartbeat.step_begins(6); heartbeat.step_begins(7)")
    assert [*heartbeats.beats(OPEN), *heartbeats.beats(OPEN)] == [Beat("a", Work.STEP, 7)]
    assert heartbeats.gone("a") is None


@pytest.mark.parametrize("by_itself", [False, True])
def test_a_loop_that_has_closed_is_gone_while_its_process_lives(tmp_path, start, by_itself):
    start().do(f"heartbeat.close({by_itself}); heartbeat.step_begins(1)")
    assert Heartbeats(tmp_path).gone("a") == LoopGone("a", by_itself)


def test_a_rank_that_is_started_again_keeps_the_file_of_the_one_before(tmp_path, start):
    first, heartbeats = start(), Heartbeats(tmp_path)
    assert list(heartbeats.beats(OPEN))
    first.do("heartbeat.close(True)").die()
    second = start()
    assert not list(heartbeats.beats(frozenset()))
    assert list(heartbeats.beats(OPEN)) and heartbeats.gone("a") is None
    second.die()
    assert heartbeats.gone("a") == LoopGone("a", by_itself=False)
    assert not list(heartbeats.beats(frozenset())) and not list(tmp_path.iterdir())
