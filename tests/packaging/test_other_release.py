"""A Python that has another release installed runs the agent's own client, or fails and says what to do."""

import re
import sys

import pytest

from tests.packaging.releases import RELEASES, release
from tests.rig import tools
from tests.rig.agent import BIN, records, run

REMEDY = "is not of the agent's release; uninstall it there, or install the same release"
WALK = (sys.executable, tools.CHECKOUT / "examples/loop.py", 80)
TRAIN = (sys.executable, tools.CHECKOUT / "examples/train.py", "--steps=5")


def rehearse(folder, name, options, *command):
    """The command finds that release's packages and programs before all that the agent brings."""
    wrapper = ("sh", "-c", 'PYTHONPATH="$0:$PYTHONPATH" PATH="$0/bin:$PATH" exec "$@"', release(name) / "site")
    return run("bridge-agent", "rehearse", "--finish", *options.split(), "--", *wrapper, *command, cwd=folder)


def test_a_loop_gets_the_bundled_client(tmp_path):
    done = rehearse(tmp_path, "40f545f", "--stop-after=0.1s", *WALK)
    assert done.returncode == 0 and re.search("starting at step [1-9]", done.stdout), done.stderr


def test_so_does_lightning_through_the_entry_point_of_that_release(tmp_path):
    done = rehearse(tmp_path, "e7cf3b6", "--stop-after=never", *TRAIN)
    assert done.returncode == 0 and "final checkpoint at step 5" in done.stderr, done.stderr


@pytest.mark.parametrize("name", RELEASES)
def test_its_client_command_gets_the_bundled_client_and_its_agent_command_does_not(tmp_path, name):
    script = "export PYTHONVERBOSE=1; bridge-requeue status 2> client; bridge-agent history 2> agent"
    done = rehearse(tmp_path, name, "--stop-after=never", "sh", "-ec", script)
    assert done.returncode == 0, done.stderr
    client, agent = (
        set(re.findall(r"# code object from '?(/\S*)/bridge_client/", (tmp_path / log).read_text()))
        for log in ("client", "agent")
    )
    assert client == set(map(str, tmp_path.glob(".requeue-bridge/kits/*/python")))
    assert agent == {str(release(name) / "site")}


@pytest.mark.parametrize("name", RELEASES)
@pytest.mark.parametrize("workload", ["loop", "lightning"])
def test_without_the_bundle_its_loop_is_refused_before_it_trains(tmp_path, name, workload):
    command = TRAIN if workload == "lightning" else (WALK[0], release(name) / "source/examples/loop.py", 80)
    done = rehearse(tmp_path, name, "--stop-after=never --no-hooks --recover", *command)
    assert (done.returncode, done.stdout) == (1, "") and REMEDY in done.stderr, done.stderr
    assert [record["outcome"] for record in records(tmp_path, "end")] == ["failed"]
    assert not records(tmp_path, "relaunch")


def test_this_client_refuses_the_agent_of_a_release(tmp_path):
    """As in a job that was running while its venv was upgraded."""
    site = release("40f545f") / "site"
    words = ("rehearse", "--stop-after=never", "--", "env", f"PYTHONPATH={tools.CHECKOUT}", *WALK)
    done = run(BIN / "python", site / "bin/bridge-agent", *words, cwd=tmp_path, env={"PYTHONPATH": str(site)})
    assert (done.returncode, done.stdout) == (1, "") and REMEDY in done.stderr, done.stderr
