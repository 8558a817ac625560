"""Steps with no task on the job's first node, models in shards on both nodes, and torchrun's own restarts."""

import re

import pytest

from tests.cluster.jobs import COUNT, continued_from_its_save, nothing_is_left, warned
from tests.rig import tools
from tests.rig.night import results
from tests.rig.selection import full
from tests.rig.wait import until

BOTH = ("-N2", "--ntasks-per-node=1")
SECOND = "srun -r1 -N1 -n1"
TORCH = tools.VENV / "bin/python"


def test_a_container_on_the_second_node_alone(cluster, runtime):
    container = cluster.container(runtime, "bare", *["--containall"] * (runtime == "apptainer"), mount_shared=False)
    job = cluster.start(f"{SECOND} {container} sh -c 'uname -n; python3 {cluster.shared}/workloads/count.py'", *BOTH)
    job.wait_for("counting")
    [box] = job.dir.glob(".requeue-bridge/checkpoints/*/mail-1-1")
    assert cluster.run("ls", box, user="bob", node="node2", check=False).returncode
    assert "python" not in "".join(cluster.run("ss", "-ltunp", node=node, user="root").stdout for node in cluster.nodes)
    job.signal("USR1", "--batch")
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    assert continued_from_its_save(job) and re.findall("^node.$", job.log, re.MULTILINE) == ["node2"] * 2
    assert nothing_is_left(cluster) and not list(box.parent.glob("mail-*"))


@pytest.mark.parametrize("flavor", ["22.05-cgroup", "26.05-linuxproc"])
def test_the_second_part_of_a_heterogeneous_job(start_cluster, flavor):
    cluster = start_cluster(flavor)
    job = cluster.start(f"#SBATCH -n1 -w node1\n#SBATCH hetjob\n#SBATCH -n1 -w node2\nsrun --het-group=1 {COUNT}")
    warned(job, "--batch").wait_for("may start again")
    # Only backfill starts such a job, and on an idle cluster backfill sleeps until some job changes.
    until(lambda: cluster.submit("#!/bin/sh").wait_end() and "finished" in job.outcomes(), 120, lambda: job.log)
    assert continued_from_its_save(job), job.log


def test_two_ranks_beside_a_head_node_that_only_coordinates(cluster):
    step = "srun -r1 -N1 -n2 --overlap"
    fit = f'MASTER_ADDR=node2 DEVICES=2 {step} {TORCH} "$WORKLOADS/night_fit.py" --steps 100'
    head, options = "srun -N1 -n1 --overlap sleep 3600 &", ("-N2", "--ntasks-per-node=2")
    job = cluster.start(f"{head}\n{fit} kill --at 70", *options, agent="--recover --save-every 0.5s")
    assert (job.ending(600), job.outcomes()) == (("COMPLETED", 0, 0), ["finished"]), job.log
    assert re.search(r"resumed at step [1-9].*, exactly", job.log), job.log
    alone = cluster.submit(f"#!/bin/bash\n{fit} --step-seconds 0", *options)
    assert alone.ending()[0] == "COMPLETED" and results(job.log) == results(alone.log) != set()


@pytest.mark.parametrize("strategy", [full("fsdp1"), "fsdp2", full("zero2"), full("zero3")])
def test_a_model_in_shards_on_two_nodes(cluster, strategy):
    fit = f'srun {TORCH} "$WORKLOADS/night_sharded.py" --strategy {strategy} --steps 50 --step-seconds 0'
    env = {"PYTHONPATH": tools.installed(tools.DEEPSPEED)}
    job = cluster.start(f"{fit} wait_for_go --at 20", *BOTH, env=env)
    until((job.dir / "struck-20").exists, 300, lambda: job.log)
    job.signal("USR1")
    job.wait_for("stop due")
    (job.dir / "go").touch()
    assert (job.ending(600), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    assert re.search(r"resumed at step 2\d .*, exactly", job.log), job.log
    alone = cluster.submit(f"#!/bin/bash\n{fit}", *BOTH, env=env)
    assert alone.ending(600)[0] == "COMPLETED" and results(job.log) == results(alone.log)
    assert len(results(job.log)) == 2


@pytest.mark.parametrize("rank", [0, full(1)])
def test_torchrun_restarts_its_ranks_on_two_nodes(cluster, rank):
    """Only the node whose rank has failed counts the restart, and its rank comes back last."""
    torchrun = f"{TORCH} -m torch.distributed.run --nnodes=2 --max-restarts=1 --rdzv-backend=c10d --rdzv-id=1"
    script = f'--rdzv-endpoint=node1:29400 "$WORKLOADS/restarted.py" exception --at 40 --steps 60 --rank {rank}'
    job = cluster.start(f"srun {torchrun} {script}", *BOTH, agent="--save-every 0.5s")
    assert (job.ending(600), job.outcomes()) == (("COMPLETED", 0, 0), ["finished"]), job.log
    assert re.search("training from [1-9]", job.log), job.log
    draws = re.findall(r"^rank \d drew \S+", job.log, re.MULTILINE)
    assert len(draws) == 4 and len(set(draws)) == 2, job.log
