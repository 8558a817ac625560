"""Crashes, hangs and bad nodes on real Slurm."""

import re
from datetime import datetime

import pytest

from tests.cluster.flavors import in_ci_on
from tests.cluster.jobs import follow_up_of, nothing_is_left, wrappers
from tests.rig.agent import run
from tests.rig.cluster import VERSIONS
from tests.rig.night import LOOP as HERE
from tests.rig.night import results
from tests.rig.selection import full
from tests.rig.wait import until

SAVES = "--save-every 0.5s"
RECOVER = f"--recover {SAVES}"
LOOP, FIT = (f'python3 "$WORKLOADS/night_{name}.py"' for name in ("loop", "fit"))
BOTH = ("-N2", "--ntasks-per-node=1")
LONG = "--steps 100 --at 70 --rank 1"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return results(run(*HERE, "--step-seconds=0", cwd=tmp_path_factory.mktemp("alone"), check=True).stdout)


def first_errors(job):
    return [(one["rank"], one["node"], one["text"]) for one in job.ledger("failure")]


def nodes_of(job):
    return re.findall(r"^on (\S+)$", job.log, re.MULTILINE)


@pytest.mark.parametrize(
    ("mishap", "text"),
    [
        ("exception | tee out", "RuntimeError: the night's error"),
        full("exception --text 'and a teardown that hangs'", "RuntimeError: and a teardown that hangs"),
        full("kill", "it was killed by SIGKILL"),
        full("hang_with_the_gil", "it hung for .*"),
    ],
)
def test_lightning_goes_on_after_a_fault_on_the_second_node(cluster, runtime, mishap, text):
    srun = f"srun {cluster.container(runtime, 'plain')} {FIT} {LONG}"
    agent = RECOVER + " --hang-timeout 20s" * mishap.startswith("hang")
    job = cluster.start(f"{srun} {mishap}", *BOTH, agent=agent)
    assert (job.ending(600), job.outcomes()) == (("COMPLETED", 0, 0), ["finished"]), job.log
    [(rank, node, error)] = first_errors(job)
    assert (rank, node) == (1, "node2") and re.fullmatch(text, error), job.log
    assert re.search(r"resumed at step [1-9].*, exactly", job.log), job.log
    if mishap.startswith("hang"):
        assert re.search(r"stack of rank 1 on node2.*\n.* in hang_with_the_gil\n", job.log), job.log
        assert "stack of rank 0 on node1" in job.log and "rank 1 on node2 fell behind" in job.log
    if mishap == "kill":
        alone = cluster.submit(f"#!/bin/bash\n{srun} --step-seconds 0", *BOTH)
        assert alone.ending()[0] == "COMPLETED" and results(job.log) == results(alone.log) != set()
    assert nothing_is_left(cluster)


def test_what_is_left_on_any_node_is_cleared(any_cluster, expected):
    """The second node's task leaves a listener in a session of its own, which outlives its step under linuxproc."""
    listen = "import socket, time; s = socket.create_server(('127.0.0.1', 7000)); open('up', 'w'); time.sleep(3600)"
    peer = f'rm -f up; (setsid python3 -c "{listen}" > /dev/null 2>&1 &); until [ -e up ]; do sleep 0.1; done'
    body = f"""cat > peer <<'END'\n{peer}\nEND
        timeout 60 srun -N1 -n1 -w node2 bash peer || exit 9
        srun -N1 -n1 -w node1 {LOOP} exception_and_leave_a_listener"""
    job = any_cluster.start(body, *BOTH, agent=RECOVER, env={"MISHAP_PORT": 7000})
    assert (job.ending(), results(job.log)) == (("COMPLETED", 0, 0), expected), job.log
    assert first_errors(job) == [(0, "node1", "RuntimeError: the night's error")]


def test_a_pipe_hides_no_kill_that_comes_after_the_loop(any_cluster, expected):
    body = f"end=$([ $REQUEUE_BRIDGE_LAUNCH = 1 ] && echo --end=kill)\nsrun {LOOP} $end | tee out"
    job = any_cluster.start(f"set +eo pipefail\n{body}", agent=RECOVER)
    assert (job.ending(), results(job.log)) == (("COMPLETED", 0, 0), expected), job.log
    assert first_errors(job) == [(0, "node1", "it was killed by SIGKILL")], job.log


def test_the_kill_of_another_step_is_no_crash_of_the_training(cluster, expected):
    job = cluster.start(f"set +eo pipefail\nsrun {LOOP} | tee out\nsrun sh -c 'kill -9 $$' | cat", agent=RECOVER)
    assert (job.ending(), results(job.log), first_errors(job)) == (("COMPLETED", 0, 0), expected, []), job.log


def test_a_kill_that_the_script_has_got_over_does_not_explain_its_own_exit(cluster, expected):
    job = cluster.start(f"set -e\nsrun {LOOP} kill || REQUEUE_BRIDGE_STAGE=b srun {LOOP}\nexit 2", agent=RECOVER)
    assert (job.ending(), results(job.log), job.ledger("relaunch")) == (("FAILED", 2, 0), expected, []), job.log


def test_a_named_container_is_no_obstacle(cluster, expected):
    job = cluster.start(f"srun {cluster.container('pyxis', 'plain', '--container-name=a')} {LOOP} kill", agent=RECOVER)
    assert (job.ending(), results(job.log)) == (("COMPLETED", 0, 0), expected), job.log


def test_a_rank_that_slurm_kills_for_its_memory_is_launched_again(start_cluster, expected):
    conf = {"JobAcctGatherType": "jobacct_gather/linux", "JobAcctGatherParams": "OverMemoryKill"}
    cluster = start_cluster(conf={**conf, "JobAcctGatherFrequency": "task=1"})
    job = cluster.start(f"srun --mem=200M {LOOP} swell", "--mem=4G", agent=RECOVER)
    assert (job.ending(), results(job.log)) == (("COMPLETED", 0, 0), expected), job.log
    assert "out of memory" in first_errors(job)[0][2]


def test_a_deliberate_exit_of_the_second_rank_is_the_jobs_status(cluster):
    job = cluster.start(f"srun {cluster.container('apptainer', 'plain')} {FIT} exit --rank 1", *BOTH, agent=RECOVER)
    assert (job.ending(), job.ledger("relaunch")) == (("FAILED", 3, 0), []), job.log


def test_a_bug_gets_three_tries_in_one_allocation(cluster):
    job = cluster.start(f"srun {LOOP} exception --always", agent=RECOVER)
    assert (job.ending(), len(first_errors(job))) == (("FAILED", 1, 0), 3), job.log
    assert "the night's error" in cluster.run("bridge-agent", "history", job.id, cwd=job.dir).stdout


@in_ci_on("24.11-linuxproc")
def test_scancel_wins_between_two_launches(any_cluster):
    pause = "[ -e struck-5 ] && mkdir paused && until [ -e go ]; do sleep 0.1; done"
    head = wrappers(any_cluster, squeue=f'(cd "$SLURM_SUBMIT_DIR"; {pause}) 2> /dev/null; real "$@"')
    job = any_cluster.submit(f"{head}exec bridge-agent run --recover -- srun {LOOP} exception")
    until((job.dir / "paused").exists, 120, lambda: job.log)
    job.cancel()
    (job.dir / "go").touch()
    assert (job.ending()[::2], job.outcomes()) == (("CANCELLED", 0), ["cancelled"]), job.log
    assert "launch 1.2" not in job.log and nothing_is_left(any_cluster)


def test_scancel_wins_over_a_hang(cluster):
    job = cluster.start(f"srun {LOOP} hang", agent=f"{RECOVER} --hang-timeout 1h")
    until((job.dir / "struck-5").exists, 120, lambda: job.log)
    job.cancel()
    assert (job.ending()[::2], job.outcomes(), job.ledger("relaunch")) == (("CANCELLED", 0), ["cancelled"], [])


def test_with_too_little_time_for_a_launch_the_job_is_requeued(cluster, expected):
    slow_start = "((REQUEUE_BRIDGE_ATTEMPT > 1)) || sleep 35"
    job = cluster.start(f"{slow_start}; srun {LOOP} kill --at 25", "--time=2", agent=RECOVER)
    assert (job.ending(), results(job.log)) == (("COMPLETED", 0, 1), expected), job.log
    assert "too little time is left for a launch" in job.log and not job.ledger("relaunch")


def test_a_suspended_job_is_not_hung(cluster, expected):
    job = cluster.start(f"srun {LOOP} --step-seconds 1", agent=f"{RECOVER} --hang-timeout 10s")
    job.wait_for("training from")
    until(lambda: job.ledger("checkpoint"))
    cluster.run("scontrol", "suspend", job.id, user="root")
    cluster.run("sleep", "25")
    cluster.run("scontrol", "resume", job.id, user="root")
    (job.dir / "hurry").touch()
    assert (job.ending(), results(job.log)) == (("COMPLETED", 0, 0), expected)
    assert "hang" not in job.log.replace(str(job.dir), ""), job.log


BAD_NODE = f"echo on $SLURMD_NODENAME; srun {LOOP} exception --on node1 --at 5,10,15,20,25"


@pytest.mark.parametrize("own", [[], ["--exclude=spare"]], ids=["no list", "the user's list"])
@pytest.mark.parametrize("via", ["requeue", "follow-up"])
def test_a_node_on_which_failures_keep_starting_is_excluded(start_cluster, expected, via, own):
    cluster = start_cluster(conf={"NodeName": "spare CPUs=8 RealMemory=64000 NodeAddr=10.0.0.9 State=DOWN"})
    job = last = cluster.start(BAD_NODE, *own, agent=f"{RECOVER} --via {via}")
    if via == "follow-up":
        last = follow_up_of(job)
    assert (last.ending()[:2], results(last.log)) == (("COMPLETED", 0), expected), last.log
    assert (nodes_of(job)[:3], nodes_of(last)[-1], len(first_errors(job))) == (["node1"] * 3, "node2", 3)
    assert last.record()["ExcNodeList"] == "node1" + ",spare" * bool(own)


@in_ci_on(*VERSIONS)
def test_every_version_takes_the_exclusion_and_a_follow_up_keeps_it(any_cluster):
    job = any_cluster.start(f"{BAD_NODE} --steps 9999", agent=RECOVER)
    job.wait_for("on node2")
    job.wait_for("training from", 4)
    any_cluster.run("scontrol", "update", f"JobId={job.id}", "Requeue=0")
    job.signal()
    assert follow_up_of(job).record()["ExcNodeList"] == "node1"


def test_an_arrays_task_has_a_list_of_its_own(cluster):
    job = cluster.start(f"((SLURM_ARRAY_TASK_ID)) || exit 0; {BAD_NODE}", "--array=0-1%1", agent=RECOVER)
    job.wait_end()
    ends = {one["ArrayTaskId"]: (one["JobState"], one["ExcNodeList"]) for one in job.records()}
    assert ends == {"0": ("COMPLETED", "(null)"), "1": ("COMPLETED", "node1")}


@pytest.mark.parametrize("option", ["--exclude=node2", "--nodelist=node1", "--nodes=2", "--constraint=big"])
def test_a_node_that_the_job_cannot_do_without_stays(cluster, expected, option):
    cluster.run("scontrol", "update", "NodeName=node1", "AvailableFeatures=big", "ActiveFeatures=big", user="root")
    job = cluster.start(BAD_NODE.replace("srun", "srun -N1 -n1 -w node1"), option, agent=RECOVER)
    assert (job.ending(), results(job.log)) == (("COMPLETED", 0, 0), expected), job.log
    assert "node node1 seems to be at fault, but is not excluded" in job.log


@pytest.mark.parametrize(
    ("agent", "option"),
    [(RECOVER, "--no-kill"), (SAVES, "--requeue"), full(RECOVER, "--requeue"), full(SAVES, "--no-kill")],
)
def test_after_a_node_dies_lightning_goes_on_from_its_periodic_save(cluster, option, agent):
    srun = f"srun {cluster.container('apptainer', 'plain')}"
    job = cluster.start(f"{srun} {FIT} --steps 400 --step-seconds 0.3", *BOTH, option, agent=agent)
    job.wait_for("periodic save at step", 2)
    cluster.fail_node("node2")
    until(job.outcomes, 240, lambda: job.log)
    newest = job.ledger("checkpoint")[-1]["step"]
    (job.dir / "hurry").touch()
    cluster.revive_node("node2")
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    assert re.search(rf"resumed at step {newest}\b.*, exactly", job.log), job.log


def test_a_node_that_dies_unnoticed_is_found_while_srun_waits_for_it(cluster):
    srun = f"srun {cluster.container('apptainer', 'plain')}"
    job = cluster.start(f"{srun} {FIT} hang {LONG}", *BOTH, agent=RECOVER)
    until((job.dir / "struck-70").exists, 180, lambda: job.log)
    cluster.cut_power("node2")
    until(job.outcomes, 240, lambda: job.log)
    assert job.outcomes() == ["requeued"] and not job.ledger("relaunch"), job.log
    # Without a wait, Slurm may start it in the second of its requeue, which node1 would refuse for good.
    eligible = datetime.fromisoformat(job.record()["EligibleTime"])
    assert eligible.timestamp() > (job.dir / "struck-70").stat().st_mtime
    cluster.mark_down("node2")
    cluster.revive_node("node2")
    assert job.ending()[:2] == ("COMPLETED", 0) and re.search(r"resumed at step [1-9].*, exactly", job.log), job.log


def test_a_full_disk_shows_in_a_periodic_save_and_ends_nothing(cluster, expected):
    disk = cluster.small_disk("2M")
    job = cluster.start(f"srun {LOOP} wait_for_go --at 0 --step-seconds 0.2", agent=RECOVER, env={"CHECKPOINTS": disk})
    job.wait_for("training from")
    run("dd", "if=/dev/zero", f"of={disk}/filler", "bs=1k")
    (job.dir / "go").touch()
    assert (job.ending(), results(job.log)) == (("COMPLETED", 0, 0), expected), job.log
    assert re.search("warning: a periodic save failed.*No space left", job.log), job.log
