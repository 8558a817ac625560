"""Batch scripts as people write them."""

import json

import pytest

from tests.cluster.flavors import in_ci_on
from tests.cluster.jobs import COUNT, continued_from_its_save, warned
from tests.rig import tools
from tests.rig.cluster import VERSIONS
from tests.rig.libraries import Outcome

CRASH = "python -c 'import bridge_client; bridge_client.Bridge().resume_checkpoint(); 1 / 0'"


@in_ci_on(*VERSIONS)
def test_a_failure_that_the_script_hides_is_no_finish(any_cluster):
    second = '[ $REQUEUE_BRIDGE_ATTEMPT = 1 ] || BAD="{}"\nsrun $BAD ' + COUNT + "\necho done"
    jobs = {
        "ZeroDivisionError": any_cluster.start(f"set -e\nsrun {CRASH} 2>&1 | tee log"),
        "Exited with exit code 3": any_cluster.start("srun sh -c 'exit 3' 2>&1 | tee log"),
        "Unable to create step": any_cluster.start(f"srun --ntasks=999 {COUNT}\necho done"),
        "execve": any_cluster.start("srun no-such-program\necho done"),
        "unrecognized option": warned(any_cluster.start(second.format("--no-such-option"))),
    }
    for text, job in jobs.items():
        assert job.ending()[:2] == ("FAILED", 1), job.log
        assert text in job.ledger("end")[-1]["why"] and "set -eo pipefail" in job.log.partition("failed:")[0]
    optional = any_cluster.start(f"srun false\nsrun {COUNT} --attempts 1")
    assert optional.ending() == ("COMPLETED", 0, 0), optional.log


def test_the_start_of_the_log_says_what_will_go_wrong(cluster):
    jobs = {
        "without `exec`": cluster.submit("#!/bin/bash\nbridge-agent run -- srun true\necho done"),
        "a trap before `exec": cluster.submit("#!/bin/bash\ntrap 'echo bye' EXIT\nexec bridge-agent run -- srun true"),
        "trap on USR1 will never run": cluster.start("trap 'echo requeue' USR1\nsrun true"),
    }
    plain = cluster.submit("#!/bin/bash\nexec bridge-agent run -- srun true")
    for text, job in (*jobs.items(), ("", plain)):
        assert job.ending() == ("COMPLETED", 0, 0)
        assert text in job.log and job.log.count("warning") == bool(text), job.log


def test_work_that_timeout_cuts_off_is_said_to_be_lost(cluster):
    job = cluster.start(f"timeout 1h srun {COUNT} --periodic")
    assert "`timeout` makes srun kill its tasks" in job.wait_for("counting")
    [alarm] = [pid for pid, _, words in cluster.processes() if words.startswith("timeout")]
    tools.call("kill", "-ALRM", alarm)
    assert job.ending() == ("FAILED", 124, 0)
    assert "of work was lost" in job.log


SHOW = "import os, bridge_client; print(os.environ['PYTHONPATH'].split(':')[0], os.environ['PYTHONHASHSEED'])"


@pytest.mark.parametrize("folder", ["plain", "with:colon"])
@in_ci_on("24.11-cgroup")
def test_the_scripts_python_path_and_the_client_both_arrive(any_cluster, folder):
    python = f'/usr/bin/python3 -c "{SHOW}"'
    lines = [
        "set -eu; export -f greet",
        f"srun --export=ALL,PYTHONPATH=/a,PYTHONHASHSEED=1 {python}",
        f"srun --export ALL,PYTHONHASHSEED=2,PYTHONPATH=/b {python}",
        f"export PYTHONHASHSEED=3; PYTHONPATH=/c srun {python}",
        f"export PYTHONPATH=/d; {python}",
        'true kept; echo "$_"; false || echo "$?"; srun bash -c \'greet; echo "${BASH_ENV-none}"\'',
        'test "$(srun printenv PATH)" = "${PATH#*:}"',
    ]
    home = any_cluster.folder()
    any_cluster.run("mkdir", home / folder)
    job = any_cluster.start("greet() { echo hello; }\n" + "\n".join(lines), cwd=home / folder)
    assert job.ending() == ("COMPLETED", 0, 0), job.log
    said = [line for line in job.log.splitlines() if not line.startswith("bridge-agent")]
    assert said == ["/a 1", "/b 2", "/c 3", "/d 3", "kept", "1", "hello", "none"]


def test_work_on_a_nodes_own_disk_keeps_its_checkpoints(cluster, runtime):
    mount = "--container-mounts=" if runtime == "pyxis" else "--bind="
    container = cluster.container(runtime, "plain", f"{mount}$work:/job")
    head = "set -e; work=/tmp/job-$SLURM_JOB_ID; mkdir $work; trap 'rm -rf $work' EXIT"
    job = cluster.start(f'{head}\nsrun {container} sh -c "cd /job; exec python3 $WORKLOADS/own_ways.py none"')
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    assert [line for line in job.log.splitlines() if line.startswith("step ")] == [f"step {n}" for n in range(30)]


def test_torchrun_lets_a_long_save_use_the_grace_time(cluster):
    cluster.run("scontrol", "update", "PartitionName=grace", "GraceTime=120", user="root")
    torchrun = f"{cluster.container('apptainer', 'plain')} torchrun --standalone"
    job = cluster.start(f'srun {torchrun} "$WORKLOADS/count.py" --save-seconds 40', "-p", "grace")
    job.wait_for("counting")
    cluster.preempt()
    assert job.ending() == ("COMPLETED", 0, 1), job.log
    assert continued_from_its_save(job), job.log


def test_hydras_submitit_launcher_gets_a_save_at_its_own_warning(cluster):
    paths = (tools.installed(tools.LIBRARIES), tools.VENV / "lib/python3.11/site-packages")
    folder = cluster.folder()
    env = {
        "PYTHONPATH": ":".join(
            map(str, (*paths, *(cluster.shared / "workloads" / one for one in ("probe", "libraries"))))
        ),
        "PROBE_AT": 14,
    }
    env.update(PROBE_LOG=folder / "batches.jsonl", PROBE_GATE=folder / "gate")
    setup = json.dumps('[ -n "$REQUEUE_BRIDGE_SOCKET" ] || exec bridge-agent run -- bash "$0"')
    launcher = ("hydra/launcher=submitit_slurm", f"hydra.launcher.setup=[{setup}]")
    sweep = ("python", cluster.shared / "workloads/libraries/hydra_sweep.py", "--multirun", "rate=0.01", *launcher)
    # The launcher waits for its job, and that job's own directory is this one.
    script = """"$@" & until grep -rqs 'at the gate' multirun; do kill -0 $! || exit; sleep 0.2; done
        scancel --signal=USR2 --me
        until grep -qs '"stop"' .requeue-bridge/runs/*/*.jsonl; do kill -0 $! || exit; sleep 0.2; done
        touch gate; wait $!"""
    cluster.run("bash", "-c", script, "-", *sweep, env=env, cwd=folder, timeout=400)
    log = "".join(path.read_text() for path in folder.glob("multirun/**/*_log.*"))
    outcome = Outcome(folder, log)
    assert outcome.resume() == "exactly"
    assert [batch["step"] for batch in outcome.batches()] == list(range(60))
    assert list(outcome.result) == ["0.01"]


def test_a_first_line_without_a_shell_is_told_so(cluster):
    job = cluster.submit("#!/usr/bin/env -S bridge-agent run --recover\necho ran\n")
    assert job.ending()[:2] == ("FAILED", 2) and "end that line with `-- bash`" in job.log
