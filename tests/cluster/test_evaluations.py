"""Evaluations on two nodes, in a container without the client."""

import re

from tests.rig.night import results


def test_each_is_stopped_once_and_each_rank_has_what_it_has_undisturbed(cluster, runtime):
    body = f'srun {cluster.container(runtime, "bare")} python3 "$WORKLOADS/evaluating_nodes.py"'
    nodes = ("-N2", "--ntasks-per-node=1")
    job = cluster.start(body, *nodes)
    for attempt, call in enumerate(("test", "predict"), 1):
        job.wait_for(f"{call} on rank 1, batch 3\n")
        job.signal("USR1", "--batch")
        job.wait_for("may start again", count=attempt)
        (job.dir / f"hurry-{call}").touch()
    assert job.ending() == ("COMPLETED", 0, 2), job.log
    batches = re.findall(r"\w+ on rank \d, batch \d+", job.log)
    assert len(batches) == len({*batches}) == 400, job.log
    assert "resumed test()" in job.log and "resumed predict()" in job.log, job.log

    plain = cluster.submit(f"#!/bin/sh\n{body}", *nodes, cwd=job.dir)
    assert plain.ending() == ("COMPLETED", 0, 0), plain.log
    assert results(job.log) == results(plain.log) and len(results(plain.log)) == 2
