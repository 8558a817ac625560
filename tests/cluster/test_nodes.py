"""The death of a node other than the agent's, and of a rank other than the first."""

import time

import pytest

from host_agent import ledger
from tests.cluster.flavors import in_ci_on
from tests.cluster.jobs import COUNT, follow_up_of, warned, wrappers
from tests.rig.cluster import VERSIONS
from tests.rig.wait import until

ONCE = "((REQUEUE_BRIDGE_ATTEMPT > 1)) && exit 0"
BOTH_NODES = f"srun bash -c '((SLURM_PROCID == 0)) && exec {COUNT} --periodic; {ONCE}; sleep 3600'"


def went_on(job):
    return f"counted to {job.ledger('checkpoint')[-1]['step']}\n" in job.log


@in_ci_on(*VERSIONS)
def test_a_failed_node_is_no_cancel(any_cluster):
    requeued, followed, shrunk = (
        any_cluster.start(BOTH_NODES, "-N2", option) for option in ("--requeue", "--no-requeue", "--no-kill")
    )
    for job in (requeued, followed, shrunk):
        job.wait_for("counting")
    any_cluster.fail_node("node2")
    follow_up = follow_up_of(followed)
    shrunk.wait_for("may start again")
    any_cluster.revive_node("node2")
    assert followed.ending()[0] == "NODE_FAIL"
    for job in (requeued, follow_up, shrunk):
        assert job.ending()[:2] == ("COMPLETED", 0), job.log
        assert went_on(job), job.log
        assert job.record()["NumNodes"] == "2"
    assert followed.outcomes() == ["followed", "finished"]
    assert requeued.outcomes() == shrunk.outcomes() == ["requeued", "finished"]


@pytest.mark.parametrize("agent", ["", "--requeue-on-exit 42"])
def test_a_crash_that_comes_before_slurm_has_noticed_the_node_is_no_failure(any_cluster, agent):
    """As when the first rank loses its connection to a peer that no srun waits for."""
    task = "((SLURM_PROCID)) && exec sleep 3600; echo ready; until [ -e go ]; do sleep 0.1; done; exit 1"
    job = any_cluster.start(
        f"{ONCE}; srun -N1 -n2 -w node1 bash -c '{task}'", "-N2", "--ntasks-per-node=2", agent=agent
    )
    job.wait_for("ready")
    any_cluster.cut_power("node2")
    (job.dir / "go").touch()
    until(job.outcomes, 120, lambda: job.log)
    assert job.outcomes() == ["requeued"], job.log
    assert "a node of the job is gone" in job.log
    # Slurm would start the job again at once, and a node refuses it within the second in which it was ended there.
    until(lambda: time.time() > ledger.seconds(job.ledger("end")[0]) + 3)
    any_cluster.mark_down("node2")
    any_cluster.revive_node("node2")
    assert job.ending() == ("COMPLETED", 0, 1)


def test_a_failure_is_not_final_where_slurm_could_not_be_asked(cluster):
    head = wrappers(cluster, squeue='[ -e "$SLURM_SUBMIT_DIR/deaf" ] && exit 1; real "$@"')
    job = cluster.submit(f"{head}exec bridge-agent run -- bash -c '{ONCE}; touch deaf; exit 1'")
    assert job.ending() == ("FAILED", 1, 0)
    (job.dir / "deaf").unlink()
    cluster.run("scontrol", "requeue", job.id)
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["failed", "finished"])


def test_a_follow_up_outlives_a_node_that_fails_as_it_is_submitted(cluster):
    pause = 'real "$@" || exit; [ -e armed ] || exit 0; touch submitted; until [ -e go ]; do sleep 0.1; done'
    job = cluster.submit(f"{wrappers(cluster, sbatch=pause)}exec bridge-agent run -- {COUNT}", "--no-requeue", "-N2")
    job.wait_for("counting")
    (job.dir / "armed").touch()
    warned(job, "--batch")
    until((job.dir / "submitted").exists, 60, lambda: job.log)
    cluster.fail_node("node2")
    (job.dir / "go").touch()
    follow_up = follow_up_of(job)
    cluster.revive_node("node2")
    assert follow_up.ending() == ("COMPLETED", 0, 0)
    assert job.ending()[0] == "NODE_FAIL"


def test_a_follow_up_is_released_although_its_agent_died_first(cluster):
    head = wrappers(cluster, scontrol='[ "$1" = release ] && mkdir "$HOME/once" && sleep 3600; real "$@"')
    job = warned(cluster.submit(f"{head}exec bridge-agent run --via follow-up -- srun {COUNT}"))
    until((cluster.home() / "once").exists, 60, lambda: job.log)
    cluster.fail_node(job.record()["BatchHost"])
    until(lambda: "finished" in job.outcomes(), 120, lambda: job.log)
    assert len({record["job"] for record in job.ledger("start")}) == len(job.ledger("start")) == 2


@pytest.mark.parametrize("redirect", ["", "2> errors"], ids=["srun's errors in the log", "elsewhere"])
def test_a_listed_status_of_one_rank_ends_the_others_and_continues(any_cluster, redirect):
    task = f"{ONCE}; ((SLURM_PROCID)) && exit 42; sleep 3600"
    job = any_cluster.start(f"srun bash -c '{task}' {redirect}", "-N2", agent="--requeue-on-exit 42")
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log


@in_ci_on("24.11-cgroup")
def test_another_status_of_one_rank_ends_the_others_and_the_run(any_cluster):
    job = any_cluster.start(
        "srun bash -c '((SLURM_PROCID)) && exit 3; sleep 3600'", "-N2", agent="--requeue-on-exit 42"
    )
    assert (job.ending(), job.outcomes()) == (("FAILED", 3, 0), ["failed"]), job.log


@in_ci_on("24.11-linuxproc")
def test_a_listed_status_counts_although_the_rank_with_the_client_saves_and_stops(any_cluster):
    peer = f"{ONCE}; until [ -e go ]; do sleep 0.1; done; exit 42"
    body = f"srun bash -c '((SLURM_PROCID == 0)) && exec {COUNT}; {peer}'"
    job = any_cluster.start(body, "-N2", agent="--requeue-on-exit 42")
    job.wait_for("counting")
    (job.dir / "go").touch()
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
