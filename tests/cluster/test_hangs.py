"""A rank that hangs on real Slurm, with no `--hang-timeout`: it is found, and not the ranks that wait for it."""

import re

import pytest

from tests.rig import tools
from tests.rig.night import results
from tests.rig.selection import full

RANKS = '"$WORKLOADS/night_ranks.py"'
SRUN = "MASTER_ADDR=node1 MASTER_PORT=29500 srun --ntasks-per-node={} $PYTHON"
TORCHRUN = (
    "srun --ntasks-per-node=1 bash -c 'exec $PYTHON -m torch.distributed.run --nnodes=2 --nproc-per-node={} "
    '--node-rank=$SLURM_NODEID --master-addr=node1 "$@"\' -'
)
TIMED_OUT = "it hung until a collective timed out"


def blamed(cluster, launcher, each, timeout, mishap, rank, tail=""):
    body = f"{launcher.format(each)} {RANKS} {mishap} --at 20 --rank {rank} {tail}"
    job = cluster.start(
        body,
        "-N2",
        f"--ntasks-per-node={each if launcher == SRUN else 1}",
        agent="--recover",
        env={"TIMEOUT": timeout, "PYTHON": tools.VENV / "bin/python"},
    )
    assert (job.ending(600), results(job.log)) == (("COMPLETED", 0, 0), {str(2 * each * sum(range(30)))}), job.log
    failures = job.ledger("failure")
    found = [(one["fault"], one["rank"], one["node"]) for one in failures]
    assert found == [("hang", rank, f"node{1 + rank // each}")], job.log
    return failures[0]["text"], job.log


@pytest.mark.parametrize(
    ("launcher", "each", "timeout", "mishap", "rank", "tail"),
    [
        pytest.param(SRUN, 2, "nccl", "hang", 3, "", id="four ranks"),
        full(SRUN, 1, "nccl", "hang", 0, "", id="the first rank"),
        full(SRUN, 1, "nccl", "hang", 1, "| cat; true", id="behind a pipe"),
        full(SRUN, 2, "nccl", "hang_with_the_gil", 2, "", id="with the GIL"),
        full(SRUN, 2, "gloo", "hang", 2, "", id="gloo"),
        full(TORCHRUN, 2, "nccl", "hang", 3, "", id="torchrun"),
        full(TORCHRUN, 1, "gloo", "hang", 1, "", id="gloo and torchrun"),
    ],
)
def test_a_collective_that_times_out_is_a_hang_of_the_rank_behind(cluster, launcher, each, timeout, mishap, rank, tail):
    text, log = blamed(cluster, launcher, each, timeout, mishap, rank, tail)
    assert text == TIMED_OUT, log


@pytest.mark.parametrize(
    ("mishap", "seconds"), [full("hang", r"[12]\d"), full("hang_with_the_gil", "3m"), full("freeze", "3m")]
)
def test_a_rank_that_the_others_wait_for_in_vain_is_soon_ended(cluster, mishap, seconds):
    text, log = blamed(cluster, SRUN, 1, "", mishap, 1)
    assert re.match(f"it hung for {seconds}", text) and "ranks wait in a collective for one that is" in log, log
