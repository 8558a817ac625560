"""The examples of other frameworks and launchers, stopped once and run to their end."""

import json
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
    "hugging face": (sys.executable, EXAMPLES / "hf_trainer.py", 80),
}


def rehearse(folder, *command, env=None, stop="0.5s"):
    options = (f"--stop-after={stop}", "--finish")
    done = run(*OFFLINE, "bridge-agent", "rehearse", *options, "--", *command, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    assert [record["outcome"] for record in records(folder, "end")] == ["requeued", "finished"], done.stderr
    return done


@pytest.mark.parametrize("name", COMMANDS)
def test_it_ends_with_the_weights_of_an_undisturbed_run(tmp_path, name):
    tools.installed(tools.EXTRAS)
    env = WITH_EXTRAS if name == "hugging face" else None
    expected = re.search("finished at step 80.*", run(*OFFLINE, *COMMANDS[name], cwd=tmp_path, env=env).stdout)[0]
    assert expected in rehearse(tmp_path, *COMMANDS[name], env=env).stdout


def test_the_callback_adds_itself_behind_wrappers(tmp_path):
    """One inside the other: each would lose what it loses alone."""
    conda = ("micromamba", "run", "--prefix", tools.installed(tools.PYTHON_39))
    uv = (tools.VENV / "bin/uv", "run", "--no-project", "--offline", "--python", sys.executable)
    script = (*TORCHRUN[:-1], "--nproc-per-node=1", EXAMPLES / "train.py", "--steps=80")
    done = rehearse(tmp_path, "bash", "-c", '"$@"; exit', "-", *conda, *uv, *script)
    assert re.search(r"resumed at step [1-9].*, exactly", done.stderr)


def test_mlflow_and_wandb_continue_the_same_run(tmp_path):
    env = {**WITH_EXTRAS, "MLFLOW_ALLOW_FILE_STORE": "true", "HOME": str(tmp_path)}
    done = rehearse(tmp_path, sys.executable, tools.CHECKOUT / "tests/workloads/trackers.py", env=env, stop="never")
    assert [sorted(steps) for steps in json.loads(re.search(r"^\[\[.*", done.stdout, re.M)[0])] == [list(range(10))]
    [run_id] = {record["run"] for record in records(tmp_path, "start")}
    assert [path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")] == [f"run-{run_id}.wandb"] * 2
