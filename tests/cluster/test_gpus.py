"""GPUs that Slurm allocates: those that die, those that only seem unfit, and the options that bind them."""

import re
from pathlib import Path

import pytest

from tests.cluster.jobs import COUNT, follow_up_of, warned
from tests.rig import tools
from tests.rig.cluster import VERSIONS
from tests.rig.scratch import FREEZER
from tests.rig.selection import full, full_except
from tests.rig.wait import until

TORCH = tools.VENV / "bin/python"
SCRIPT = '"$WORKLOADS/dying_gpu.py"'
DIES = f"python {SCRIPT}"
# Only nvidia-smi can tell that this has to do with a GPU.
CRASHES = f"{DIES} --error 'a plain error' --then ''"
LAUNCHERS = {
    "no srun": DIES,
    "srun": f"srun {DIES}",
    "torchrun": f"{TORCH} -m torch.distributed.run --standalone {SCRIPT}",
    "lightning": f"SLURM_JOB_NAME=bash {TORCH} {SCRIPT} --lightning",
    "no client": f"python -I {SCRIPT}",
}


def start(cluster, body, *options, has_smi=True, states=None, agent="--recover --restart-delay 2s", head=""):
    folder = cluster.folder()
    for node, state in (states or {}).items():
        cluster.run("tee", folder / node, input=state)
    path = f"{cluster.shared}/workloads/gpu_tools:" * has_smi + f"{cluster.venv}/bin:{tools.SYSTEM_PATH}"
    script = f"#!/bin/bash\n{head}\nexec bridge-agent run {agent} -- bash -e body\n"
    (folder / "body").write_text(body)
    return cluster.submit(script, *options, env={"GPU_STATES": folder, "PATH": path}, cwd=folder)


def result(job):
    """How it ended, how many launches failed, and which nodes it has left."""
    return job.ending(150)[0], len(job.ledger("failure")), job.record()["ExcNodeList"].replace("(null)", "")


@pytest.mark.parametrize("launcher", full_except([*LAUNCHERS][:4], "no srun"))
def test_its_errors_alone_show_a_dead_gpu(cluster, launcher):
    job = start(cluster, LAUNCHERS[launcher], "--gres=gpu:1", has_smi=False)
    assert result(job) == ("COMPLETED", 2, "node1") and "done on node2" in job.log, job.log
    assert [one["node"] for one in job.ledger("failure")] == ["node1"] * 2


@pytest.mark.parametrize("launcher", full_except(LAUNCHERS, "torchrun"))
def test_a_gpu_that_is_dead_from_the_first_launch(cluster, launcher):
    body = LAUNCHERS[launcher].replace("python -I", "[ $SLURMD_NODENAME = node2 ] || python -I")
    job = start(cluster, body, has_smi=False, states={"node1": "lost"})
    assert result(job) == ("COMPLETED", 2, "node1"), job.log


@pytest.mark.full
def test_a_dead_gpu_in_a_container(cluster, runtime):
    container = cluster.container(runtime, "bare", *["--cleanenv"] * (runtime != "pyxis"))
    job = start(cluster, f"srun {container} env GPU_STATES=$GPU_STATES python3 {SCRIPT}", "-G1", has_smi=False)
    assert result(job) == ("COMPLETED", 2, "node1") and "done on node2" in job.log, job.log


@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
@pytest.mark.full
def test_a_gpu_of_the_second_node_that_is_dead_from_the_first_launch(start_cluster, launcher):
    torchrun = f"{TORCH} -m torch.distributed.run --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=node1:29400"
    python = "python" if launcher == "srun" else f"{torchrun} --no-python env -u RANK python"
    body = f"srun {python} {SCRIPT} --on node2"
    job = start(start_cluster(nodes=3), body, "-N2", "--gres=gpu:1", has_smi=False, states={"node2": "lost"})
    assert result(job) == ("COMPLETED", 2, "node2") and "done on node3" in job.log, job.log


@pytest.mark.parametrize("state", full_except(["lost", "occupied", "reset", "no-driver"], "occupied"))
def test_a_node_that_fails_the_check_is_left_at_once(cluster, state):
    job = start(cluster, f"{CRASHES} --state {state}", "--gpus=1")
    assert result(job) == ("COMPLETED", 1, "node1") and "done on node2" in job.log, job.log
    assert "warning: on node1, " in job.log and not job.ledger("relaunch")


SHAPES = {
    "--gpus=5": {"node1 0,1,2,3", "node2 0"},
    "--ntasks-per-node=2 --gpus-per-task=1": {"node1 0,1", "node2 0,1"},
    "--gres=gpu:2 --gpu-bind=single:1": {"node1 0,1", "node2 0,1"},
    "--ntasks=4 --ntasks-per-gpu=2": None,
}


@pytest.mark.parametrize("shape", full_except(SHAPES, "--gpus=5"))
@pytest.mark.parametrize("flavor", full_except(VERSIONS, VERSIONS[0]))
def test_all_gpus_of_all_nodes_are_checked(start_cluster, flavor, shape):
    step = "srun --ntasks-per-node=1 -n2 --gres=none"
    body = f"unset SLURM_GPUS SLURM_NTASKS_PER_GPU SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK\n{step} {CRASHES} --on node2"
    job = start(start_cluster(flavor, nodes=3), body, "-N2", *shape.split())
    assert result(job) == ("COMPLETED", 1, "node2") and "done on node3" in job.log, job.log
    asked = set((job.dir / "asked").read_text().splitlines())
    assert asked >= (SHAPES[shape] or {"node1 0", "node2 0"}), asked


@pytest.mark.full
@pytest.mark.parametrize("nodes", [1, 2])
def test_an_nvidia_smi_that_cannot_be_killed(start_cluster, nodes):
    """SIGKILL does nothing to a frozen process, as to one that is stuck in a driver."""
    cluster, bad = start_cluster("22.05-linuxproc", nodes=3), f"node{nodes}"
    job = start(cluster, f"srun {CRASHES} --state stuck --on {bad}", f"-N{nodes}", "--gres=gpu:1")

    def stuck():
        found = (
            pid for pid, node, words in cluster.processes() if node == bad and re.match(r"\S*python3 .*smi", words)
        )
        return (job.dir / "struck").exists() and next(found, None)

    pid, cgroup = until(stuck, 120, lambda: job.log), Path(FREEZER, f"{cluster.shared.parent.name}-stuck")
    cgroup.mkdir()
    try:
        (cgroup / "cgroup.procs").write_text(str(pid))
        (cgroup / "freezer.state").write_text("FROZEN")
        job.wait_for(f"excluded from now on: {bad}")
    finally:
        (cgroup / "freezer.state").write_text("THAWED")
        until(lambda: not (cgroup / "cgroup.procs").read_text(), 60)
        cgroup.rmdir()
    assert result(job) == ("COMPLETED", 1, bad) and "nvidia-smi does not answer" in job.log, job.log


def test_a_false_alarm_costs_no_node(cluster):
    """Each job has a folder of its own, and so its own view of the GPUs."""
    jobs = {
        "no GPUs": start(cluster, f"{CRASHES} --state no-driver --on $SLURMD_NODENAME"),
        "broken all along": start(
            cluster,
            f"{CRASHES} --state no-driver --on $SLURMD_NODENAME",
            "-G1",
            states=dict.fromkeys(cluster.nodes, "no-driver"),
        ),
        "shared all along": start(
            cluster,
            f"{CRASHES} --state occupied --on $SLURMD_NODENAME",
            "-G1",
            states=dict.fromkeys(cluster.nodes, "occupied"),
        ),
        "another job's GPU": start(
            cluster, f'{CRASHES} --state "lost $(((CUDA_VISIBLE_DEVICES + 1) % 4))" --on $SLURMD_NODENAME', "-G1"
        ),
        "a glitch": start(cluster, f"{CRASHES} --state glitch --on $SLURMD_NODENAME", "-G1"),
        "the job's own server": start(
            cluster, f"{CRASHES} --state sidecar --on $SLURMD_NODENAME", "-G1", head="sleep 600 & export SIDECAR=$!"
        ),
    }
    for name, job in jobs.items():
        assert result(job) == ("COMPLETED", 1, ""), (name, job.log)
        assert "warning: on node" not in job.log and (job.dir / "asked").exists() == (name != "no GPUs"), job.log


@pytest.mark.parametrize("option", full_except(["--exclude=node2", "--nodelist=node1"], "--exclude=node2"))
def test_a_job_with_nowhere_else_to_go_tries_its_node(cluster, option):
    job = start(cluster, CRASHES, "-G1", option)
    assert job.ending() == ("COMPLETED", 0, 0) and "node1 seems to be at fault, but is not excluded" in job.log, job.log


@pytest.mark.full
def test_a_gpu_that_an_earlier_job_still_occupies(cluster):
    body = f"{DIES} --then 'CUDA out of memory. Tried to allocate 2.00 GiB'"
    job = start(cluster, body, "-G1", states={"node1": "occupied"})
    assert result(job) == ("COMPLETED", 1, "node1") and "GPU-a0 is not free" in job.log, job.log


OPTIONS = [
    "--gres=gpu:2 --ntasks-per-gpu=2 --gpu-bind=map_gpu:1,0 --gres-flags=enforce-binding",
    "-n2 --gres=gpu:2 --gpu-bind=map_gpu:1,0 --gpu-freq=high --spread-job",
    "-n4 --ntasks-per-gpu=2",
    "-N2 --gpus=4 --ntasks-per-gpu=2 --gres-flags=disable-binding",
    "--gres=gpu:2 --ntasks-per-gpu=1 --gpu-bind=verbose,single:1",
    "-N2 --ntasks-per-node=2 --gpus-per-task=1",
    "-n2 --gpus-per-task=1 --gpu-bind=none --cpus-per-gpu=2",
    "--gpus-per-socket=1 --sockets-per-node=2 --ntasks-per-socket=1 --ntasks-per-core=1 --threads-per-core=1",
    "--mem-bind=local --cpu-freq=high --network=x --wckey=k --switches=1@5 --mincpus=3 --acctg-freq=task=9",
    "--overcommit -n12 -N1 --distribution=plane=2 --hint=nomultithread",
    "-n2 --tres-per-task=gres/gpu:1 --tres-bind=gres/gpu:map_gpu:1,0 --oom-kill-step=1",
]
# What each task sees.
SHOW = """srun bash -c 'echo task $SLURM_PROCID has $CUDA_VISIBLE_DEVICES'
env | grep -E '^SLURM_(.*BIND|.*FREQ|.*_PER_(GPU|CORE|SOCKET)|OVERC|DIST|OOM|NETWORK)' | sed 's/^/task env /'"""
ASKED_FOR = re.compile("Tres|Gres|Ntasks|NumTasks|Socks|ReqB|Network|WCKey|Switches|MinCPUsNode|Spread|OOM")


def as_seen(job):
    record = job.cluster.run("scontrol", "show", "job", job.id).stdout.replace("gpu=", "gpu:")
    # Slurm may join a follow-up's own flag to the others.
    words = [word for word in re.split(r"[\s,]+|KillO\w+=Yes", record) if ASKED_FOR.match(word)]
    return sorted(set(re.findall("^task .*", job.log, re.MULTILINE))), words


@pytest.mark.parametrize("place", ["command line", full("script")])
@pytest.mark.parametrize("options", full_except(OPTIONS, OPTIONS[0]))
@pytest.mark.parametrize("flavor", full_except(VERSIONS, *VERSIONS[:2]))
def test_a_follow_up_and_a_resume_bind_their_gpus_alike(start_cluster, flavor, options, place):
    if "--tres-" in options and flavor == VERSIONS[0]:
        pytest.skip("22.05 has no such options")
    cluster, words = start_cluster(flavor), options.split() * (place == "command line")
    body = f"#SBATCH {options}\n" * (place == "script") + f"{SHOW}\n{COUNT} --attempts 3"
    job = cluster.start(body, "--no-requeue", *words)
    follow_up = follow_up_of(warned(job, "--batch"))
    follow_up.wait_for("counting")
    cluster.run("bridge-agent", "stop", follow_up.id, cwd=job.dir)
    follow_up.wait_end()
    cluster.run("bridge-agent", "resume", job.id, cwd=job.dir)
    resumed = cluster.job(until(lambda: job.ledger("start")[2:])[0]["job"], job.dir)
    assert resumed.ending()[0] == "COMPLETED", resumed.log
    assert as_seen(job) == as_seen(follow_up) == as_seen(resumed)
    assert "task 0 has" in job.log


@pytest.mark.parametrize("flavor", full_except(VERSIONS, "24.11-cgroup"))
def test_a_job_that_leaves_a_node_keeps_its_tasks(start_cluster, flavor):
    body = f"srun bash -c 'echo task $SLURM_PROCID on $SLURMD_NODENAME'\n{CRASHES}"
    job = start(start_cluster(flavor), body, "-N1", "--gpus=2", "--ntasks-per-gpu=2")
    assert result(job) == ("COMPLETED", 1, "node1"), job.log
    assert len(re.findall(r"task \d on node2", job.log)) == 4, job.log
