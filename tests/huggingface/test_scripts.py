"""Whole scripts under the real agent, where the kit brings the client."""

import os
import re
import shutil
import sys

import pytest

from tests.rig import hugging_face, tools
from tests.rig.agent import OFFLINE, TORCHRUN, records, run
from tests.rig.night import Night, results

EXAMPLE = (tools.CHECKOUT / "examples/hf_trainer.py", 14)
RANKS = tools.CHECKOUT / "tests/workloads/trainers.py"
EXPLICIT = tools.CHECKOUT / "tests/workloads/explicit_callback.py"
ACCELERATE = (sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch", "--multi_gpu", "--num_processes=2")
# The last commit whose callback worked alone.
RELEASE = "3fea81604f86684932c73d1928417b1f2c924598"


@pytest.fixture(autouse=True)
def room(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def rehearse(folder, *words, env):
    done = run("bridge-agent", "rehearse", *words, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return done


def test_the_example_needs_only_the_kit_and_ends_as_if_undisturbed(tmp_path):
    env = hugging_face.environ()
    expected = run(sys.executable, *EXAMPLE, cwd=tmp_path, env=env, check=True).stdout.splitlines()[-1]
    # As in an image: the packages are there, but not the `.pth` file through which the venv has the client.
    [packages] = tools.VENV.glob("lib/python*/site-packages")
    env["PYTHONPATH"] += f":{packages}"
    bare = ("env", "PYTHONPATH=" + env["PYTHONPATH"], tools.VENV / "bin/python", "-S", "-c", "import bridge_client")
    assert "No module named 'bridge_client'" in run(*bare, cwd=tmp_path).stderr
    python = os.path.realpath(sys.executable)
    done = rehearse(
        tmp_path, "--stop-after=0.1s", "--finish", "--compare", "--compare-steps=2", "--", python, *EXAMPLE, env=env
    )
    assert expected.startswith("finished at step 14") and expected in done.stdout
    assert re.search(r"resumed at step [1-9].*, exactly", done.stderr)
    assert "batches, losses and weights agree for 2 steps" in done.stderr


def test_two_ranks_under_each_launcher(tmp_path):
    env, folders = hugging_face.environ(), [tmp_path / name for name in ("alone", "torchrun", "accelerate")]
    for folder in folders:
        folder.mkdir()
    expected = results(run(*OFFLINE, *TORCHRUN, RANKS, cwd=folders[0], env=env, check=True).stdout)
    for folder, launcher in zip(folders[1:], (TORCHRUN, ACCELERATE)):
        night = Night(folder, "", *launcher, RANKS, before=OFFLINE, env=env)
        assert (night.status, night.results, night.launches, len(expected)) == (0, expected, 2, 2), night.log
        assert re.search(r"resumed at step [1-9].*, exactly", night.log), night.log


WHAT_IS_LOADED = """
import sys
def ours():
    return sorted(name for name in sys.modules if name.startswith("bridge_client"))
import random
before = ours()
from transformers import Trainer
print(before, hasattr(Trainer.train, "__wrapped__"), "bridge_client.huggingface.fit" in ours())
"""


@pytest.mark.parametrize(("switch", "said"), [("on", "[] True False"), ("off", "[] False False")])
def test_nothing_is_loaded_before_the_trainer_and_importing_it_makes_no_client(tmp_path, switch, said):
    env = {**hugging_face.environ(), "REQUEUE_BRIDGE_CALLBACK": switch}
    done = rehearse(tmp_path, "--stop-after=never", "--", sys.executable, "-c", WHAT_IS_LOADED, env=env)
    assert done.stdout.strip() == said and records(tmp_path, "start") and not records(tmp_path, "client")


def test_a_run_that_the_released_callback_began_resumes(tmp_path):
    git = ("git", "-C", tools.CHECKOUT)
    tools.need(run(*git, "cat-file", "-e", RELEASE).returncode == 0, f"this clone lacks {RELEASE}: fetch all history")
    tools.call(*git, "archive", "--prefix=old/", f"--output={tmp_path}/old.tar", RELEASE, "bridge_client")
    tools.call("tar", "-xf", "old.tar", cwd=tmp_path)
    night = Night(tmp_path, "", sys.executable, EXPLICIT, env=hugging_face.environ())
    assert (night.status, night.launches, night.out.count("result"), len(night.results)) == (0, 2, 2, 1), night.log
    assert "resumed at step 2 from " + str(tmp_path / "output/checkpoint-2") in night.log
    # The kit's hook has met that client in the first attempt.
    assert night.log.count("if this Python has an older requeue-bridge") == 1
