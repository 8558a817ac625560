"""Arrays as a whole, and what becomes of the jobs that wait for a run which is stopped or has failed."""

import json
import re
import subprocess

import pytest

from tests.cluster.flavors import EXTREMES, in_ci_on
from tests.cluster.jobs import behind, refusal, status, tell
from tests.rig.cluster import VERSIONS
from tests.rig.wait import until

# Each task has a folder, in which a file tells it to finish or to crash.
TASK = 'mkdir -p "t$SLURM_ARRAY_TASK_ID"; cd "t$SLURM_ARRAY_TASK_ID"\npython "$WORKLOADS/week.py"'
QUICK = "--restart-delay=2s"


def order(job, word, *indices, text=""):
    for index in indices:
        job.cluster.run("mkdir", "-p", job.dir / f"t{index}")
        job.cluster.run("tee", job.dir / f"t{index}" / word, input=text)


def states(job):
    return [row["state"] for row in status(job.cluster, job.id)]


def reach(job, *wanted):
    until(lambda: states(job) == list(wanted), 120, lambda: tell(job.cluster, "status", job.id).stdout)


def queue(cluster, field="State"):
    lines = cluster.run("squeue", "-hr", "-t", "all", "-O", f"JobArrayID:|,{field}:").stdout.splitlines()
    return dict(line.split("|") for line in lines)


def waiter(cluster, dependency, *options):
    return cluster.submit("#!/bin/sh\n", f"--dependency={dependency}", *options)


def is_doomed(job):
    return job.record()["Reason"] == "DependencyNeverSatisfied"


def test_an_array_is_stopped_and_resumed_in_its_place(any_cluster):
    cluster = any_cluster
    array = cluster.start(TASK, "--array=0-3%2", agent=f"{QUICK} --alert 'cat >> alerts'")
    after = [waiter(cluster, f"{kind}:{array.id}", "--kill-on-invalid-dep=yes") for kind in ("afterok", "afterany")]
    order(array, "finish", 0)
    reach(array, "finished", "training", "training", "queued")
    assert len(status(cluster)) == 3 and re.search(rf"^{array.id}_3 .* queued", tell(cluster, "status").stdout, re.M)
    saved = tell(cluster, "save", array.id).stdout.splitlines()
    assert [line.split(": ")[:2] for line in saved] == [[f"{array.id}_{index}", "saved"] for index in (1, 2)]

    stopped = tell(cluster, "stop", array.id)
    assert f"held in the queue: {array.id}_[1-2]\n" in stopped.stdout and "waiting for the loop" in stopped.stderr
    rows = status(cluster, array.id)
    assert [row["state"] for row in rows] == ["finished", "stopped", "stopped", "held"]
    assert [row["attempts"] for row in rows] == [1, 1, 1, 0] and rows[0].keys() == rows[3].keys()
    assert "had been stopped" in tell(cluster, "stop", array.id).stdout
    assert "name a task" in refusal(cluster, "resume", array.id, "--from", "1")
    assert [job.record()["JobState"] for job in after] == ["PENDING"] * 2

    assert f"released: {array.id}_[1-3]\n" in tell(cluster, "resume", array.id).stdout
    assert tell(cluster, "resume", array.id).stdout == f"finished: {array.id}_0\nalive already: {array.id}_[1-3]\n"
    until(lambda: states(array).count("training") == 2, 120, lambda: tell(cluster, "status", array.id).stdout)
    until(lambda: "JobArrayTaskLimit" in queue(cluster, "Reason").values(), 60, "the throttle to hold a task back")
    order(array, "finish", 1, 2, 3)
    assert [job.ending()[0] for job in after] == ["COMPLETED"] * 2 and states(array) == ["finished"] * 4
    for index in (1, 2):
        log = cluster.job(f"{array.id}_{index}", array.dir).log
        assert re.findall(r"training from (\d+)", log) == ["0", str(rows[index]["step"])]
    assert [json.loads(line)["event"] for line in (array.dir / "alerts").read_text().splitlines()] == ["finished"] * 4
    assert re.search(r"^1 +\d+_1 +finished +\d+ +2 ", tell(cluster, "status", array.id).stdout, re.M)


@in_ci_on(EXTREMES[1])
def test_tasks_that_have_failed_go_back_into_their_array_and_its_dependents_are_repaired(any_cluster):
    cluster = any_cluster
    array = cluster.start(TASK, "--array=0-2", "--hold", agent=QUICK)
    whole, each = waiter(cluster, f"afterok:{array.id}"), waiter(cluster, f"aftercorr:{array.id}", "--array=0-2")
    killed = waiter(cluster, f"afterok:{array.id}_0", "--kill-on-invalid-dep=yes")
    assert states(array) == ["held"] * 3
    order(array, "crash", 0, 1, text="a \x1b[31m $(bug)")
    tell(cluster, "resume", array.id)
    reach(array, "failed", "failed", "training")
    assert killed.ending()[0] == "CANCELLED"
    table = tell(cluster, "status", array.id).stdout
    assert "$(bug)" in table and "\x1b" not in table and "2 failed, 1 training" in table

    done = tell(cluster, "resume", f"{array.id}_0")
    assert done.stdout == f"released job {array.id}_0\n" and f"job {killed.id} was cancelled" in done.stderr
    assert f"{array.id}_1 is not resumed" in done.stderr
    order(array, "finish", 0, 2)
    reach(array, "finished", "failed", "finished")
    assert "$(bug)" in cluster.job(f"{array.id}_0", array.dir).log
    ends = lambda: [queue(cluster)[f"{each.id}_{index}"] for index in range(3)]  # noqa: E731
    until(lambda: is_doomed(whole) and ends() == ["COMPLETED", "PENDING", "COMPLETED"], 90, lambda: queue(cluster))

    assert "submitted: " in tell(cluster, "resume", array.id).stdout
    reach(array, "finished", "training", "finished")
    assert whole.record()["JobState"] == ends()[1] == "PENDING"
    order(array, "finish", 1)
    assert whole.ending()[0] == "COMPLETED" and each.wait_end() and ends() == ["COMPLETED"] * 3


@in_ci_on(EXTREMES[0])
def test_a_cancelled_array_goes_on_as_one_with_its_throttle_and_the_tasks_that_never_started(any_cluster):
    cluster = any_cluster
    body = f"echo task $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT\n{TASK}"
    array = cluster.start(body, "--array=1-9:2%2", "--output=%a.log", "--open-mode=append", agent=QUICK)
    after = waiter(cluster, f"afterok:{array.id}")
    order(array, "finish", 1)
    reach(array, "finished", "training", "training", "queued", "queued")
    # Slurm keeps no record of this one.
    cluster.run("scancel", f"{array.id}_7")
    tell(cluster, "stop", array.id)
    steps = [row["step"] for row in status(cluster, array.id)]
    array.cancel()
    until(lambda: is_doomed(after), 90, lambda: queue(cluster, "Reason"))

    [new] = re.findall(r"^submitted: (\d+)_\[3,5,7,9\]$", tell(cluster, "resume", array.id).stdout, re.M)
    reach(array, "finished", "training", "training", "queued", "queued")
    assert "submitted" not in tell(cluster, "resume", array.id).stdout
    assert status(cluster, f"{array.id}_7")["job"] == f"{new}_7" and after.record()["JobState"] == "PENDING"
    order(array, "finish", 3, 5, 7, 9)
    assert after.ending()[0] == "COMPLETED" and states(array) == ["finished"] * 5
    for index, starts in {1: [0], 3: [0, steps[1]], 5: [0, steps[2]], 7: [0], 9: [0]}.items():
        log = (array.dir / f"{index}.log").read_text()
        assert re.findall(r"training from (\d+)", log) == list(map(str, starts))
        assert log.count(f"task {index} of 5\n") == len(starts)


@pytest.mark.parametrize("options", [(), ("--no-requeue",)], ids=["requeue", "no-requeue"])
@in_ci_on(EXTREMES[0])
def test_what_waits_for_a_stopped_job_goes_on_waiting_however_it_is_taken_up(any_cluster, options):
    cluster = any_cluster
    job = cluster.start(TASK, *options, agent=QUICK)
    after = [waiter(cluster, f"{kind}:{job.id}", "--kill-on-invalid-dep=yes") for kind in ("afterok", "afterany")]

    def stopped():
        until(lambda: status(cluster, job.id)["state"] == "training", 60, lambda: job.log)
        tell(cluster, "stop", job.id)
        row = status(cluster, job.id)
        assert (
            row["state"] == "stopped" and [queue(cluster)[one] for one in (row["job"], after[0].id)] == ["PENDING"] * 2
        )
        return row

    job.wait_for("training from")
    first = stopped()
    assert (first["job"] == job.id) == (not options) and "left alone" not in tell(cluster, "clean", "--yes").stdout
    cluster.run("scontrol", "update", f"JobId={first['job']}", "StartTime=now+2")
    cluster.run("scontrol", "release", first["job"])
    second = stopped()
    by_hand = cluster.start(TASK, agent=QUICK, cwd=job.dir, env={"REQUEUE_BRIDGE_RUN_ID": first["run"]})
    by_hand.wait_for(f"training from {second['step']} ")
    assert second["step"] > first["step"] and queue(cluster)[second["job"]] == "CANCELLED"
    assert [one.record()["JobState"] for one in after] == ["PENDING"] * 2
    order(job, "finish", "")
    assert [one.ending()[0] for one in (by_hand, *after)] == ["COMPLETED"] * 3
    assert job.outcomes() == ["stopped", "stopped", "finished"]


@in_ci_on(EXTREMES[1])
def test_tasks_that_cannot_be_requeued_leave_held_jobs_for_the_arrays_dependent(any_cluster):
    cluster = any_cluster
    array = cluster.start(TASK, "--array=0-1", "--no-requeue")
    after = waiter(cluster, f"afterok:{array.id}", "--kill-on-invalid-dep=yes")
    reach(array, "training", "training")
    tell(cluster, "stop", array.id)
    assert states(array) == ["stopped"] * 2
    order(array, "finish", 0)
    tell(cluster, "resume", array.id)
    reach(array, "finished", "training")
    assert after.record()["JobState"] == "PENDING"
    order(array, "finish", 1)
    assert after.ending()[0] == "COMPLETED"


@in_ci_on(EXTREMES[0])
def test_a_task_that_starts_just_before_its_hold_is_stopped_too(any_cluster):
    cluster = any_cluster
    array = cluster.start(TASK, "--array=0-1%1", "--begin=now+1hour", agent=QUICK)
    late = f"""[ -e ~/raced ] || {{ touch ~/raced; real update JobId={array.id} StartTime=now
        until squeue -h -t running | grep -q .; do sleep 0.1; done; }}; real "$@" """
    late = f'[ "$1" = uhold ] || exec /usr/bin/scontrol "$@"\n{late}'
    tell(cluster, "stop", array.id, env=behind(cluster, scontrol=late))
    assert states(array) == ["stopped", "held"] and set(queue(cluster).values()) == {"PENDING"}
    order(array, "finish", 1)
    tell(cluster, "resume", f"{array.id}_1")
    reach(array, "stopped", "finished")
    assert "would be cancelled" in tell(cluster, "clean", "--everything", "--yes", f"{array.id}_0").stdout
    assert queue(cluster)[f"{array.id}_0"] == "CANCELLED"


@in_ci_on(EXTREMES[1])
def test_a_thousand_tasks_take_a_handful_of_calls(any_cluster):
    cluster = any_cluster
    array = cluster.start(TASK, "--array=0-999%1", agent=QUICK)
    reach(array, "training", *["queued"] * 999)
    counted = behind(cluster, **{name: f'echo {name} "$1" >> ~/calls; real "$@"' for name in ("squeue", "scontrol")})

    def calls(command):
        (log := cluster.home() / "calls").unlink(missing_ok=True)
        return tell(cluster, command, array.id, env=counted).stdout, log.read_text().splitlines()

    table, made = calls("status")
    assert len(table.splitlines()) == 1002 and len(made) <= 2
    assert calls("stop")[1].count("scontrol uhold") == 1 and states(array) == ["stopped", *["held"] * 999]
    assert len(calls("resume")[1]) <= 10 and "held" not in states(array)


@in_ci_on(EXTREMES[0])
def test_a_job_that_slurm_requeues_during_its_stop_is_held_all_the_same(any_cluster):
    cluster = any_cluster
    job = cluster.start(TASK, agent=QUICK)
    job.wait_for("training from")
    order(job, "stuck", "")
    with subprocess.Popen(cluster.command("bridge-agent", "stop", job.id)) as stopping:
        job.wait_for("stop due")
        # The agent must do it alone.
        stopping.terminate()
    cluster.run("scontrol", "requeue", job.id)
    job.wait_for("Slurm requeued the job")
    (job.dir / "t/stuck").unlink()
    until(lambda: status(cluster, job.id)["state"] == "stopped", 60, lambda: job.log)
    assert job.record()["Priority"] == "0" and len(job.ledger("start")) == 1


@in_ci_on(EXTREMES[0])
def test_a_dependent_of_two_failed_jobs_starts_only_once_both_have_succeeded(any_cluster):
    cluster = any_cluster
    jobs = [cluster.start("[ -e fixed ]", "--hold") for _ in range(2)]
    after = waiter(cluster, f"afterok:{jobs[0].id}:{jobs[1].id}")
    for job in jobs:
        tell(cluster, "resume", job.id)
    for job in jobs:
        assert job.ending()[0] == "FAILED"
    for job in jobs:
        until(lambda: is_doomed(after), 90, after.record)
        (job.dir / "fixed").touch()
        again = cluster.job(tell(cluster, "resume", job.id).stdout.split()[-1], job.dir)
        assert again.ending()[0] == "COMPLETED"
    assert after.ending()[0] == "COMPLETED"


@pytest.mark.full
@pytest.mark.parametrize("flavor", VERSIONS)
@pytest.mark.parametrize("options", ["--gpus=2 --ntasks-per-gpu=2", "-n1 : -n2"])
def test_a_held_job_keeps_its_tasks_and_its_parts(start_cluster, flavor, options):
    cluster = start_cluster(flavor)
    job = cluster.start(f"echo tasks: $SLURM_NTASKS $SLURM_HET_SIZE\n{TASK}", *options.split(), agent=QUICK)
    for count in (1, 2):
        job.wait_for("training from", count)
        for command in ("stop", "resume", "stop", "resume"):
            tell(cluster, command, job.id)
    seen = re.findall("tasks: .*", job.wait_for("training from", 3))
    assert len(seen) >= 3 and len({*seen}) == 1 and job.log.count("training from 0 ") == 1


@pytest.mark.full
@pytest.mark.parametrize("flavor", EXTREMES)
def test_tasks_that_nothing_tells_of_are_counted_and_keep_the_dependent_waiting(start_cluster, flavor):
    cluster = start_cluster(flavor)
    array = cluster.start(TASK, "--array=0,1,5,20%1", agent=QUICK)
    after = waiter(cluster, f"afterok:{array.id}")
    reach(array, "training", *["queued"] * 3)
    cluster.run("scancel", f"{array.id}_5")
    array.cancel()
    until(lambda: is_doomed(after), 90, after.record)
    assert "1 forgotten by Slurm" in tell(cluster, "status", array.id).stdout
    order(array, "finish", 0, 1, 20)
    done = tell(cluster, "resume", array.id, check=False)
    assert done.returncode == 1 and "1 more of its tasks" in done.stderr and "cannot start" in done.stderr
    reach(array, *["finished"] * 3)
    until(lambda: is_doomed(after), 90, after.record)


@pytest.mark.full
@pytest.mark.parametrize("flavor", EXTREMES)
def test_a_stopped_task_that_is_submitted_by_hand_still_counts_for_its_array(start_cluster, flavor):
    cluster = start_cluster(flavor)
    array = cluster.start(TASK, "--array=0-1", agent=QUICK)
    after = waiter(cluster, f"afterok:{array.id}")
    order(array, "finish", 0)
    reach(array, "finished", "training")
    tell(cluster, "stop", array.id)
    run = status(cluster, f"{array.id}_1")["run"]
    by_hand = cluster.start(TASK, "--array=1", cwd=array.dir, env={"REQUEUE_BRIDGE_RUN_ID": run})
    cluster.job(f"{by_hand.id}_1", array.dir).wait_for(f"`bridge-agent resume {array.id}`")
    order(array, "finish", 1)
    reach(array, "finished", "finished")
    until(lambda: is_doomed(after), 90, after.record)
    tell(cluster, "resume", array.id)
    assert after.ending()[0] == "COMPLETED"
