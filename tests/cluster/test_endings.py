"""Each way for an attempt to end, on each Slurm and each way of tracking processes."""

import os
import signal

import pytest

from tests.cluster.flavors import in_ci_on
from tests.cluster.jobs import COUNT, continued_from_its_save, nothing_is_left
from tests.rig.cluster import FLAVORS, VERSIONS
from tests.rig.selection import full_except


@in_ci_on("22.05-linuxproc")
def test_exit_0_finishes_and_a_crash_passes_its_status_on(any_cluster):
    finished = any_cluster.start(f"srun {COUNT} --attempts 1")
    crashed = any_cluster.start(f"srun {COUNT} --attempts 1 --status 3")
    assert (finished.ending(), finished.outcomes()) == (("COMPLETED", 0, 0), ["finished"])
    assert (crashed.ending(), crashed.outcomes()) == (("FAILED", 3, 0), ["failed"])
    assert nothing_is_left(any_cluster)


def test_a_warning_is_heard_wherever_it_goes(any_cluster):
    forms = {
        "interpreter": lambda: any_cluster.start(f"set -e\nsrun {COUNT}\necho after"),
        "no srun": lambda: any_cluster.start(f"set -e\n{COUNT}\necho after"),
        "exec": lambda: any_cluster.submit(f"#!/bin/bash\nexec bridge-agent run -- srun {COUNT}\n"),
    }
    jobs = {(form, to): start() for form, start in forms.items() for to in ("--batch", "--full", "--quiet")}
    jobs.pop(("no srun", "--quiet")).cancel()
    for (_, to), job in jobs.items():
        job.wait_for("counting")
        job.signal("USR1", to)
    for (form, to), job in jobs.items():
        assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), (form, to, job.log)
        assert continued_from_its_save(job), job.log
        assert job.log.count("\nafter\n") == (form != "exec")
    assert nothing_is_left(any_cluster)


@in_ci_on(*VERSIONS)
def test_scancel_starts_no_save_and_is_final(any_cluster):
    jobs = [any_cluster.start(f"{launcher} {COUNT} --periodic") for launcher in ("srun", "")]
    for job in jobs:
        job.wait_for("counting")
        job.cancel()
    for job in jobs:
        state, _, restarts = job.ending()
        assert (state, restarts, job.outcomes()) == ("CANCELLED", 0, ["cancelled"]), job.log
        assert job.log.count("saving") == 1, job.log
    assert nothing_is_left(any_cluster)


@in_ci_on("22.05-cgroup", "24.11-cgroup")
def test_scancel_after_an_accepted_request_is_final(any_cluster):
    job = any_cluster.start(f"srun {COUNT} --linger", agent="--exit-grace 4s")
    job.wait_for("counting")
    job.signal()
    job.wait_for("requeue accepted")
    job.cancel()
    state, _, restarts = job.ending()
    assert (state, restarts, job.outcomes()) == ("CANCELLED", 0, ["cancelled"]), job.log


def test_another_sigterm_saves_and_stops_unless_it_is_the_warning(any_cluster):
    jobs = {
        (to, warning): any_cluster.start(f"srun {COUNT}", agent=f"--warning-signal {warning}")
        for to in ("--batch", "--quiet")
        for warning in ("USR1", "TERM")
    }
    for (to, _), job in jobs.items():
        job.wait_for("counting")
        job.signal("TERM", to)
    for (to, warning), job in jobs.items():
        if warning == "TERM":
            assert job.ending() == ("COMPLETED", 0, 1), (to, job.log)
            assert continued_from_its_save(job), (to, job.log)
        else:
            assert (job.ending(), job.outcomes()) == (("FAILED", 124, 0), ["terminated"]), (to, job.log)
            assert len(job.ledger("checkpoint")) == 1, (to, job.log)


@pytest.mark.parametrize("partition", ["low", "grace"])
@pytest.mark.parametrize("flavor", full_except(FLAVORS, *VERSIONS))
def test_preemption_continues_with_or_without_a_checkpoint(start_cluster, flavor, partition):
    cluster = start_cluster(flavor)
    saves = cluster.start(f"srun {COUNT}", "-p", partition)
    crashes_later = cluster.start(f"srun {COUNT} --status 3", "-p", partition)
    no_srun = cluster.start(COUNT, "-p", partition)
    deaf = cluster.start(f"srun {COUNT} --deaf", "-p", partition, agent="--max-stalled-attempts 1")
    jobs = (saves, crashes_later, no_srun, deaf)
    for job in jobs:
        job.wait_for("counting")
    cluster.preempt()
    for job in jobs:
        status = 3 if job is crashes_later else 0
        assert job.ending()[:2] == ("FAILED" if status else "COMPLETED", status), job.log
        # A newer Slurm starts the script once more, and that must do nothing.
        assert job.log.count("counted to") == 1, job.log
        assert job.outcomes() == ["requeued", "failed" if status else "finished"], job.log
    for job in (saves, crashes_later, no_srun):
        assert continued_from_its_save(job), job.log
    assert nothing_is_left(cluster)


def test_preemption_with_the_users_signal(start_cluster):
    cluster = start_cluster(conf={"SlurmctldParameters": "preempt_send_user_signal"})
    options = ("-p", "grace", "--time=60")
    jobs = [cluster.start(f"srun {COUNT}", *options, f"--signal={to}USR1@5") for to in ("", "B:")]
    for job in jobs:
        job.wait_for("counting")
    cluster.preempt()
    for job in jobs:
        assert job.ending() == ("COMPLETED", 0, 1), job.log
        assert continued_from_its_save(job)
        assert job.ledger("stop")[-1]["reason"] == "preemption"


@in_ci_on(*VERSIONS)
def test_scancel_during_grace_is_final(any_cluster):
    job = any_cluster.start(f"srun {COUNT} --linger", "-p", "grace")
    job.wait_for("counting")
    any_cluster.preempt()
    job.wait_for("requeue accepted")
    job.cancel()
    assert job.wait_end()["JobState"] == "CANCELLED", job.log
    assert "counted to" not in job.log


@in_ci_on("26.05-linuxproc")
def test_the_cap_and_the_no_progress_guard_hold_across_attempts(any_cluster):
    record = 'touch "$PWD/state"; bridge-requeue --checkpoint state --step'
    capped = any_cluster.start(f'{record} "$REQUEUE_BRIDGE_ATTEMPT"', agent="--max-requeues 2")
    stalled = any_cluster.start(f"{record} 5", agent="--max-stalled-attempts 2")
    assert (capped.ending(), capped.outcomes()) == (("FAILED", 124, 2), ["requeued", "requeued", "capped"])
    assert (stalled.ending(), stalled.outcomes()) == (("FAILED", 124, 2), ["requeued", "requeued", "stalled"])
    for job in (capped, stalled):
        assert f"{job.dir}/state; to go on, submit the script again with REQUEUE_BRIDGE_RUN_ID=" in job.log


@in_ci_on("22.05-linuxproc")
def test_requeue_on_exit(any_cluster):
    job = any_cluster.start(
        'srun -n2 bash -c "exit $((44 - REQUEUE_BRIDGE_ATTEMPT))"', "-n2", agent="--requeue-on-exit 42,43"
    )
    assert (job.ending(), job.outcomes()) == (("FAILED", 41, 2), ["requeued", "requeued", "failed"])


@in_ci_on("24.11-linuxproc")
def test_a_run_that_has_finished_is_not_restarted(any_cluster):
    job = any_cluster.start("echo trained", "--open-mode=append")
    job.wait_end()
    any_cluster.run("scontrol", "requeue", job.id)
    assert job.ending() == ("COMPLETED", 0, 1)
    assert job.log.count("trained") == 1


def test_one_ranks_death_ends_the_step(any_cluster):
    job = any_cluster.start("srun bash -c '((SLURM_PROCID)) && exit 3; sleep 3600'", "-N2")
    state, _, restarts = job.ending()
    assert (state, restarts, job.outcomes()) == ("FAILED", 0, ["failed"])
    assert nothing_is_left(any_cluster)


def test_what_outstays_its_grace_is_ended_before_the_requeue(any_cluster):
    stray = "(trap '' TERM; setsid sleep 3600 &)"
    job = any_cluster.start(f"{stray}\nsrun {COUNT} --linger", agent="--exit-grace 1s")
    job.wait_for("counting")
    job.signal()
    assert job.ending() == ("COMPLETED", 0, 1)
    assert job.log.index("outstayed --exit-grace") < job.log.index("continuing")
    assert nothing_is_left(any_cluster)


def test_a_killed_agents_socket_is_swept_up_later(cluster):
    job = cluster.start(f"srun {COUNT}", "-w", "node1")
    job.wait_for("counting")
    [agent] = [pid for pid, _, words in cluster.processes() if "bridge-agent run" in words]
    os.kill(agent, signal.SIGKILL)
    job.wait_end()
    assert not nothing_is_left(cluster)
    cluster.start("true", "-w", "node1").wait_end()
    assert nothing_is_left(cluster)


def test_a_failed_node_resumes_from_the_periodic_checkpoint(any_cluster):
    job = any_cluster.start(f"srun {COUNT} --periodic")
    job.wait_for("counting")
    any_cluster.fail_node(job.record()["BatchHost"])
    assert job.ending() == ("COMPLETED", 0, 1)
    assert "counted to 1\n" in job.log


@in_ci_on("24.11-cgroup")
def test_a_controller_that_is_away_is_tried_again(any_cluster):
    job = any_cluster.start(f"srun {COUNT}")
    job.wait_for("counting")
    any_cluster.stop_controller()
    [agent] = [pid for pid, _, words in any_cluster.processes() if "bridge-agent run" in words]
    os.kill(agent, signal.SIGUSR1)
    job.wait_for("trying again")
    any_cluster.start_controller()
    assert job.ending() == ("COMPLETED", 0, 1)
    assert continued_from_its_save(job)


def test_a_warning_before_the_client_has_started(cluster):
    job = cluster.start(f"echo waiting; until [ -e go ]; do sleep 0.1; done; srun {COUNT}")
    job.wait_for("waiting")
    job.signal("USR1", "--batch")
    job.wait_for("stop due")
    (job.dir / "go").touch()
    assert job.ending() == ("COMPLETED", 0, 1)
    assert "counted to 1\n" in job.log


def test_a_task_that_dies_of_an_early_warning_is_started_again(any_cluster):
    slow = "echo importing; [ $REQUEUE_BRIDGE_ATTEMPT = 2 ] || exec sleep 3600"
    job = any_cluster.start(f"srun bash -c '{slow}'", "-N2")
    job.wait_for("importing", 2)
    job.signal()
    assert job.ending() == ("COMPLETED", 0, 1), job.log


@in_ci_on(*VERSIONS)
def test_an_early_warning_is_told_from_a_crash_where_srun_reports_neither(any_cluster):
    """One task dies of the signal, Slurm ends the other, and srun exits with that one's status.

    The second attempt crashes in the same way, with the first one's lines still in its log.
    """
    task = "[ $SLURM_PROCID = 0 ] || trap : USR1 ABRT; echo importing; while :; do sleep 0.1; done"
    job = any_cluster.start(f"ulimit -c 0; srun bash -c '{task}'", "-N2", "--open-mode=append")
    for count, name in ((2, "USR1"), (4, "ABRT")):
        job.wait_for("importing", count)
        job.signal(name)
    assert job.ending() == ("FAILED", 143, 1), job.log
    assert job.outcomes() == ["requeued", "failed"]


def test_a_refused_requeue_is_loud_and_names_the_checkpoint(cluster):
    job = cluster.start(f"srun {COUNT}", agent="--via requeue")
    job.wait_for("counting")
    cluster.run("scontrol", "update", f"JobId={job.id}", "Requeue=0")
    job.signal()
    assert job.ending() == ("FAILED", 125, 0)
    [line] = [line for line in job.log.splitlines() if "could NOT be continued" in line]
    assert job.ledger("checkpoint")[0]["path"] in line
