"""Slurm is away, suspends the job or is slow to clean up; and users share folders and names."""

import os
import re
import time
from datetime import datetime

from host_agent import ledger
from tests.cluster.flavors import in_ci_on
from tests.cluster.jobs import COUNT, continued_from_its_save, warned
from tests.rig.agent import delete_state
from tests.rig.site import USERS
from tests.rig.wait import until


def test_a_controller_that_is_down_across_the_time_limit_does_not_cost_the_job(cluster):
    job = cluster.start(COUNT, "--time=1")
    job.wait_for("counting")
    end = datetime.fromisoformat(job.record()["EndTime"]).timestamp()
    cluster.stop_controller()
    until(lambda: time.time() > end + 30 and job.log.count("trying again") > 1, 200, lambda: job.log)
    cluster.start_controller()
    assert job.ending() == ("COMPLETED", 0, 1), job.log
    assert continued_from_its_save(job)


def test_a_suspension_is_not_learned_as_a_save(cluster):
    job = cluster.start(f"srun {COUNT} --periodic --save-seconds 8", "--time=1")
    job.wait_for("saving step")
    cluster.run("scontrol", "suspend", job.id, user="root")
    began = time.time()
    until(lambda: time.time() > began + 60, 70)
    cluster.run("scontrol", "resume", job.id, user="root")
    assert job.ending() == ("COMPLETED", 0, 1), job.log
    assert job.ledger("checkpoint")[0]["save_seconds"] < 20


def test_preemption_leaves_a_periodic_save_all_of_the_grace_time(cluster):
    job = cluster.start(f"srun {COUNT} --periodic --save-seconds 19", "-p", "grace")
    job.wait_for("saving step")
    cluster.preempt()
    assert job.ending() == ("COMPLETED", 0, 1), job.log
    assert "counted to 1\n" in job.log


@in_ci_on("24.11-linuxproc")
def test_scontrol_requeue_takes_up_a_mended_crash_and_keeps_its_traceback(any_cluster):
    job = any_cluster.start(f"set -e\n[ -e mended ] || python -c '1 / 0'\n{COUNT}")
    assert job.ending() == ("FAILED", 1, 0)
    assert "ZeroDivisionError" in job.output().read_text()
    (job.dir / "mended").touch()
    any_cluster.run("scontrol", "requeue", job.id)
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["failed", "finished"])
    assert "ZeroDivisionError" in job.log and "counted to" in job.output().read_text()


def test_a_second_run_with_the_same_log_keeps_all_of_its_own(cluster):
    folder = cluster.folder()
    for word in ("first", "second"):
        job = cluster.start(f"echo {word} $REQUEUE_BRIDGE_ATTEMPT\nsrun {COUNT}", "-J", "j", "-o", "%x.log", cwd=folder)
        until(lambda job=job, word=word: re.search(f"{word} 1\n.*counting", job.log, re.S), 60, lambda job=job: job.log)
        job.signal()
        assert job.ending() == ("COMPLETED", 0, 1)
    assert all(text in job.log for text in ("first 1", "second 1", "second 2"))


def test_the_wait_after_a_requeue_outlasts_the_epilog_and_is_as_asked(start_cluster):
    cluster = start_cluster(cred_expire=None, epilog="sleep 12")
    job = cluster.start(f"srun {COUNT} --attempts 3")
    late = warned(cluster.start(f"srun {COUNT}", agent="--restart-delay 1h"))
    for count in (1, 2):
        job.wait_for("counting", count, timeout=240)
        job.signal()
    assert job.ending() == ("COMPLETED", 0, 2)
    assert 12 < float(re.findall(r"may start again in (\d+)s", job.log)[1]) < 40
    # Slurm's own wait would be 121 s.
    assert ledger.seconds(job.ledger("start")[2]) - ledger.seconds(job.ledger("end")[1]) < 100
    assert datetime.fromisoformat(late.record()["EligibleTime"]).timestamp() > time.time() + 3000


def test_of_jobs_that_start_together_under_one_id_one_trains(cluster):
    folder = cluster.folder()
    gate = "until [ -e go ]; do sleep 0.01; done"
    jobs = [
        cluster.submit(f"#!/bin/sh\n{gate}\nexec bridge-agent run --run-id x -- {COUNT}", cwd=folder) for _ in "123456"
    ]
    until(lambda: all(job.record()["JobState"] == "RUNNING" for job in jobs))
    (folder / "go").touch()
    until(lambda: all(re.search("counting|still alive", job.log) for job in jobs), 120, lambda: jobs[0].log)
    assert sum("counting" in job.log for job in jobs) == len(jobs[0].ledger("start")) == 1


def test_another_script_under_a_used_id_is_warned(cluster):
    folder, logs = cluster.folder(), []
    for rate in (1, 1, 2):
        job = cluster.start(f"RATE={rate} {COUNT} --periodic --attempts 9", agent="--run-id x", cwd=folder)
        logs.append(job.wait_for("counting"))
        job.cancel()
        job.wait_end()
    assert ["last run by another script" in log for log in logs] == [False, False, True]


def test_a_state_folder_that_is_deleted_in_mid_run_costs_nothing(cluster):
    job = cluster.start(f"srun {COUNT}")
    job.wait_for("counting")
    until(lambda: job.ledger("training"))
    delete_state(job.dir)
    job.signal()
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    assert continued_from_its_save(job)


def test_users_who_share_a_folder_each_have_their_own_state(cluster):
    for mode in ("755", "777"):
        (folder := cluster.folder()).chmod(0o777)
        theirs = cluster.start(f"{COUNT} --periodic", agent="--run-id x", cwd=folder, user="bob")
        theirs.wait_for("counting")
        cluster.run("chmod", "-R", mode, folder / ".requeue-bridge", user="bob")
        mine = warned(cluster.start(f"srun {COUNT}", agent="--run-id x", cwd=folder))
        assert mine.ending() == ("COMPLETED", 0, 1), mine.log
        assert "counting from 0" in mine.log and continued_from_its_save(mine)
        assert "run x: finished" in cluster.run("bridge-agent", "history", mine.id, cwd=folder).stdout


def test_a_run_that_another_user_has_planted_is_refused(cluster):
    first = cluster.start(f"{COUNT} --attempts 1", agent="--run-id x")
    first.wait_end()
    os.chown(first.dir / ".requeue-bridge/runs/x", USERS["bob"], USERS["bob"])
    job = cluster.start("echo trained", agent="--run-id x", cwd=first.dir)
    assert job.ending() == ("FAILED", 125, 0)
    assert "belongs to another user" in job.log and "trained" not in job.log
