"""Whole scripts under the real agent, where the bundle brings the client."""

import os
import re
import shutil
import sys

import pytest

from tests.rig import hugging_face, tools
from tests.rig.agent import OFFLINE, TORCHRUN, records, run
from tests.rig.night import Night, results
from tests.rig.selection import full

EXAMPLE = (tools.CHECKOUT / "examples/hf_trainer.py", 14)
RANKS = tools.CHECKOUT / "tests/workloads/trainers.py"
ACCELERATE = (sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch", "--multi_gpu", "--num_processes=2")


@pytest.fixture(autouse=True)
def room(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def rehearse(folder, *words, env):
    done = run("bridge-agent", "rehearse", *words, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return done


def test_the_example_needs_only_the_bundle_and_ends_as_if_undisturbed(tmp_path):
    env = hugging_face.environ()
    expected = run(sys.executable, *EXAMPLE, cwd=tmp_path, env=env, check=True).stdout.splitlines()[-1]
    # As in an image: the packages are there, but not the `.pth` file through which the venv has the client.
    [packages] = tools.VENV.glob("lib/python*/site-packages")
    env["PYTHONPATH"] += f":{packages}"
    bare = ("env", "PYTHONPATH=" + env["PYTHONPATH"], tools.VENV / "bin/python", "-S", "-c", "import bridge_client")
    assert "No module named 'bridge_client'" in run(*bare, cwd=tmp_path).stderr
    command = os.path.realpath(sys.executable), tools.CHECKOUT / "tests/workloads/warned.py", *EXAMPLE
    done = rehearse(
        tmp_path, "--stop-after=never", "--finish", "--compare", "--compare-steps=2", "--", *command, env=env
    )
    assert expected.startswith("finished at step 14") and expected in done.stdout
    assert re.search(r"resumed at step 3 .*, exactly", done.stderr)
    assert "batches, losses, weights, attributes and random state agree for 2 steps" in done.stderr


@pytest.fixture(scope="module")
def two_ranks_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    done = run(*OFFLINE, *TORCHRUN, RANKS, cwd=folder, env=hugging_face.environ(), check=True)
    shutil.rmtree(folder)
    return results(done.stdout)


# `accelerate launch` starts its ranks through torchrun's own code.
@pytest.mark.parametrize("launcher", [full(TORCHRUN), ACCELERATE], ids=["torchrun", "accelerate"])
def test_two_ranks_under_each_launcher(tmp_path, two_ranks_alone, launcher):
    night = Night(tmp_path, "", *launcher, RANKS, before=OFFLINE, env=hugging_face.environ())
    assert (night.status, night.results, night.launches, len(two_ranks_alone)) == (0, two_ranks_alone, 2, 2), night.log
    assert re.search(r"resumed at step [1-9].*, exactly", night.log), night.log


WHAT_IS_LOADED = """
import sys
def ours():
    return sorted(name for name in sys.modules if name.startswith("bridge_client"))
import random
before = ours()
from transformers import Trainer
print(before, hasattr(Trainer.train, "__wrapped__"), "bridge_client.huggingface.training" in ours())
"""


@pytest.mark.parametrize(("switch", "said"), [("on", "[] True False"), ("off", "[] False False")])
def test_nothing_is_loaded_before_the_trainer_and_importing_it_makes_no_client(tmp_path, switch, said):
    env = {**hugging_face.environ(), "REQUEUE_BRIDGE_CALLBACK": switch}
    done = rehearse(tmp_path, "--stop-after=never", "--", sys.executable, "-c", WHAT_IS_LOADED, env=env)
    assert done.stdout.strip() == said and records(tmp_path, "start") and not records(tmp_path, "client")
