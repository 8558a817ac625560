"""The first error of a job that has no client, on two nodes of real Slurm."""

import pytest

from tests.rig.selection import full

DDP = '"$WORKLOADS/no_client.py"'
TORCHRUN = "torchrun --nnodes=2 --node-rank=$SLURM_PROCID --master-addr=node1"


@pytest.mark.parametrize(
    "step",
    [
        f"{{container}} python3 {DDP} helper",
        full(f"--output=task-%t {{container}} python3 {DDP} 2> srun.err"),
        full(f"{{container}} sh -c '{TORCHRUN} {DDP}'"),
    ],
    ids=["srun", "nothing in the log", "torchrun"],
)
def test_the_rank_that_raised_is_named_and_not_the_one_that_lost_it(cluster, runtime, step):
    step = step.format(container=cluster.container(runtime, "bare"))
    job = cluster.start(f"python3 -c 1/0\nsrun {step}", "-N2", "--ntasks-per-node=1")
    assert job.ending()[::2] == ("FAILED", 0), job.log
    named = [(one["rank"], one["node"], one["text"]) for one in job.ledger("failure")]
    assert named == [(1, "node2", "ValueError: a bad sample")], job.log
    assert "first error: rank 1 on node2: ValueError: a bad sample" in job.log
