"""pyxis's temporary containers: their removal is not cut short, and what is left of one fails no attempt."""

import re
import time

import pytest

from tests.cluster.jobs import continued_from_its_save, follow_up_of, nothing_is_left, warned, wrappers
from tests.rig.tools import HAVE_PYXIS, need
from tests.rig.wait import until

# Under linuxproc, a signal to a step reaches pyxis's removal too.
LINUXPROC = "22.05-linuxproc"
each_proctrack = pytest.mark.parametrize("flavor", ["22.05-cgroup", LINUXPROC])
WAITING = "waiting for pyxis"
OUTSTAYED = "outstayed --exit-grace"
GIVEN_UP = "warning: pyxis may leave a container"
STOPS_ONCE = "[ $REQUEUE_BRIDGE_ATTEMPT = 1 ] || exit 0; echo ready; exec sleep 3600"


@pytest.fixture(autouse=True)
def pyxis():
    need(HAVE_PYXIS, "pyxis and enroot are not installed", optional=True)


class SlowDisk:
    """Holds up one of enroot's commands on these nodes until `release`. enroot is a bash script, so it reads this."""

    def __init__(self, cluster, *nodes, command="rm"):
        self._folder = cluster.folder()
        for node in nodes:
            (self._folder / f"hold-{node}").touch()
        (self._folder / "env").write_text(f"""
            {command}() {{
                [[ $* == */pyxis_* ]] || {{ command {command} "$@"; return; }}
                local node=$(uname -n) who=${{PYXIS_VERSION:+pyxis}}
                echo "${{who:-agent}} began on $node" >> {self._folder}/events
                while [ -e {self._folder}/hold-$node ]; do sleep 0.1; done
                command {command} "$@" && echo "${{who:-agent}} finished on $node" >> {self._folder}/events
            }}
        """)
        self.env = {"BASH_ENV": self._folder / "env"}

    def events(self):
        path = self._folder / "events"
        return path.read_text().splitlines() if path.exists() else []

    def release(self):
        for path in self._folder.glob("hold-*"):
            path.unlink()


def count(cluster, arguments="", srun="", container=()):
    """The second attempt starts no container, so that what the nodes show is the first one's work."""
    command = f'srun {srun} {cluster.container("pyxis", "plain", *container)} python3 "$WORKLOADS/count.py" {arguments}'
    return f'[ $REQUEUE_BRIDGE_ATTEMPT = 1 ] || exec python "$WORKLOADS/count.py"\n{command}'


def beside_a_second_node(cluster):
    """The other node's task just exits when that one has saved."""
    task = """
        [ $SLURM_PROCID = 0 ] || { trap "" USR1; until [ -e saved ]; do sleep 0.1; done; exit 75; }
        python3 "$WORKLOADS/count.py"; touch saved; until [ -e leave ]; do sleep 0.1; done; exit 75
    """
    container = cluster.container("pyxis", "plain")
    return f"[ $REQUEUE_BRIDGE_ATTEMPT = 1 ] || exec python \"$WORKLOADS/count.py\"\nsrun {container} bash -c '{task}'"


def containers(cluster):
    return {node: names for node in cluster.nodes if (names := {p.name for p in cluster.enroot_data(node).glob("*")})}


def plant(cluster, node, *names):
    folders = [f"/run/enroot/data-20001/{name}/usr" for name in names]
    cluster.run("mkdir", "-p", *folders, node=node)


def first_of(job, *texts):
    return until(lambda: re.search("|".join(texts), job.log), 120, lambda: f"one of {texts}\n{job.log}")[0]


def went_on(job):
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    return continued_from_its_save(job)


@each_proctrack
def test_a_removal_may_outlast_the_exit_grace(start_cluster, flavor):
    cluster = start_cluster(flavor)
    disk = SlowDisk(cluster, "node1")
    job = warned(cluster.start(count(cluster), "-w", "node1", agent="--exit-grace 3s", env=disk.env))
    assert first_of(job, WAITING, OUTSTAYED) == WAITING
    disk.release()
    assert went_on(job)
    assert disk.events() == ["pyxis began on node1", "pyxis finished on node1"]
    assert OUTSTAYED not in job.log
    assert not containers(cluster)
    assert nothing_is_left(cluster)


def test_a_removal_on_another_node_may_outlast_the_exit_grace(start_cluster):
    cluster = start_cluster(LINUXPROC)
    disk = SlowDisk(cluster, "node2")
    env = {**disk.env, "SLURM_KILL_BAD_EXIT": 0}
    job = cluster.start(beside_a_second_node(cluster), "-N2", agent="--exit-grace 3s", env=env)
    (job.dir / "leave").touch()
    assert first_of(warned(job, "--batch"), WAITING, OUTSTAYED) == WAITING
    disk.release()
    assert went_on(job)
    assert "pyxis finished on node2" in disk.events()
    assert not containers(cluster)


@pytest.mark.parametrize("task", ["", "--linger"])
def test_a_slow_container_save_is_whole(start_cluster, task):
    cluster = start_cluster(LINUXPROC, conf={"KillWait": 120})
    disk = SlowDisk(cluster, "node1", command="mksquashfs")
    body = count(cluster, task, container=["--container-save=./saved.sqsh"])
    job = warned(cluster.start(body, "-w", "node1", agent="--exit-grace 3s", env=disk.env))
    assert first_of(job, WAITING, "continuing") == WAITING
    disk.release()
    assert went_on(job)
    assert "/usr/bin/python3" in cluster.run("unsquashfs", "-l", job.dir / "saved.sqsh").stdout
    assert not containers(cluster)


@each_proctrack
def test_a_hung_task_is_ended_and_its_container_removed_before_the_requeue(start_cluster, flavor):
    cluster = start_cluster(flavor)
    disk = SlowDisk(cluster, "node1")
    job = warned(cluster.start(count(cluster, "--linger"), "-w", "node1", agent="--exit-grace 1s", env=disk.env))
    assert first_of(job, WAITING, "continuing") == WAITING
    assert OUTSTAYED in job.log
    assert not [words for _, _, words in cluster.processes() if re.match(r"\S*python3 .*count.py", words)]
    assert job.record()["Restarts"] == "0"
    disk.release()
    assert went_on(job)
    assert not containers(cluster)
    assert nothing_is_left(cluster)


@each_proctrack
def test_a_removal_that_srun_ends_with_the_first_nodes_exit_is_finished(start_cluster, flavor):
    """By a follow-up job, which has another id, and so leaves the first one's containers alone."""
    cluster = start_cluster(flavor)
    disk = SlowDisk(cluster, "node2")
    job = warned(cluster.start(beside_a_second_node(cluster), "-N2", agent="--via follow-up", env=disk.env), "--batch")
    until(lambda: "pyxis began on node2" in disk.events(), 60, lambda: job.log)
    (job.dir / "leave").touch()
    job.wait_for("terminated with signal" if flavor == LINUXPROC else "Terminating StepId")
    disk.release()
    assert follow_up_of(job).ending() == ("COMPLETED", 0, 0)
    assert not containers(cluster)
    assert f"{'agent' if flavor == LINUXPROC else 'pyxis'} finished on node2" in disk.events()


def test_a_removal_that_never_ends_does_not_cost_the_requeue(start_cluster):
    cluster = start_cluster(LINUXPROC)
    disk = SlowDisk(cluster, "node1")
    job = cluster.start(count(cluster), "-w", "node1", "--time=1", agent="--exit-grace 3s", env=disk.env)
    job.wait_for("counting")
    end = int(cluster.run("squeue", "-hj", job.id, "-o%e", env={"SLURM_TIME_FORMAT": "%s"}).stdout)
    warned(job).wait_for("may start again")
    assert time.time() < end
    assert GIVEN_UP in job.log
    disk.release()
    assert went_on(job)
    assert not containers(cluster)


def test_a_removal_that_never_ends_is_given_up_within_kill_wait(start_cluster):
    cluster = start_cluster("22.05-cgroup", conf={"KillWait": 15})
    disk = SlowDisk(cluster, "node1")
    job = cluster.start(count(cluster), "-w", "node1", "-p", "low", agent="--exit-grace 2s", env=disk.env)
    job.wait_for("counting")
    cluster.preempt()
    job.wait_for("may start again")
    assert WAITING in job.log and GIVEN_UP in job.log
    disk.release()
    assert went_on(job)


def test_preemption_cuts_the_wait_short(start_cluster):
    cluster = start_cluster("22.05-cgroup", conf={"KillWait": 15})
    disk = SlowDisk(cluster, "node1")
    job = cluster.start(count(cluster), "-w", "node1", "-p", "low", agent="--exit-grace 3s", env=disk.env)
    assert first_of(warned(job), WAITING, OUTSTAYED) == WAITING
    cluster.preempt()
    job.wait_for("may start again")
    disk.release()
    assert went_on(job)


def test_a_grace_time_that_no_task_hears_cuts_the_wait_short(cluster):
    disk = SlowDisk(cluster, "node1")
    options = ("-w", "node1", "-p", "grace", "--no-requeue")
    job = cluster.start(count(cluster), *options, agent="--exit-grace 3s", env=disk.env)
    assert first_of(warned(job), WAITING, OUTSTAYED) == WAITING
    cluster.preempt()
    follow_up = follow_up_of(job)
    disk.release()
    assert follow_up.ending() == ("COMPLETED", 0, 0)
    assert "counted to" in follow_up.log


@pytest.mark.parametrize("node", ["node1", "node2"])
def test_a_run_survives_what_a_nodes_crash_leaves(start_cluster, node):
    cluster = start_cluster(enroot_on_disk=True)
    task = """
        [ $SLURM_PROCID = 0 ] && exec python3 "$WORKLOADS/count.py" --periodic
        [ $REQUEUE_BRIDGE_ATTEMPT = 2 ] || { echo second node; sleep 3600; }
    """
    # The crash comes in step 1: the agent's own step takes the number 0, which alone would avoid that one's name.
    first = "[ $REQUEUE_BRIDGE_ATTEMPT = 2 ] || srun true"
    container = cluster.container("pyxis", "plain")
    job = cluster.start(f"set -e\n{first}\nsrun {container} bash -c '{task}'\nsrun {container} true", "-N2")
    job.wait_for("counting")
    job.wait_for("second node")
    cluster.fail_node(node)
    cluster.revive_node(node)
    assert job.ending() == ("COMPLETED", 0, 1), job.log
    assert f"removed what pyxis left of this job's containers: pyxis_{job.id}.1" in job.log
    assert f"counted to {job.ledger('checkpoint')[-1]['step']}\n" in job.log
    assert not containers(cluster)


def restart_with(job, leftovers):
    """Requeue the job from outside, and plant the leftovers when its first attempt is over."""
    cluster = job.cluster
    job.wait_for("ready")
    cluster.run("scontrol", "requeuehold", job.id)
    until(lambda: all(one["JobState"] == "PENDING" for one in job.records()), 60, "the first attempt to end")
    for node, names in leftovers.items():
        plant(cluster, node, *names)
    cluster.run("scontrol", "release", job.id)
    return job


def test_only_this_jobs_temporary_containers_are_removed(cluster):
    job = cluster.start(STOPS_ONCE, "-N2")
    n = job.id
    own = [f"pyxis_{n}.0", f"pyxis_{n}.12", f"pyxis_{n}_{n}.3"]
    other_jobs = {f"pyxis_{n}0.0", f"pyxis_9{n}.0", f"pyxis_{n}0_{n}0.0", f"pyxis_9_{n}.0", f"pyxis_{n}_{n}0.0"}
    named = {"pyxis_mine", f"pyxis_{n}_mine", f"pyxis_{n}.0.old", f"pyxis_{n}x0", f"pyxis_{n}.", f"my pyxis_{n}.0"}
    restart_with(job, dict.fromkeys(cluster.nodes, (*own, *other_jobs, *named)))
    assert job.ending() == ("COMPLETED", 0, 1), job.log
    assert containers(cluster) == dict.fromkeys(cluster.nodes, other_jobs | named)


def test_a_named_container_and_a_step_from_outside_keep_theirs(cluster):
    job = cluster.start(count(cluster, container=["--container-name=mine"]), "-w", "node1")
    job.wait_for("counting")
    # This step is not the workload's, so it lives until the requeue.
    inside = "sh -c 'trap \"ls /usr/bin/python3; exit\" TERM; echo up; while :; do sleep 0.1; done'"
    outside = f"srun --jobid={job.id} --overlap {cluster.container('pyxis', 'plain')} {inside} > outside 2>&1 &"
    cluster.run("bash", "-c", outside, cwd=job.dir)
    until(lambda: "up\n" in (job.dir / "outside").read_text(), 60, "the outside step")
    assert went_on(warned(job, "--batch"))
    assert "/usr/bin/python3\n" in (job.dir / "outside").read_text()
    assert "removed what pyxis left" not in job.log
    assert containers(cluster) == {"node1": {"pyxis_mine"}}


@pytest.mark.parametrize("flavor", ["22.05-cgroup", "24.11-cgroup"])
def test_the_jobs_own_settings_do_not_defeat_the_removal(start_cluster, flavor):
    cluster = start_cluster(flavor, conf={"KillOnBadExit": 1})
    folder = cluster.folder()
    logs = [folder / name for name in ("out", "err")]
    for path in logs:
        cluster.run("sh", "-c", f"echo mine > {path}")
    env = {
        "PYXIS_CONTAINER_IMAGE": "/missing.sqsh",
        "ENROOT_DATA_PATH": folder / "elsewhere",
        **dict(zip(("SLURM_STDOUTMODE", "SLURM_STDERRMODE"), logs)),
        **dict(zip(("SRUN_OUTPUT", "SRUN_ERROR"), logs)),
        "SLURM_OPEN_MODE": "t",
        "SLURM_LABELIO": 1,
        "SRUN_CPUS_PER_TASK": 64,
    }
    exports = " ".join(f"{name}={value}" for name, value in env.items())
    agent = f"exec {cluster.venv}/bin/bridge-agent run"
    script = f"#!/bin/bash\n{{}}\n{agent} {{}} -- bash -c '{STOPS_ONCE}'"
    jobs = [
        cluster.submit(script.format(f"export {exports}", ""), "-N2", "-n3", "--mem=500"),
        cluster.submit(script.format("", "--no-hooks"), "-N2", "--ntasks-per-node=2", "--export=NONE"),
        cluster.submit(script.format("export SLURM_EXPORT_ENV=ALL,PYXIS_CONTAINER_IMAGE=/missing.sqsh", ""), "-N2"),
    ]
    for job in jobs:
        restart_with(job, {node: [f"pyxis_{job.id}.1"] for node in cluster.nodes})
    for job in jobs:
        assert job.ending() == ("COMPLETED", 0, 1), job.log
        assert f"containers: pyxis_{job.id}.1\n" in job.log and GIVEN_UP not in job.log, job.log
    assert not containers(cluster)
    assert [path.read_text() for path in logs] == ["mine\n"] * 2


def test_an_array_task_leaves_its_siblings_containers(cluster):
    array = cluster.start(STOPS_ONCE, "--array=0-1", "--output=task-%a.log", "-w", "node1")
    until(lambda: len(array.ledger("start")) == 2, 60, "two tasks")
    ids = {one["ArrayTaskId"]: one["JobId"] for one in array.records()}
    task = restart_with(cluster.job(f"{array.id}_0", array.dir), {"node1": [f"pyxis_{n}.1" for n in ids.values()]})
    assert task.ending() == ("COMPLETED", 0, 1), task.log
    assert containers(cluster) == {"node1": {f"pyxis_{ids['1']}.1"}}


@pytest.mark.parametrize("flavor", ["22.05-cgroup", "24.11-cgroup"])
def test_every_part_of_a_heterogeneous_job_is_cleared(start_cluster, flavor):
    cluster = start_cluster(flavor)
    job = cluster.start(f"#SBATCH -n2 -w node1\n#SBATCH hetjob\n#SBATCH -n1 -w node2\n{STOPS_ONCE}")
    job.wait_for("ready")
    restart_with(job, {node: [f"pyxis_{one['JobId']}.1"] for node, one in zip(cluster.nodes, job.records())})
    # Only backfill starts such a job, and on an idle cluster backfill sleeps until some job changes.
    until(lambda: cluster.submit("#!/bin/sh").wait_end() and "finished" in job.outcomes(), 120, lambda: job.log)
    assert not containers(cluster), job.log
    assert GIVEN_UP not in job.log


def test_a_removal_that_fails_is_only_a_warning(cluster):
    head = wrappers(cluster, srun="echo 'srun: error: no steps today' >&2; exit 1")
    job = restart_with(cluster.submit(f"{head}exec bridge-agent run -- bash -c '{STOPS_ONCE}'"), {})
    assert job.ending() == ("COMPLETED", 0, 1), job.log
    assert f"{GIVEN_UP} of this job behind (srun: error: no steps today)" in job.log
