"""W&B and MLflow go on in the same run, in a script that gives no id. Nothing here can reach a service."""

import sys

from tests.rig import tools
from tests.rig.agent import OFFLINE, run
from tests.rig.logs import printed, wandb_runs


def test_each_fit_keeps_its_own_runs(tmp_path):
    tools.installed(tools.EXTRAS)
    env = {"PYTHONPATH": str(tools.EXTRAS), "MLFLOW_ALLOW_FILE_STORE": "true", "HOME": str(tmp_path)}
    command = ("bridge-agent", "rehearse", "--stop-after=never", "--finish", "--", sys.executable)
    script = tools.CHECKOUT / "tests/workloads/trackers.py"
    done = run(*OFFLINE, *command, script, cwd=tmp_path, env={**env, "WANDB_MODE": "offline"})
    assert done.returncode == 0 and "could not" not in done.stderr, done.stderr
    first, second = dict(printed(done.stdout)[:4]), dict(printed(done.stdout)[4:])
    assert second.pop("mlflow") == [list(range(10))]
    assert len({*first.values()}) == 4 and second == {name: first[name] for name in first if name != "fold 0"}
    # One more was opened for the renamed fit, and closed again.
    assert sorted(wandb_runs(tmp_path).values()) == [1, 1, 2, 2, 2]
    kept = [path.read_bytes() for path in tmp_path.glob(".requeue-bridge/**/*") if path.is_file()]
    assert kept and not any(b"very-secret" in one for one in kept)
