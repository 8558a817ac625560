"""What the cluster tests' jobs run, and what their logs must show."""

import json
import re

from tests.rig.wait import until

COUNT = 'python "$WORKLOADS/count.py"'


def continued_from_its_save(job):
    saved = re.findall(r"saving step (\d+)", job.log)
    return bool(saved) and f"counted to {saved[-1]}\n" in job.log


def nothing_is_left(cluster):
    until(lambda: not cluster.processes(), 30, lambda: f"these to end: {cluster.processes()}")
    return not [path for node in cluster.nodes for path in cluster.node_path(node, "/dev/shm").glob("requeue-bridge-*")]


def wrappers(cluster, **scripts):
    """The head of a script, which puts shell text in front of Slurm's commands. In it, `real` is the real one."""
    folder = cluster.folder()
    for name, text in scripts.items():
        (folder / name).write_text(f'#!/bin/bash\nreal() {{ /usr/bin/{name} "$@"; }}\n{text}\n')
        (folder / name).chmod(0o755)
    return f"#!/bin/bash\nexport PATH={folder}:$PATH\n"


def behind(cluster, **scripts):
    """The environment of a command that finds `wrappers` first."""
    return {"PATH": f"{wrappers(cluster, **scripts).split('PATH=')[1].split(':')[0]}:{cluster.venv}/bin:/usr/bin"}


def warned(job, *options):
    job.wait_for("counting")
    job.signal("USR1", *options)
    return job


def follow_up_of(job):
    [target] = re.findall(r"job (\S+) continues the run", job.wait_for("continues the run"))
    return job.cluster.job(target, job.dir)


def tell(cluster, *words, check=True, **where):
    return cluster.run("bridge-agent", *words, check=check, **where)


def status(cluster, *job):
    return json.loads(tell(cluster, "status", "--json", *job).stdout)


def refusal(cluster, *words, **where):
    done = tell(cluster, *words, check=False, **where)
    assert (done.returncode, done.stdout) == (1, ""), done
    return done.stderr
