"""`--checkpoints` on real Slurm."""

import re

from tests.cluster.jobs import nothing_is_left
from tests.rig import tools
from tests.rig.wait import until

PROGRAM = 'python -S "$WORKLOADS/saves_itself.py" {} {} ${{REQUEUE_BRIDGE_CHECKPOINT:+"$REQUEUE_BRIDGE_CHECKPOINT"}}'


def events(job, word="", name="out"):
    path = job.dir / f"{name}.events"
    return [line for line in (path.read_text().splitlines() if path.exists() else []) if line.startswith(word)]


def test_the_example_outlives_its_time_limit_in_a_container_and_repeats_no_epoch(cluster, runtime):
    script = (tools.CHECKOUT / "examples/own_checkpoints.sbatch").read_text()
    script = script.replace("--container-image=./train.sqsh", cluster.container(runtime, "bare"))
    job = cluster.submit(
        script.replace("python own_checkpoints.py", 'python3 "$EXAMPLES/own_checkpoints.py"'), "--time=1"
    )
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    assert re.findall(r"^epoch (\d+)", job.log, re.MULTILINE) == [str(epoch) for epoch in range(1, 13)]
    assert f"finished with weight {3 - 3 * 0.8**12:.6f}" in job.log and nothing_is_left(cluster)


def test_it_stops_just_after_the_last_slow_save_that_fits_also_on_another_node(cluster):
    command = f"srun -N1 -n1 -w {cluster.nodes[1]} {PROGRAM.format('in_place', 7)}"
    job = cluster.start(command, "--time=1", "-N2", agent="--checkpoints out/*.bin", env={"EPOCH": 6, "PAUSE": 3})
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    assert events(job, "saving") == [f"saving {epoch}" for epoch in range(1, 8)], job.log
    assert events(job, "from")[1] in ("from 4", "from 5") and "was lost" not in job.log, job.log


def test_a_writer_on_another_node_that_hangs_in_mid_write_has_left_nothing_whole(cluster):
    command = f"srun -N1 -n1 -w {cluster.nodes[1]} {PROGRAM.format('in_place', 5)}"
    options, env = "--recover --hang-timeout 15s --checkpoints out/*.bin", {"MISHAP": "hang", "EPOCH": 4}
    job = cluster.start(command, "-N2", agent=options, env=env)
    assert (job.ending(), events(job, "from")) == (("COMPLETED", 0, 0), ["from 0", "from 3"]), job.log


def test_its_first_node_dies_in_mid_write(cluster):
    env = {"MISHAP": "hang", "EPOCH": 2}
    job = cluster.start(f"srun {PROGRAM.format('overwritten', 5)}", agent="--checkpoints out/last.bin", env=env)
    until(lambda: events(job, "hang"), 90, lambda: job.log)
    cluster.fail_node(job.record()["BatchHost"])
    assert (job.ending(), events(job, "from")) == (("COMPLETED", 0, 1), ["from 0", "from 3"]), job.log


def test_it_is_preempted_in_mid_write_and_its_handler_exits_with_0(cluster):
    script = r"""
        step=$(head -n1 "${REQUEUE_BRIDGE_CHECKPOINT:-/dev/null}"); echo "from ${step:=0}" >> out.events
        trap 'exit 0' TERM
        while ((step++ < 4)); do
            sleep 2; exec 3> state; echo $step >&3
            ((step == 4 && REQUEUE_BRIDGE_ATTEMPT == 1)) && { echo halfway; sleep 3600 & wait; }
            seq 1000 >&3; exec 3>&-
        done"""
    (folder := cluster.folder()).joinpath("solver").write_text(script)
    job = cluster.start("srun bash solver", "-p", "grace", agent="--checkpoints state", cwd=folder)
    job.wait_for("halfway")
    cluster.preempt()
    assert (job.ending()[:2], events(job)) == (("COMPLETED", 0), ["from 0", "from 3"]), job.log


def test_it_leaves_a_node_on_which_a_solver_keeps_crashing(cluster):
    script = r"""
        [[ $REQUEUE_BRIDGE_CHECKPOINT ]] || { echo [1] > state.json; echo "$SLURMD_NODENAME" > bad; }
        [[ $SLURMD_NODENAME != $(cat bad) ]] || kill -SEGV $$"""
    (folder := cluster.folder()).joinpath("solver").write_text(script)
    job = cluster.start("srun bash solver", agent="--recover --checkpoints state.json", cwd=folder)
    assert job.ending() == ("COMPLETED", 0, 1), job.log
    assert f"excluded from now on: {(folder / 'bad').read_text()}" in job.log


def test_each_task_of_an_array_needs_a_pattern_of_its_own(cluster):
    body = f"OUT=out-$SLURM_ARRAY_TASK_ID AT=$((3 + SLURM_ARRAY_TASK_ID)) srun {PROGRAM.format('folders', 5)}"
    options, env = "--recover --checkpoints out-${SLURM_ARRAY_TASK_ID}/step-*", {"MISHAP": "crash"}
    job = cluster.start(body, "--array=0-1", agent=options, env=env)
    job.wait_end()
    assert [events(job, "from", f"out-{task}") for task in (0, 1)] == [["from 0", "from 2"], ["from 0", "from 3"]]
    shared = cluster.start("sleep 3600", "--array=0-1", agent="--checkpoints out-*/step-*")
    until(lambda: "not started" in shared.outcomes(), 60, lambda: shared.log)
    [end] = shared.ledger("end")
    assert "out/${SLURM_ARRAY_TASK_ID}/*.pt" in end["why"]


def test_a_pattern_that_matches_nothing_is_told_early_and_ends_the_run(cluster):
    job = cluster.start(f"srun {PROGRAM.format('numbered', 999)}", "--time=1", agent="--checkpoints out/*.pt")
    assert "stop due" not in job.wait_for("NOT protected yet: nothing new matches --checkpoints out/*.pt")
    assert (job.ending(), job.outcomes()) == (("FAILED", 124, 0), ["unfinished"])
    assert "check that it names what the program saves" in job.ledger("end")[0]["why"]
