"""Which job is requeued, how soon, and what is kept of it."""

import json
from datetime import datetime

import pytest

from tests.cluster.flavors import in_ci_on
from tests.cluster.jobs import COUNT, continued_from_its_save, warned, wrappers
from tests.rig.wait import until


def test_only_the_warned_task_of_an_array_is_requeued(any_cluster):
    array = any_cluster.start(f"srun {COUNT}", "--array=0-2", "--output=task-%a.log")
    until(lambda: len(array.ledger("training")) == 3, 120, "three tasks")
    # The last task has the array's own id, which could stand for them all.
    task = any_cluster.job(f"{array.id}_2", array.dir)
    assert warned(task).ending() == ("COMPLETED", 0, 1)
    assert continued_from_its_save(task)
    others = [(one["JobState"], one["Restarts"]) for one in array.records() if one["ArrayTaskId"] != "2"]
    assert others == [("RUNNING", "0")] * 2
    assert len({record["run"] for record in array.ledger("start")}) == 3


def test_a_heterogeneous_job_is_requeued_whole(any_cluster):
    job = any_cluster.start(f"#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n1\nsrun --het-group=0 {COUNT}")
    warned(job, "--batch").wait_for("may start again")
    # Only backfill starts such a job, and on an idle cluster backfill sleeps until some job changes.
    until(lambda: any_cluster.submit("#!/bin/sh").wait_end() and "counted to" in job.log, 120, "the next attempt")
    job.wait_end()
    assert [(part["JobState"], part["Restarts"]) for part in job.records()] == [("COMPLETED", "1")] * 2, job.log
    assert continued_from_its_save(job)


def eligible_after(job):
    job.wait_for("may start again")
    # Slurm sets the time only when the attempt is over.
    record = until(lambda: (now := job.record())["JobState"] != "COMPLETING" and now, 60, "the attempt to end")
    return (datetime.fromisoformat(record["EligibleTime"]) - datetime.fromisoformat(record["SubmitTime"])).seconds


@pytest.mark.parametrize("flavor", ["22.05-cgroup", "24.11-cgroup"])
def test_fast_restart(start_cluster, flavor):
    cluster = start_cluster(flavor, cred_expire=None)
    fast, off = (cluster.start(f"srun {COUNT}", agent=agent) for agent in ("", "--restart-delay off"))
    assert eligible_after(warned(fast)) < 30
    assert eligible_after(warned(off)) > 120
    assert fast.ending() == ("COMPLETED", 0, 1)
    assert continued_from_its_save(fast)
    assert off.record()["JobState"] == "PENDING"


def test_fast_restart_yields_to_the_sites_delay(start_cluster):
    parameters = "batch_sched_delay=0,requeue_delay=100"
    cluster = start_cluster("24.11-cgroup", cred_expire=None, conf={"SchedulerParameters": parameters})
    assert eligible_after(warned(cluster.start(f"srun {COUNT}"))) >= 100


def test_a_requeue_that_times_out_is_not_made_twice(cluster):
    lost_answer = '[ "$1" = requeue ] || { real "$@"; exit; }; real "$@"; echo "Socket timed out" >&2; exit 1'
    job = cluster.submit(f"{wrappers(cluster, scontrol=lost_answer)}exec bridge-agent run -- srun {COUNT}")
    assert (warned(job).ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"])
    assert "Socket timed out; trying again" in job.log


def test_a_requeue_that_only_claims_success_is_loud(cluster):
    head = wrappers(cluster, scontrol='[ "$1" = requeue ] || real "$@"')
    job = cluster.submit(f"{head}exec bridge-agent run -- srun {COUNT}", "--time=1")
    warned(job).wait_for("the job could NOT be continued: scontrol reported success")
    assert job.ledger("checkpoint")[0]["path"] in job.log.partition("NOT be continued")[2]
    assert job.wait_end()["JobState"] in ("FAILED", "TIMEOUT")


def test_a_controller_that_limits_its_rate(start_cluster):
    cluster = start_cluster("24.11-cgroup", conf={"SlurmctldParameters": "rl_enable,rl_bucket_size=2,rl_refill_rate=1"})
    job = warned(cluster.start(COUNT), "--batch")
    assert job.ending() == ("COMPLETED", 0, 1)
    assert continued_from_its_save(job)
    assert "RPC rate limit exceeded" in cluster.daemon_logs(lines=10_000)


@in_ci_on("24.11-cgroup")
def test_every_attempts_log_is_kept_and_history_names_it(any_cluster):
    body = f'echo "out $REQUEUE_BRIDGE_ATTEMPT"; echo "err $REQUEUE_BRIDGE_ATTEMPT" >&2; srun {COUNT} --attempts 3'
    job = any_cluster.start(body, "--output=my log", "--error=errors", "--job-name=my job")
    for count in (1, 2):
        job.wait_for("counting", count)
        job.signal()
    assert job.ending() == ("COMPLETED", 0, 2)
    errors = "".join(path.read_text() for path in job.dir.glob("errors*"))
    assert all(f"err {attempt}\n" in errors for attempt in (1, 2, 3))

    def history(*words):
        return any_cluster.run("bridge-agent", "history", *words, cwd=job.dir).stdout

    [run] = json.loads(history("--json"))
    assert (run["name"], run["job"], run["attempts"], run["state"]) == ("my job", job.id, 3, "finished")
    assert run["run"] in history()
    attempts = json.loads(history(job.id, "--json"))["attempts"]
    for number, attempt in enumerate(attempts, 1):
        assert f"out {number}\n" in (job.dir / attempt["log"]).read_text()
        assert attempt["log"] in history(run["run"])
    for attempt, following in zip(attempts, attempts[1:]):
        assert attempt["stopped_by"] == "warning signal"
        assert attempt["last_step"] == following["first_step"]
        assert 0 < attempt["save_seconds"] < attempt["lost_seconds"]


def test_a_full_state_disk_does_not_block_the_requeue(cluster):
    disk = cluster.small_disk("4M")
    job = cluster.start(
        "[ $REQUEUE_BRIDGE_ATTEMPT = 1 ] || exit 0\n"
        # The file system gives back what it had reserved for a large write, so small ones follow.
        f"cat /dev/zero > {disk}/filler; sync {disk}/filler\n"
        f"dd if=/dev/zero of={disk}/filler bs=1k oflag=append,dsync conv=notrunc\n"
        "for i in {1..9}; do bridge-requeue --checkpoint . --note $(printf %04000d $i) --step $i; done",
        agent=f"--state-dir {disk}",
    )
    job.wait_for("may start again")
    (disk / "filler").unlink()
    assert job.ending() == ("COMPLETED", 0, 1), job.log
    assert "make room on that disk" in job.log
