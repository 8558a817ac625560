"""What the cluster tests' jobs run, and what their logs must show."""

import re

from tests.rig.wait import until

COUNT = 'python "$WORKLOADS/count.py"'


def continued_from_its_save(job):
    saved = re.findall(r"saving step (\d+)", job.log)
    return bool(saved) and f"counted to {saved[-1]}\n" in job.log


def nothing_is_left(cluster):
    until(lambda: not cluster.processes(), 30, lambda: f"these to end: {cluster.processes()}")
    return not [path for node in cluster.nodes for path in cluster.node_path(node, "/dev/shm").glob("requeue-bridge-*")]
