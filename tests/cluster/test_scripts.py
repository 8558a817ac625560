"""Unchanged scripts in a container: their random start over a requeue, and a finished run that is submitted again."""

import re
import shutil

from tests.rig import tools
from tests.rig.wait import until


def test_each_task_of_an_array_keeps_a_random_start_of_its_own(cluster, runtime):
    draw = f'srun --label {cluster.container(runtime, "plain")} python3 "$WORKLOADS/draws.py" torch keeps'
    body = (
        f"{draw} | sort > draws-$SLURM_ARRAY_TASK_ID-$REQUEUE_BRIDGE_ATTEMPT\n[ $REQUEUE_BRIDGE_ATTEMPT = 2 ] || exit 9"
    )
    array = cluster.start(body, "-n2", "--array=0-1", "--output=task-%a.log", agent="--requeue-on-exit 9")
    until(lambda: len(array.ledger("end")) == 4, 300, "two attempts of two tasks")
    first, second = ([(array.dir / f"draws-{task}-{attempt}").read_text() for task in "01"] for attempt in "12")
    assert first == second
    # Two tasks of two ranks draw six numbers each.
    assert len({word for word in " ".join(first).split() if not word.endswith(":")}) == 24


def test_a_finished_run_that_is_submitted_with_more_steps_ends_as_the_longer_one(cluster, runtime):
    folder = cluster.folder()
    shutil.copy(tools.CHECKOUT / "examples/train.py", folder)

    def train(run, steps):
        body = f"srun {cluster.container(runtime, 'plain')} python3 {folder}/train.py --step-seconds=0 --steps={steps}"
        job = cluster.start(body, env={"REQUEUE_BRIDGE_RUN_ID": run}, cwd=folder)
        assert job.ending() == ("COMPLETED", 0, 0), job.log
        return job.log

    train("extended", 30)
    extended, whole = train("extended", 60), train("whole", 60)
    assert "run extended had finished" in extended
    assert re.search(r"resumed at step 30 from \S+, exactly", extended), extended
    assert re.search("finished at step 60: weights .*", whole)[0] in extended
