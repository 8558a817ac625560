"""The owner's commands, given on the login node from another directory."""

import json

import pytest

from tests.cluster.jobs import follow_up_of, nothing_is_left, refusal, status, tell, wrappers
from tests.rig.cluster import VERSIONS
from tests.rig.wait import until

WEEK = 'srun python "$WORKLOADS/week.py" "$@"'


def resumed(job):
    return job.cluster.job(tell(job.cluster, "resume", job.id).stdout.split()[-1], job.dir)


@pytest.mark.parametrize("flavor", VERSIONS)
def test_a_run_is_saved_stopped_and_resumed_as_it_was_submitted(start_cluster, flavor):
    cluster = start_cluster(flavor)
    before = cluster.submit("#!/bin/sh\n")
    options = ("--time=30", "--cpus-per-task=2", "--mem=300M", "--job-name=a $(b)", "--exclude=" + cluster.nodes[0])
    agent = f"--state-dir={cluster.folder()}/state --alert 'cat >> alerts'"
    body = f"#SBATCH --dependency=afterok:{before.id}\n{WEEK}"
    job = cluster.start(body, *options, agent=agent, args=["one word", "$x"], env={"RATE": "0.1"})
    job.wait_for("training from 0 with ['one word', '$x'] and 0.1")
    first = until(lambda: (row := status(cluster, job.id))["steps_per_second"] and row, 60, lambda: job.log)
    assert first["state"] == "training" and 0 < first["next_stop_seconds"] < 1800
    assert [(row["job"], row["run"]) for row in status(cluster)] == [(job.id, first["run"])]
    assert "is alive" in refusal(cluster, "resume", first["run"])
    for command in ("status", "save", "stop", "resume", "clean"):
        assert "belongs to another user" in refusal(cluster, command, job.id, user="bob")
        assert "belongs to another user" in refusal(cluster, command, first["run"], agent.split()[0], user="bob")

    with open(tell(cluster, "save", job.id).stdout.split()[-1]) as file:
        assert int(file.read()) >= first["step"]
    with open(tell(cluster, "stop", first["run"]).stdout.split()[-1]) as file:
        step = int(file.read())
    assert [row["state"] for row in status(cluster)] == ["stopped"] and "has ended" in refusal(cluster, "save", job.id)
    job.cancel()
    assert job.ending()[0] == "CANCELLED" and status(cluster) == []
    assert status(cluster, job.id)["state"] == "stopped"

    # The script's file may be gone, or be another's by now.
    (job.dir / "job.sh").write_text("#!/bin/sh\nexit 9\n")
    again = resumed(job)
    assert "is alive" in refusal(cluster, "resume", job.id)
    again.wait_for(f"training from {step} with ['one word', '$x'] and 0.1")
    same = ("JobName", "TimeLimit", "CPUs/Task", "MinMemoryNode", "ExcNodeList", "WorkDir")
    assert [again.record()[name] for name in same] == [job.record()[name] for name in same]
    (job.dir / "finish").touch()
    assert again.ending() == ("COMPLETED", 0, 0)
    assert "has finished" in refusal(cluster, "resume", again.id)
    assert json.loads((job.dir / "alerts").read_text())["event"] == "finished"
    whole = json.loads(tell(cluster, "history", "--json", job.id).stdout)
    assert [one["outcome"] for one in whole["attempts"]] == ["stopped", "finished"] and whole["seconds"]["idle"] > 0
    assert not list(cluster.shared.glob("*/state/runs/*/desk/submission.json"))


@pytest.mark.parametrize("via", ["requeue", "follow-up"])
def test_a_run_that_waits_in_the_queue_is_stopped_too(cluster, via):
    # Without a home, the job's record alone leads to the run.
    job = cluster.start(WEEK, agent=f"--via={via} --restart-delay=1h", env={"HOME": "/nowhere"})
    job.wait_for("training from")
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN", user="root")
    job.signal("USR1", "--batch")
    waiting = job if via == "requeue" else follow_up_of(job)
    row = until(lambda: (row := status(cluster, waiting.id))["state"] == "queued" and row, 60, lambda: job.log)
    assert tell(cluster, "save", job.id).stdout.split()[-1] == row["checkpoint"]
    assert "is alive" in refusal(cluster, "clean", "--yes", job.id)
    tell(cluster, "stop", job.id)
    assert waiting.record()["Priority"] == "0" and job.outcomes()[-1] == "stopped"

    again = resumed(job)
    assert status(cluster, again.id)["state"] == "queued" and [one["job"] for one in status(cluster)] == [waiting.id]
    # As if the stop's hold had come too late.
    (job.dir / f".requeue-bridge/runs/{row['run']}/desk/stop-{again.id}").touch()
    cluster.run("chown", "-R", "alice", job.dir, user="root")
    cluster.run("scontrol", "update", "PartitionName=main", "State=UP", user="root")
    until(lambda: status(cluster, job.id)["state"] == "stopped", 60, lambda: again.log)
    assert job.outcomes()[1:] == ["stopped"] * 2 and len(job.ledger("training")) == 1
    resumed(again).wait_for(f"training from {row['checkpoint_step']}")


def test_a_run_is_resumed_after_slurm_has_forgotten_it(start_cluster):
    cluster = start_cluster(conf={"MinJobAge": 2})
    job = cluster.submit(
        '#!/bin/bash\nexec bridge-agent run --run-id "$SLURM_JOB_ID-a" --state-dir "state-$SLURM_JOB_ID" '
        "-- python $WORKLOADS/week.py\n"
    )
    job.wait_for("training from")
    saved = tell(cluster, "save", job.id).stdout.split()[-1]
    job.cancel()
    until(lambda: not cluster.run("squeue", "-h", "-t", "all").stdout, 180, lambda: "Slurm to forget the job")
    assert status(cluster, job.id)["state"] == "cancelled"
    with open(saved) as file:
        resumed(job).wait_for(f"training from {file.read()}")


def test_a_run_is_resumed_from_an_earlier_checkpoint(cluster):
    job = cluster.start(WEEK)
    job.wait_for("training from")
    with open(path := tell(cluster, "save", job.id).stdout.split()[-1]) as file:
        step = int(file.read())
    assert "stop" in refusal(cluster, "resume", job.id, "--from", step)
    until(lambda: status(cluster, job.id)["step"] > step + 2, 60, lambda: job.log)
    tell(cluster, "stop", job.id)
    earlier, later = json.loads(tell(cluster, "checkpoints", job.id, "--json").stdout)
    assert (earlier["path"], earlier["sound"], later["sound"]) == (path, True, True) and later["step"] > step
    again = cluster.job(tell(cluster, "resume", job.id, "--from", step).stdout.split()[-1], job.dir)
    again.wait_for(f"training from {step} ")


def test_one_task_of_an_array_is_stopped_and_resumed(cluster):
    array = cluster.start(WEEK, "--array=0-1")
    tasks = [cluster.job(f"{array.id}_{index}", array.dir) for index in range(2)]
    for task in tasks:
        task.wait_for("training from")
    assert sorted(row["job"] for row in status(cluster, array.id)) == [task.id for task in tasks]
    assert "name one" in refusal(cluster, "checkpoints", array.id)
    run = status(cluster, tasks[0].record()["JobId"])["run"]
    tell(cluster, "stop", tasks[1].id)
    again = resumed(tasks[1])
    again.wait_for("training from", 2)
    assert again.id == tasks[1].id and again.log.count("training from 0 ") == 1
    assert sorted(row["job"] for row in status(cluster)) == sorted([tasks[0].id, again.id])
    assert status(cluster, run)["attempt"] == 1


@pytest.mark.parametrize("flavor", VERSIONS)
def test_usual_resources_are_asked_for_again(start_cluster, flavor):
    cluster = start_cluster(flavor, gpus=2)
    for options in ("-n1 -c2", "--gres=gpu:1 --mem-per-gpu=100", "--mem=0", "-n2 --gpus-per-task=1"):
        job = cluster.start("exit 3", *options.split())
        job.ending()
        again = resumed(job)
        assert again.ending() == ("FAILED", 3, 0), options
        first, second = (one.record().get("AllocTRES") or one.record()["TRES"] for one in (job, again))
        assert first == second, options


def test_a_chain_of_jobs_does_not_undo_a_stop(cluster):
    options = "--run-id week --alert 'cat >> alerts'"
    job = cluster.start(WEEK, agent=options)
    chained = cluster.start(WEEK, f"--dependency=afterany:{job.id}", agent=options, cwd=job.dir)
    job.wait_for("training from")
    assert cluster.start(WEEK, agent=options, cwd=job.dir).ending() == ("FAILED", 125, 0)
    tell(cluster, "save", "week")
    # A squeue that refuses must not make a live run look dead.
    path = wrappers(cluster, squeue="echo 'Access/permission denied' >&2; exit 1").split("PATH=")[1].split(":")[0]
    tell(cluster, "clean", "--everything", "-y", "week", check=False, env={"PATH": f"{path}:{cluster.venv}/bin"})
    tell(cluster, "stop", "week")
    assert chained.record()["JobState"] == "PENDING"
    job.cancel()
    assert chained.ending() == ("FAILED", 124, 0) and "it stays stopped" in chained.log
    assert job.outcomes() == ["stopped"] and not (job.dir / "alerts").exists()


def test_jobs_that_have_no_run_and_runs_that_cannot_be_submitted_again(cluster):
    held = cluster.start(WEEK, "--hold")
    assert (
        status(cluster, held.id)["state"] == "held" and "held before its start" in tell(cluster, "stop", held.id).stdout
    )
    assert "nothing to save" in refusal(cluster, "save", held.id)
    assert "no run or job 999" in refusal(cluster, "status", "999")
    job = cluster.submit('#!/bin/bash\nexec bridge-agent run -- false "$@"\n', args=["unknown"])
    assert job.ending() == ("FAILED", 1, 0) and "bridge-agent resume" not in job.log
    assert "arguments are unknown" in refusal(cluster, "resume", job.id)


def test_status_goes_by_the_disk_when_slurm_is_away(start_cluster):
    cluster = start_cluster(conf={"MessageTimeout": 2})
    job = cluster.start(WEEK)
    until(lambda: "training from" in job.log and status(cluster, job.id)["step"], 60, lambda: job.log)
    cluster.stop_controller()
    assert status(cluster, job.id)["state"] == status(cluster)[0]["state"] == "training"
    assert "Slurm does not answer" in tell(cluster, "clean", "--everything", "-y", job.id, check=False).stderr
    assert job.ledger("start")


def test_an_alert_that_hangs_changes_nothing(cluster):
    job = cluster.start(WEEK, agent="--recover --alert 'sleep 3600'")
    job.wait_for("training from")
    tell(cluster, "save", job.id)
    (job.dir / "crash").touch()
    job.wait_for("training from", 2)
    job.signal("USR1", "--batch")
    job.wait_for("training from", 3)
    (job.dir / "finish").touch()
    assert job.ending() == ("COMPLETED", 0, 1) and "was ended after 20s" in job.log and nothing_is_left(cluster)


def test_a_dead_first_node_is_an_alert_and_so_is_a_lost_ledger(cluster):
    job = cluster.start(WEEK, agent="--alert 'cat >> alerts'")
    job.wait_for("training from")
    tell(cluster, "save", job.id)
    cluster.fail_node(job.record()["BatchHost"])
    alerts = job.dir / "alerts"
    until(lambda: alerts.exists() and alerts.read_text(), 180, lambda: job.log)
    assert json.loads(alerts.read_text())["event"] == "recovered"
    broken = cluster.start(WEEK, agent="--state-dir=/proc/state --alert 'cat >> alerts'")
    assert broken.ending() == ("FAILED", 125, 0)
    assert "cannot keep the run's state" in json.loads((broken.dir / "alerts").read_text())["why"]
