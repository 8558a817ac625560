"""The batch scripts of docs/live-runs.md and docs/pipelines.md."""

import json
import os
import random
import shutil
import signal

from tests.rig import tools
from tests.rig.wait import until

EXAMPLES = tools.CHECKOUT / "examples"


def submit(cluster, script):
    folder = cluster.folder()
    for name in ("loop.py", "alert.sh"):
        shutil.copy(EXAMPLES / name, folder)
    return cluster.submit(script, cwd=folder)


def last_line(steps, seed):
    """Of loop.py, when nothing disturbs it."""
    generator, position = random.Random(seed), 0.0
    for _ in range(steps):
        position += generator.gauss(0, 1)
    return f"finished at step {steps}: position {position:.6f}\n"


def test_the_options_in_the_first_line_bring_saves_a_recovery_and_alerts(cluster):
    job = submit(cluster, (EXAMPLES / "options.sbatch").read_text().replace("--save-every 10m", "--save-every 1s"))
    until(lambda: job.ledger("checkpoint"), 120, lambda: f"a periodic save:\n{job.log}")
    [loop] = [pid for pid, _, words in cluster.processes() if words.split()[1:2] == ["loop.py"]]
    os.kill(loop, signal.SIGKILL)
    job.wait_for("the random state is restored")
    job.signal("USR1", "--batch")
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    assert last_line(300, "0") in job.log and job.log.count("starting at step 0\n") == 1
    alerts = map(json.loads, (job.dir / "alerts.jsonl").read_text().splitlines())
    assert [alert["event"] for alert in alerts] == ["recovered", "finished"]


def test_one_task_of_an_array_is_requeued_and_each_ends_with_its_own_result(cluster):
    array = submit(cluster, (EXAMPLES / "array.sbatch").read_text())
    second = cluster.job(f"{array.id}_2", array.dir)
    until(lambda: len(array.ledger("training")) == 2, 120, "both tasks to train")
    second.signal("USR1", "--batch")
    array.wait_end()
    ends = {task["ArrayTaskId"]: (task["JobState"], task["Restarts"]) for task in array.records()}
    assert ends == {"1": ("COMPLETED", "0"), "2": ("COMPLETED", "1")}
    for seed in "12":
        log = (array.dir / f"seed-{seed}.log").read_text()
        assert last_line(200, seed) in log and ("starting at step 0\n" in log) == (seed == "1"), log
