"""examples/own_loop.py and own_loop.sbatch, on two nodes in a container that has neither the client nor gRPC."""

import json
import os
import re
import shutil
import signal

from tests.cluster.jobs import nothing_is_left
from tests.rig import tools
from tests.rig.agent import OFFLINE, TORCHRUN, run
from tests.rig.wait import until

EXAMPLE = tools.CHECKOUT / "examples/own_loop.py"
EPOCHS, STEPS = 8, 8 * 16


def undisturbed_lines():
    def undisturbed(folder):
        done = run(*OFFLINE, *TORCHRUN, EXAMPLE, f"--epochs={EPOCHS}", "--step-seconds=0", check=True)
        (folder / "log").write_text(done.stdout)

    return (tools.cached("own-loop", EXAMPLE.read_text(), undisturbed) / "log").read_text().splitlines()


def test_after_a_requeue_and_a_hang_it_ends_as_it_does_alone(cluster, runtime):
    script = EXAMPLE.with_suffix(".sbatch").read_text()
    script = script.replace("--container-image=./train.sqsh", cluster.container(runtime, "bare"))
    shutil.copy(EXAMPLE, folder := cluster.folder())
    env = {"REQUEUE_BRIDGE_HANG_TIMEOUT": "15s", "REQUEUE_BRIDGE_SAVE_EVERY": "3s"}
    job = cluster.submit(script, args=[f"--epochs={EPOCHS}", "--step-seconds=0.25"], cwd=folder, env=env)

    def status():
        row = json.loads(cluster.run("bridge-agent", "status", "--json", job.id).stdout)
        return row["finish_seconds"] and row

    job.wait_for("epoch 0, batch 15")
    assert until(status, 90, lambda: job.log)["last_step"] == STEPS
    job.signal("USR1", "--batch")
    job.wait_for(", exactly")
    resumed = len(job.ledger("checkpoint"))
    until(lambda: len(job.ledger("checkpoint")) > resumed, 90, lambda: job.log)
    ranks = [pid for pid, _, words in cluster.processes() if words.split()[1:3] == ["-u", "own_loop.py"]]
    # A rank comes before its worker.
    os.kill(min(ranks), signal.SIGSTOP)
    assert (job.ending(600), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    assert "a hang: no progress" in job.log and len(re.findall("resumed at step .*, exactly", job.log)) == 2, job.log
    assert {*re.findall("^(?:epoch|finished:) .*", job.log, re.M)} == {*undisturbed_lines()}
    assert nothing_is_left(cluster)
