"""Who may ask the agent for what, and where the agent refuses to run."""

import json
import os

from tests.cluster.jobs import COUNT, warned

PUBLISH = "env -0 | grep -z ^REQUEUE_BRIDGE_ > tmp; mv tmp env-$REQUEUE_BRIDGE_ATTEMPT"


def variables(job, attempt):
    return dict(entry.split("=", 1) for entry in (job.dir / f"env-{attempt}").read_text().split("\0") if entry)


def test_other_users_other_jobs_and_earlier_attempts_are_refused(cluster):
    child = """sbatch --wait -w node1 -o child.log --wrap 'bridge-requeue; echo "status $?"'"""
    job = cluster.start(f"{PUBLISH}\n{child}\n{COUNT} --attempts 3", "-w", "node1")
    job.wait_for("counting")
    assert "the caller runs in another job" in (log := (job.dir / "child.log").read_text())
    assert "status 1" in log

    first = variables(job, 1)
    assert cluster.run("bridge-requeue", "status", env=first, node="node1").returncode == 0
    assert cluster.run("bridge-requeue", user="bob", env=first, node="node1", check=False).returncode == 69
    folder = cluster.node_path("node1", os.path.dirname(first["REQUEUE_BRIDGE_SOCKET"]))
    assert folder.stat().st_mode & 0o777 == 0o700
    assert not job.ledger("request")

    warned(job, "--batch").wait_for("counting", 2)
    stale = {**variables(job, 2), "REQUEUE_BRIDGE_TOKEN": first["REQUEUE_BRIDGE_TOKEN"]}
    done = cluster.run("bridge-requeue", env=stale, node="node1", check=False)
    assert (done.returncode, "not part of this attempt" in done.stderr) == (1, True)
    assert len(job.ledger("request")) == 1


def test_the_token_shows_nowhere_and_no_port_is_open(cluster):
    job = cluster.start(f"{PUBLISH}\nsrun env | grep ^SLURM\n{COUNT}", "-w", "node1", "--export=PATH,WORKLOADS")
    job.wait_for("counting")
    token = variables(job, 1)["REQUEUE_BRIDGE_TOKEN"]
    assert "SLURM_EXPORT_ENV" in job.log
    assert token not in f"{job.log} {job.ledger()} {cluster.processes()}"
    assert "python" not in (listening := cluster.run("ss", "-ltunp", node="node1", user="root").stdout)
    assert "bridge-agent" not in listening and "slurmd" in listening


def test_a_job_submitted_from_inside_is_a_run_of_its_own(cluster):
    inner = cluster.folder() / "inner.sh"
    inner.write_text(f"#!/usr/bin/env -S bridge-agent run -- bash\n{COUNT} --attempts 1\n")
    body = f"touch state; bridge-requeue record --checkpoint state --step 5; sbatch --wait -o inner.log {inner}"
    job = cluster.start(body, agent="--run-id outer")
    assert job.ending() == ("COMPLETED", 0, 0), job.log
    assert "counted to 0\n" in (job.dir / "inner.log").read_text()
    assert len({record["run"] for record in job.ledger("start")}) == 2


def test_under_umask_002_a_colleague_reads_the_final_model_and_nothing_else(cluster):
    (folder := cluster.folder()).chmod(0o2777)
    save = "b.save_checkpoint(lambda path: open(path, 'w').write('weights'), 1, final=True)"
    (folder / "save.py").write_text(f"from bridge_client import Bridge\nwith Bridge() as b: {save}\n")
    script = f"#!/bin/bash\numask 002\nexec bridge-agent run -- {cluster.venv}/bin/python save.py\n"
    job = cluster.submit(script, "-o", "/dev/null", args=["--key=hunter2"], cwd=folder)
    assert job.ending()[0] == "COMPLETED"
    final = json.loads(cluster.run("bridge-agent", "history", job.id, "--json", cwd=folder).stdout)["final_model"]

    def bob(*words):
        return cluster.run(*words, user="bob", cwd=folder, check=False)

    assert bob("cat", final).stdout == "weights"
    assert set(bob("find", ".requeue-bridge", "-type", "f", "-readable", "-printf", "%f ").stdout.split()) == {
        ".gitignore",
        os.path.basename(final),
    }
    assert bob("find", ".requeue-bridge", "-type", "d", "-writable").stdout == ""
    assert "belongs to another user" in bob("bridge-agent", "history", job.id).stderr
    his = cluster.submit(script, cwd=folder, user="bob")
    assert his.ending()[0] == "COMPLETED" and len(json.loads(bob("bridge-agent", "history", "--json").stdout)) == 1


def test_bad_input_gets_one_line(cluster):
    def one_line(text, expected):
        lines = [line for line in text.splitlines() if line.startswith("bridge-agent")]
        return "Traceback" not in text and expected in lines[-1]

    agent = cluster.venv / "bin/bridge-agent"
    scripts = {
        "scontrol is not on this node's PATH": (f"PATH=/nowhere exec {agent} run -- true", 125),
        "give --state-dir a writable folder": ("exec bridge-agent run --state-dir /usr/state -- true", 125),
        "has an agent already": ("bridge-agent run -- true; bridge-agent run -- true", 125),
        "cannot run nonesuch": ("exec bridge-agent run -- nonesuch", 127),
        "cannot run /etc/passwd": ("exec bridge-agent run -- /etc/passwd", 126),
        "SLURM_JOB_ID is stale or wrong": ("SLURM_JOB_ID=99999 exec bridge-agent run -- true", 125),
    }
    jobs = {text: cluster.submit(f"#!/bin/bash\n{script}\n") for text, (script, _) in scripts.items()}
    for text, job in jobs.items():
        assert job.ending() == ("FAILED", scripts[text][1], 0), job.log
        assert one_line(job.log, text), job.log
    nested = cluster.start("bridge-agent run -- true")
    assert nested.ending() == ("FAILED", 125, 0)
    assert "has an agent already" in nested.log

    done = cluster.run("salloc", "bridge-agent", "run", "--", "true", check=False, cwd=cluster.folder())
    assert (done.returncode, one_line(done.stderr, "use sbatch")) == (125, True), done.stderr
    bobs = cluster.submit("#!/bin/sh\nsleep 3600", user="bob")
    done = cluster.run("bridge-agent", "run", "--", "true", env={"SLURM_JOB_ID": bobs.id}, check=False)
    assert (done.returncode, one_line(done.stderr, "not to this user")) == (125, True), done.stderr
