"""The examples of other frameworks and launchers, stopped once and run to their end."""

import re
import sys

import pytest

from tests.rig import tools
from tests.rig.agent import OFFLINE, TORCHRUN, records, run

EXAMPLES = tools.CHECKOUT / "examples"
WITH_EXTRAS = {"PYTHONPATH": str(tools.EXTRAS), "HF_HUB_OFFLINE": "1"}
COMMANDS = {
    "ddp": (*TORCHRUN, EXAMPLES / "ddp.py", 80),
    "fabric": (sys.executable, EXAMPLES / "fabric_loop.py", 80),
    "loop": (sys.executable, EXAMPLES / "loop.py", 80),
}


def rehearse(folder, *command, env=None, stop="0.5s"):
    options = (f"--stop-after={stop}", "--finish")
    done = run(*OFFLINE, "bridge-agent", "rehearse", *options, "--", *command, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    assert [record["outcome"] for record in records(folder, "end")] == ["requeued", "finished"], done.stderr
    return done


@pytest.mark.parametrize("name", COMMANDS)
def test_it_ends_with_the_weights_of_an_undisturbed_run(tmp_path, name):
    expected = re.search("finished at step 80.*", run(*OFFLINE, *COMMANDS[name], cwd=tmp_path).stdout)[0]
    assert expected in rehearse(tmp_path, *COMMANDS[name]).stdout
    assert [(one["step"], one.get("final")) for one in records(tmp_path, "checkpoint")][-1] == (80, True)


def test_a_loop_that_fetches_ahead_ends_as_it_did_before_it_was_changed(tmp_path):
    """As in nanoGPT, each batch was fetched during the one before, and evaluation draws from the same generator."""
    before = (example := EXAMPLES / "prefetch.py").read_text()
    fetch = "inputs, targets = get_batch()\n"
    for new, old in {
        f"        {fetch}        if step % 10": "        if step % 10",
        "if part + 1 < PARTS:": "if True:",
        "    bridge.keep_random_state()\n": f"    {fetch}",
    }.items():
        assert before.count(new) == 1
        before = before.replace(new, old)
    expected = run(sys.executable, "-c", before, 80, check=True).stdout
    assert len(expected.splitlines()) == 9
    assert rehearse(tmp_path, sys.executable, example, 80).stdout == expected


def test_the_callback_adds_itself_behind_wrappers(tmp_path):
    """One inside the other: each would lose what it loses alone."""
    conda = ("micromamba", "run", "--prefix", tools.installed(tools.PYTHON_39))
    uv = (tools.VENV / "bin/uv", "run", "--no-project", "--offline", "--python", sys.executable)
    script = (*TORCHRUN[:-1], "--nproc-per-node=1", EXAMPLES / "train.py", "--steps=80")
    done = rehearse(tmp_path, "bash", "-c", '"$@"; exit', "-", *conda, *uv, *script)
    assert re.search(r"resumed at step [1-9].*, exactly", done.stderr)
