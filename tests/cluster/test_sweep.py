"""examples/sweep.sbatch: each task prepares, trains and predicts in a container, and a job waits for all."""

import json
import shutil
import sys

import pytest

from tests.rig import tools
from tests.rig.agent import run
from tests.rig.wait import until

EXAMPLES = tools.CHECKOUT / "examples"
SCRIPTS = ("prepare.py", "sweep.py", "sines.py")


def submit(cluster, runtime, seconds, *options):
    """The array, and a job that lists the results which are there when it starts."""
    script = (EXAMPLES / "sweep.sbatch").read_text()
    script = script.replace("--container-image=./train.sqsh", cluster.container(runtime, "bare"))
    folder = cluster.folder()
    for name in SCRIPTS:
        shutil.copy(EXAMPLES / name, folder)
    array = cluster.submit(script, *options, args=[seconds], cwd=folder)
    return array, cluster.submit("#!/bin/sh\nls predictions-*\n", f"--dependency=afterok:{array.id}", cwd=folder)


def table(array):
    found = json.loads(array.cluster.run("bridge-agent", "status", array.id, "--json").stdout)
    return found if isinstance(found, list) else [found]


def predicts(array):
    return any(row["state"] == "evaluating" and (row["step"] or 0) > 2 for row in table(array))


def check(array, dependent, seeds, tmp_path, timeout):
    assert dependent.ending(timeout) == ("COMPLETED", 0, 0)
    assert dependent.log.split() == [f"predictions-{seed}.json" for seed in seeds]
    for seed in seeds:
        for words in (*(("prepare.py", seed, part) for part in "123"), ("sweep.py", seed)):
            assert run(sys.executable, EXAMPLES / words[0], *words[1:], cwd=tmp_path).returncode == 0
        name = f"predictions-{seed}.json"
        assert (array.dir / name).read_text() == (tmp_path / name).read_text()
        log = "".join(one.read_text() for one in array.dir.glob(f"seed-{seed}.log*"))
        assert [log.count(f"prepared part {part}") for part in "123"] == [1, 1, 1], log
        assert "resumed predict()" in log and "afresh" not in log and "NOT protected" not in log, log


def test_a_task_that_is_stopped_in_its_prediction_does_nothing_twice(cluster, runtime, tmp_path):
    array, dependent = submit(cluster, runtime, 6, "--array=1")
    until(lambda: "final checkpoint" in array.log, 180, lambda: array.log)
    until(lambda: predicts(array), 60, lambda: array.log)
    cluster.run("bridge-agent", "stop", array.id)
    cluster.run("bridge-agent", "resume", array.id)
    check(array, dependent, "1", tmp_path, 300)


@pytest.mark.full
@pytest.mark.timeout(2400)
def test_each_part_outlasts_the_time_limit_and_the_whole_is_stopped_once(cluster, runtime, tmp_path):
    array, dependent = submit(cluster, runtime, 66, "--time=1")

    def running():
        return cluster.run("squeue", "-h", "-r", "-t", "R", "-j", array.id, "-o", "%i").stdout.split()

    def stays_within_its_throttle():
        assert len(running()) <= 2
        return True

    until(lambda: stays_within_its_throttle() and predicts(array), 1200, lambda: str(table(array)))
    print(cluster.run("bridge-agent", "status", array.id).stdout)
    print(cluster.run("bridge-agent", "stop", array.id).stdout)
    assert not running() and {row["state"] for row in table(array)} == {"stopped"}
    print(cluster.run("bridge-agent", "resume", array.id).stdout)
    until(lambda: stays_within_its_throttle() and array._has_ended(), 1500, lambda: str(table(array)))
    print(cluster.run("bridge-agent", "status", array.id).stdout)
    check(array, dependent, "1234", tmp_path, 60)


def test_a_run_that_has_trained_is_not_called_unprotected_while_it_prepares(cluster):
    """It prepares for over a quarter of its time limit, after which any other run is warned."""
    trains = "echo weights > saved; bridge-requeue --checkpoint saved --step 1; exit 75"
    job = cluster.start(f"[ -e saved ] || {{ {trains}; }}; sleep 18", "--time=1")
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    assert "NOT protected" not in job.log
