"""Continuing a run in another job: the agent's follow-ups, and --run-id."""

import pytest

from tests.cluster.flavors import in_ci_on
from tests.cluster.jobs import COUNT, follow_up_of, warned, wrappers
from tests.rig.cluster import VERSIONS
from tests.rig.wait import until

SAME = ("JobName", "WorkDir", "Partition", "TimeLimit", "NumNodes", "NumTasks", "NumCPUs", "CPUs/Task", "Comment")


def saved_step(job):
    return job.ledger("checkpoint")[0]["step"]


def jobs(cluster, *states):
    return cluster.run("squeue", "-h", "-t", ",".join(states), "-o", "%i", "-u", "alice").stdout.split()


@in_ci_on(*VERSIONS)
def test_a_follow_up_is_the_same_job_and_the_same_run(any_cluster):
    words = ["two words", "it's $HOME; `id`", "--flag"]
    options = ("--no-requeue", "-N2", "--ntasks-per-node=2", "-c2", "--mem=300M", "--time=50", "-J", "a b", "-p", "low")
    body = f'#SBATCH --comment=kept\nprintf "<%s>" "$@" "$MINE"; echo; srun -N1 -n1 -w "$SLURMD_NODENAME" {COUNT}'
    job = any_cluster.start(body, *options, args=words, env={"MINE": "variable"})
    assert "continues by follow-up job" in job.wait_for("counting")
    follow_up = follow_up_of(warned(job))
    assert job.ending() == follow_up.ending() == ("COMPLETED", 0, 0), follow_up.log
    first, second = job.record(), follow_up.record()
    assert [first[name] for name in (*SAME, "MinMemoryNode")] == [second[name] for name in (*SAME, "MinMemoryNode")]
    assert "".join(f"<{word}>" for word in (*words, "variable")) in follow_up.log
    assert f"counted to {saved_step(job)}\n" in follow_up.log
    assert job.outcomes() == ["followed", "finished"]


@in_ci_on("24.11-linuxproc")
def test_follow_ups_of_an_array_task_keep_its_index_and_its_log(any_cluster):
    options = ("--array=7", "--output=task-%a.log")
    job = any_cluster.start(f"srun {COUNT} --attempts 3", *options, agent="--via follow-up")
    until(lambda: job.ledger("training"), 120, "the task")
    for count in (1, 2):
        until(lambda count=count: job.log.count("counting") == count, 120, lambda: job.log)
        any_cluster.run("scancel", "--signal=USR1", "--state=RUNNING", "--user=alice")
    until(lambda: "counted to" in job.log, 120, lambda: job.log)
    assert [record["job"].partition("_")[2] for record in job.ledger("start")] == ["7"] * 3
    assert len({record["run"] for record in job.ledger("start")}) == 1


def test_a_command_with_the_jobs_id_node_and_time_in_it_resumes(cluster):
    words = '--out "runs/$SLURM_JOB_ID/$(date +%F_%T)" --host "$SLURMD_NODENAME" --data "$(mktemp -d -p .)"'
    job = cluster.start(f'srun python "$WORKLOADS/week.py" {words}', "--no-requeue")
    job.wait_for("training from 0")
    cluster.run("scancel", "--signal=USR1", "--batch", job.id)
    follow_up = follow_up_of(job)
    assert f"training from {saved_step(job)} " in follow_up.wait_for("training from")
    # srun passes stdout and stderr on separately, so their lines come in any order.
    follow_up.wait_for("(the job's id and a time within the attempt)")


def test_an_sbatch_that_times_out_makes_one_follow_up(cluster):
    head = wrappers(cluster, sbatch='real "$@"; echo "Socket timed out on send/recv operation" >&2; exit 1')
    job = cluster.submit(f"{head}exec bridge-agent run -- srun {COUNT}", "--no-requeue")
    assert follow_up_of(warned(job)).ending() == ("COMPLETED", 0, 0)
    assert len(jobs(cluster, "PENDING", "RUNNING", "COMPLETING", "COMPLETED", "FAILED")) == 2


@pytest.mark.parametrize("moment", ["sbatch", "scontrol"])
def test_a_follow_up_does_not_outlive_a_cancel_of_its_parent(cluster, moment):
    """The cancel comes just after the follow-up is submitted, or just after it is released."""
    cancel = 'real "$@" || exit; [[ -e $HOME/armed && $1 =~ hold|release ]] && scancel 1; :'
    job = cluster.submit(
        f"{wrappers(cluster, **{moment: cancel})}exec bridge-agent run -- srun {COUNT}", "--no-requeue"
    )
    job.wait_for("counting")
    (cluster.home() / "armed").touch()
    assert warned(job).ending()[0] == "CANCELLED"
    until(lambda: not jobs(cluster, "PENDING", "RUNNING", "COMPLETING"), 120, "an empty queue")
    assert len(job.ledger("start")) == 1


@in_ci_on(*VERSIONS)
def test_a_preempted_job_that_cannot_be_requeued_is_followed(any_cluster):
    started = [any_cluster.start(f"srun {COUNT}", "--no-requeue", "-p", partition) for partition in ("low", "grace")]
    for job in started:
        job.wait_for("counting")
    any_cluster.preempt()
    for job in started:
        follow_up = follow_up_of(job)
        assert follow_up.ending() == ("COMPLETED", 0, 0), follow_up.log
        assert f"counted to {saved_step(job)}\n" in follow_up.log


def test_what_cannot_be_reproduced_is_said_at_the_start(cluster):
    arguments = cluster.submit('#!/bin/bash\nexec bridge-agent run --via follow-up -- echo trained "$1"', args=["x"])
    options = cluster.start("echo trained", "--contiguous", agent="--via follow-up")
    off = cluster.start("echo trained", "--no-requeue", agent="--via requeue")
    auto = cluster.start(COUNT, "--no-requeue", "--contiguous")
    for job, remedy in ((arguments, "make its first line"), (options, "as #SBATCH lines"), (off, "#SBATCH --requeue")):
        assert job.ending() == ("FAILED", 125, 0)
        assert remedy in job.log and "trained" not in job.log
    assert "continues by nothing: it will save and stop" in auto.wait_for("counting")
    assert warned(auto, "--batch").ending() == ("FAILED", 125, 0)
    assert auto.ledger("checkpoint")[0]["path"] in auto.log
    assert not jobs(cluster, "PENDING")


def test_run_id_continues_a_run_once_its_job_is_gone(cluster):
    first = cluster.start(f"{COUNT} --periodic", agent="--run-id mine")
    first.wait_for("counting")
    early = cluster.start(COUNT, agent="--run-id mine", cwd=first.dir)
    assert early.ending() == ("FAILED", 125, 0)
    assert f"belongs to job {first.id}, which is still alive" in early.log
    stranger = cluster.start(f"{COUNT} --attempts 1", cwd=first.dir)
    assert "counted to 0\n" in stranger.wait_for("counted to")
    later = cluster.start(
        f"{COUNT} --periodic", f"--dependency=afterany:{first.id}", env={"REQUEUE_BRIDGE_RUN_ID": "mine"}, cwd=first.dir
    )
    first.cancel()
    assert later.ending() == ("COMPLETED", 0, 0)
    assert "counted to 1\n" in later.log


@pytest.mark.parametrize("flavor", VERSIONS)
def test_a_follow_up_asks_for_no_more_and_no_less(start_cluster, flavor):
    cluster = start_cluster(flavor, gpus=2)
    fields = ("NumCPUs", "OverSubscribe", "Exclusive", "ExcNodeList", "TresPerNode")
    for options in (["--gpus-per-node=1", "--exclude=node1"], ["--exclusive"], ["--gres=gpu:1", "--exclusive=user"]):
        job = cluster.start(f"srun {COUNT}", "--no-requeue", *options)
        follow_up = follow_up_of(warned(job))
        assert follow_up.ending() == ("COMPLETED", 0, 0), follow_up.log
        first, second = job.record(), follow_up.record()
        assert [first.get(name) for name in fields] == [second.get(name) for name in fields]


@pytest.mark.parametrize("flavor", VERSIONS)
def test_a_limit_that_was_cut_is_asked_for_in_full_again(start_cluster, flavor):
    cluster = start_cluster(flavor)
    wall = ("ReservationName=r", "StartTime=now+10minutes", "Duration=600", "Nodes=ALL", "Users=root")
    cluster.run("scontrol", "create", "reservation", *wall, user="root")
    jobs = [cluster.start(f"#SBATCH --time=60\nsrun {COUNT}", "--no-requeue", "--time-min=3")]
    if cluster.version == "26.05":
        jobs.append(cluster.start(f"#SBATCH --time=20\nsrun {COUNT}", "--no-requeue", "--time-min=3", "--time=60"))
    for job in jobs:
        job.wait_for("counting")
        assert job.record()["TimeLimit"] <= "00:10:00"
    # Only a pending job shows what it asks for: backfill may start one with its minimum, even on an empty cluster.
    partition = f"PartitionName={jobs[0].record()['Partition']}"
    cluster.run("scontrol", "update", partition, "State=DOWN", user="root")
    follow_ups = [follow_up_of(warned(job)) for job in jobs]
    for record in (job.record() for job in follow_ups):
        assert (record["JobState"], record["TimeLimit"], record["TimeMin"]) == ("PENDING", "01:00:00", "00:03:00")
    cluster.run("scontrol", "update", partition, "State=UP", user="root")
    for job in follow_ups:
        assert job.ending() == ("COMPLETED", 0, 0), job.log


def test_a_queue_that_is_full_for_a_while_is_waited_out(cluster):
    """The limit needs an accounting database, so its refusal is given here in sbatch's words."""
    refusal = (
        "sbatch: error: QOSMaxSubmitJobPerUserLimit\nsbatch: error: Batch job submission failed: Job violates "
        "accounting/QOS policy (job submit limit, user's size and/or time limits)"
    )
    head = wrappers(cluster, sbatch=f'[ -e $HOME/drained ] && real "$@" && exit; echo "{refusal}" >&2; exit 1')
    job = cluster.submit(f"{head}exec bridge-agent run -- srun {COUNT}", "--no-requeue")
    job.wait_for("counting from")
    job.signal()
    until(lambda: job.log.partition("continuing")[2].count("MaxSubmit") > 7, 120, lambda: job.log)
    (cluster.home() / "drained").touch()
    assert follow_up_of(job).ending() == ("COMPLETED", 0, 0)


@pytest.mark.parametrize("flavor", VERSIONS)
def test_jobs_that_depend_on_this_one_wait_for_the_run(start_cluster, flavor):
    cluster = start_cluster(flavor)
    body = f"set -e\nsrun {COUNT}\nsleep 3\ntouch done-$SLURM_ARRAY_TASK_ID"
    job = cluster.start(body, "--no-requeue", "-J", "mine")
    array = cluster.start(body, "--no-requeue", "--array=1-2", cwd=job.dir)

    def waiter(file, *options):
        return cluster.submit(f"#!/bin/sh\ntest -e {file}", *options, cwd=job.dir)

    waiters = [
        waiter("done-", f"--dependency=afterok:{job.id}"),
        waiter("done-", f"--dependency=afterany:{job.id}", "--array=1-3"),
        waiter("done-", "--dependency=singleton", "-J", "mine"),
        waiter("done-1 -a -e done-2", f"--dependency=afterok:{array.id}"),
    ]
    until(lambda: len(job.ledger("training")) == 3, 120)
    cluster.run("scancel", "--signal=USR1", "--state=RUNNING", "--user=alice")
    for one in waiters:
        one.wait_end()
        assert {record["JobState"] for record in one.records()} == {"COMPLETED"}, job.log
