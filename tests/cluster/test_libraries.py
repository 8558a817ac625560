"""Other people's training code on two nodes, in a container, through a preemption."""

import pytest

from tests.cluster.jobs import nothing_is_left
from tests.rig import tools
from tests.rig.libraries import Outcome

RATES = ("0.01", "0.02")


def sweep(cluster, runtime):
    """A Hydra sweep in an image without the client. On two ranks, each fit has three epochs of ten steps."""
    libraries = tools.installed(tools.LIBRARIES)
    flag = "--container-mounts=" if runtime == "pyxis" else "--bind="
    container = cluster.container(runtime, "plain", f"{flag}{libraries}:{libraries}:ro")
    script = f'"$WORKLOADS/libraries/hydra_sweep.py" --multirun rate={",".join(RATES)} nodes=2'
    env = {"PYTHONPATH": f"{libraries}:{cluster.shared}/workloads/probe"}
    return f'export PROBE_LOG="$PWD/batches.jsonl" PROBE_GATE="$PWD/gate"\nsrun {container} python3 {script}', env


@pytest.mark.full
def test_a_hydra_sweep_is_preempted_in_its_second_fit(cluster, runtime):
    body, env = sweep(cluster, runtime)
    nodes = ("-N2", "--ntasks-per-node=1")
    job = cluster.start(body, *nodes, "-p", "grace", env={**env, "PROBE_AT": 44})
    job.wait_for("at the gate", count=2)
    urgent = cluster.preempt()
    job.wait_for("stop due")
    (job.dir / "gate").touch()
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    assert job.ledger("stop")[-1]["reason"] == "preemption"
    assert urgent.ending() == ("COMPLETED", 0, 0)
    assert nothing_is_left(cluster)

    plain = cluster.submit(f"#!/bin/sh\n{body}", *nodes, env=env)
    assert plain.ending() == ("COMPLETED", 0, 0), plain.log
    preempted, undisturbed = Outcome(job.dir, job.log), Outcome(plain.dir, plain.log)
    assert [undisturbed.result[rate]["ranks"] for rate in RATES] == [2, 2]
    last = preempted.batches(1)[-1]
    assert (last["fit"], last["epoch"]) == (2, 1) and last["batch"] < 9, job.log
    assert preempted.batches() == undisturbed.batches(), job.log
    assert preempted.result == undisturbed.result
    assert preempted.resume() == "exactly"
