"""Evaluations on two ranks. In the long one, a rank that is not warned must not have run on to its end."""

import pytest

from tests.rig import hugging_face, tools
from tests.rig.agent import OFFLINE, TORCHRUN, run

CASES = {"lightning": ("validate several", "predict several", "long"), "transformers": ("predict", "stream")}


@pytest.mark.parametrize("framework", CASES)
def test_in_pieces_each_rank_has_what_it_has_undisturbed(tmp_path, framework):
    env = hugging_face.environ() if framework == "transformers" else {"PYTHONPATH": ""}
    env["PYTHONPATH"] = f"{tools.CHECKOUT}:{env['PYTHONPATH']}"
    script = tools.CHECKOUT / "tests/workloads/evaluating_ranks.py"
    done = run(*OFFLINE, *TORCHRUN, script, framework, *CASES[framework], cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("is as undisturbed") == 2 * len(CASES[framework])
