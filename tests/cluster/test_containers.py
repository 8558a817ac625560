"""Jobs in a real container runtime, with no Slurm in the image."""

import json
import re
import shlex

import pytest

from tests.cluster.jobs import continued_from_its_save, nothing_is_left, warned
from tests.rig import images, tools
from tests.rig.wait import until

OPTIONS = {
    "apptainer": ["", "--containall", "--cleanenv", "--contain --no-eval"],
    "pyxis": [
        "",
        "--container-readonly",
        "--container-remap-root",
        "--container-name=mine",
        "--container-unshare=ipc",
        "--container-env=PYTHONPATH",
    ],
}


def in_container(cluster, runtime, command, variant="plain", options="", **more):
    return f"srun {cluster.container(runtime, variant, *options.split(), **more)} {command}"


@pytest.mark.parametrize("variant", ["client", "bare"])
def test_the_two_node_example_ends_with_the_weights_of_an_undisturbed_run(cluster, runtime, variant):
    """The image has the client installed, or not even gRPC."""
    script = (tools.CHECKOUT / "examples/train.sbatch").read_text()
    script = script.replace("--container-image=./train.sqsh", cluster.container(runtime, variant))
    script = script.replace("python train.py", 'python3 "$EXAMPLES/train.py"')
    env = {"REQUEUE_BRIDGE_HOOKS": variant == "bare"}
    job = cluster.submit(script, args=["--steps=100"], env=env)
    job.wait_for("step 20:")
    job.signal("USR1", "--full")
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    step = job.ledger("checkpoint")[0]["step"]
    assert 20 < step < 100
    assert re.search(f"resumed at step {step} from .*, exactly", job.log)
    assert nothing_is_left(cluster)
    assert undisturbed_result(cluster) in job.log


@pytest.mark.full
def test_so_it_does_when_its_owner_saves_stops_and_resumes_it(cluster, runtime):
    (folder := cluster.folder()).joinpath("pace").write_text("2")
    train = 'python3 "$EXAMPLES/train.py" --steps=100 --step-seconds="$(cat pace)"'
    job = cluster.start(in_container(cluster, runtime, train, "bare"), "-N2", "--ntasks-per-node=1", cwd=folder)
    job.wait_for("step 0:")

    def tell(*words):
        return cluster.run("bridge-agent", *words, job.id).stdout

    row = until(lambda: (row := json.loads(tell("status", "--json")))["finish_seconds"] and row, 90, lambda: job.log)
    assert row["last_step"] == 100 and row["finish_seconds"] == pytest.approx(
        (100 - row["step"]) / row["steps_per_second"], abs=1
    )
    assert tell("save").split()[-1] == job.ledger("checkpoint")[0]["path"]
    assert tell("stop").split()[-1] == job.ledger("checkpoint")[-1]["path"] and nothing_is_left(cluster)
    (folder / "pace").write_text("0")
    again = cluster.job(tell("resume").split()[-1], folder)
    assert (again.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["stopped", "finished"]), again.log
    assert undisturbed_result(cluster) in again.log


def undisturbed_result(cluster):
    def undisturbed(folder):
        command = f'srun {tools.VENV}/bin/python "$EXAMPLES/train.py" --steps=100 --step-seconds=0'
        (folder / "log").write_text(
            cluster.submit(f"#!/bin/sh\n{command}", "-N2", "--ntasks-per-node=1").wait_for("finished at")
        )

    reference = tools.cached("undisturbed", (tools.CHECKOUT / "examples/train.py").read_text(), undisturbed)
    return re.search("finished at .*", (reference / "log").read_text())[0]


def test_the_client_is_brought_along_under_every_option(cluster, runtime):
    count = shlex.quote(str(cluster.shared / "workloads/count.py"))
    jobs = {
        options: cluster.start(in_container(cluster, runtime, f"python3 {count}", "bare", options, mount_shared=False))
        for options in OPTIONS[runtime]
    }
    plain = in_container(cluster, runtime, f"python3 {count}", mount_shared=False)
    jobs["export"] = cluster.submit(
        f"#!/bin/bash\n#SBATCH --export=NONE\nexec {cluster.venv}/bin/bridge-agent run -- {plain}"
    )
    if runtime == "apptainer":
        mine = {"APPTAINER_MOUNT": "type=bind,src=/etc/slurm,dst=/mine"}
        jobs["own mount"] = cluster.start(f"set -e\n{in_container(cluster, runtime, 'ls /mine')}\n{plain}", env=mine)
    odd = cluster.folder() / "a b,c $HOME 'd'"
    jobs["odd folder"] = cluster.start(plain, env={"REQUEUE_BRIDGE_STATE_DIR": odd})
    for job in jobs.values():
        warned(job, "--batch")
    for name, job in jobs.items():
        assert job.ending() == ("COMPLETED", 0, 1), (name, job.log)
        assert continued_from_its_save(job), (name, job.log)
    assert nothing_is_left(cluster)


def test_status_from_inside_on_both_nodes(cluster, runtime):
    command = "bash -c 'bridge-requeue status --json > $SLURMD_NODENAME.json; echo status $?'"
    job = cluster.start(in_container(cluster, runtime, command, "bare"), "-N2")
    assert job.ending() == ("COMPLETED", 0, 0), job.log
    first, second = (json.loads((job.dir / f"{node}.json").read_text()) for node in cluster.nodes)
    assert (first["agent"], first["container"], first["callback"]) == ("ok", True, "adds itself")
    assert (second["agent"], second["run"]) == ("ok", first["run"])
    assert first["through"].endswith("/agent.sock") and second["through"].endswith("/mail-1-1")
    assert re.findall(r"^status (\d+)", job.log, re.MULTILINE) == ["0", "0"]


def test_the_images_own_packages_and_the_users_paths_come_first_but_for_the_client(cluster, runtime):
    probe = "import bridge_client, grpc, mine; print('found', grpc.__file__, bridge_client.__file__)"
    job_dir = cluster.folder()
    (job_dir / "lib").mkdir()
    (job_dir / "lib/mine.py").touch()
    own = in_container(cluster, runtime, f"python3 -c {shlex.quote(probe)}", "client")
    hidden = "from bridge_client import Bridge; import importlib.util as u; print('grpc', u.find_spec('grpc'))"
    bare = in_container(cluster, runtime, f"python3 -c {shlex.quote(hidden)}", "bare")
    job = cluster.start(f"set -e\n{own}\n{bare}", env={"PYTHONPATH": job_dir / "lib"}, cwd=job_dir)
    assert job.ending() == ("COMPLETED", 0, 0), job.log
    assert re.search(rf"found {images.DIST_PACKAGES}/grpc/\S+ \S*/kit(s/\w+)?/python/bridge_client/", job.log), job.log
    assert "grpc None" in job.log


def test_an_apptainer_image_with_its_own_environment(cluster):
    """The test image is a bare folder. One that Apptainer has built has these scripts."""
    folder = cluster.folder()
    (folder / "90-environment.sh").write_text("export PYTHONPATH=/code PATH=/tools:$PATH")
    (folder / "99-base.sh").touch()
    binds = ",".join(f"{path}:/.singularity.d/env/{path.name}" for path in folder.iterdir())
    probe = "sh -c 'echo paths $PYTHONPATH $PATH; bridge-requeue status'"
    job = cluster.start(in_container(cluster, "apptainer", probe, options=f"--bind={binds} --containall"))
    assert job.ending() == ("COMPLETED", 0, 0), job.log
    assert "paths /code:/.requeue-bridge/kit/python /tools:" in job.log


def test_an_image_with_another_python_and_no_packages_needs_nothing_first(cluster, runtime):
    flag, jobs = "--container-mounts=" if runtime == "pyxis" else "--bind=", []
    for python in (tools.PYTHON_39, tools.PYTHON_NEWEST):
        command = f"{python}/bin/python {cluster.shared}/workloads/count.py"
        jobs.append(cluster.start(in_container(cluster, runtime, command, "bare", f"{flag}{python}:{python}")))
    for job in [warned(job, "--batch") for job in jobs]:
        assert job.ending() == ("COMPLETED", 0, 1) and continued_from_its_save(job), job.log


@pytest.mark.parametrize("options", ["", "--containall"])
def test_singularity_gets_the_client_too(cluster, options):
    command = f"python3 {cluster.shared}/workloads/count.py"
    body = in_container(cluster, "singularity", command, "bare", options, mount_shared=False)
    job = warned(cluster.start(body), "--batch")
    assert job.ending() == ("COMPLETED", 0, 1) and continued_from_its_save(job), job.log


def test_a_folder_that_dies_with_the_container_is_an_error_at_the_start(cluster, runtime):
    code = "from bridge_client import Bridge; Bridge(dirpath='/dev/shm/mine').__enter__()"
    job = cluster.start(in_container(cluster, runtime, f"python3 -c {shlex.quote(code)}"))
    assert job.ending()[0] == "FAILED"
    assert "dies with the container" in job.log
    assert "--container-mounts=/dev/shm/mine:/dev/shm/mine" in job.log


def test_the_stand_in_scontrol(cluster, runtime):
    inside = """
        [ $REQUEUE_BRIDGE_ATTEMPT = 1 ] || exit 0
        echo hosts $(scontrol show hostnames "gpu[01-02],x") $(scontrol show hostnames)
        scontrol requeue 99999; echo other job $?
        scontrol show config; echo other command $?
        scontrol requeue $SLURM_JOB_ID && scontrol requeue ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID && echo accepted
        exec sleep 3600
    """
    body = in_container(cluster, runtime, f"bash -c {shlex.quote(inside)}", "bare")
    job = cluster.start(body, "--array=4", "-w", "node1", "--output=log", agent="--exit-grace 5s")
    assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
    for line in ("hosts gpu01 gpu02 x node1", "other job 1", "other command 1", "accepted"):
        assert f"\n{line}\n" in job.log


def test_submitit_comes_back_through_the_stand_in(cluster, runtime):
    folder = cluster.folder()
    submit = (tools.VENV / "bin/python", cluster.shared / "workloads/submitit_job.py")
    job = cluster.job(cluster.run(*submit, cluster.container(runtime, "plain"), cwd=folder).stdout.strip(), folder)
    log = folder / f"logs/{job.id}_0_log.out"
    until(lambda: log.exists() and "counting" in log.read_text(), 120, lambda: job.log)
    job.signal("USR2")
    assert job.ending() == ("COMPLETED", 0, 1), job.log
    [saved] = re.findall(r"saving step (\d+)", log.read_text())
    assert f"counting from {saved}\n" in log.read_text()


def test_stock_lightning_comes_back_through_the_stand_in(cluster, runtime):
    body = in_container(cluster, runtime, 'python3 "$WORKLOADS/stock.py"')
    job = cluster.start(body, agent="--exit-grace 2s", env={"REQUEUE_BRIDGE_CALLBACK": "off"})
    job.wait_for("step 5 ")
    job.signal()
    assert job.ending() == ("COMPLETED", 0, 1), job.log
    assert int(re.search(r"began at step (\d+)", job.log)[1]) >= 5
    assert not job.ledger("checkpoint")


def test_the_users_enroot_files_keep_working(cluster):
    config = cluster.home() / ".config/enroot"
    for name, text in {
        "hooks.d/10-mine.sh": '#!/bin/sh\necho HOOKED=$(cat "$ENROOT_CONFIG_PATH/.credentials") >> "$ENROOT_ENVIRON"',
        "environ.d/mine.env": "SET=yes",
        "mounts.d/mine.fstab": "/etc/slurm /mine none x-create=dir,bind,ro",
        ".credentials": "secret",
    }.items():
        (config / name).parent.mkdir(parents=True, exist_ok=True)
        (config / name).write_text(f"{text}\n")
        (config / name).chmod(0o755)
    job = cluster.start(
        in_container(cluster, "pyxis", "sh -c 'echo $HOOKED $SET /mine/slurm.*; bridge-requeue status'")
    )
    assert job.ending() == ("COMPLETED", 0, 0), job.log
    assert "secret yes /mine/slurm.conf" in job.log


def test_a_saved_image_holds_nothing_of_ours(cluster):
    job = cluster.start(
        in_container(cluster, "pyxis", "bridge-requeue status", options="--container-save=./saved.sqsh")
    )
    assert job.ending() == ("COMPLETED", 0, 0), job.log
    names = tools.call("unsquashfs", "-l", job.dir / "saved.sqsh")
    assert "/usr/bin/python3" in names
    # As with any mount, the empty folders above the mount point stay.
    above = [f"squashfs-root{job.dir}/.requeue-bridge{below}" for below in ("", "/checkpoints")]
    assert re.findall(r".*(?:requeue.bridge|bridge-requeue|scontrol).*", names) == above
    assert "REQUEUE" not in tools.call("unsquashfs", "-cat", job.dir / "saved.sqsh", "etc/environment")


def test_the_hook_installed_by_a_site(cluster):
    probe = in_container(cluster, "pyxis", "sh -c 'bridge-requeue status'")
    hook = cluster.enroot_sysconf / "hooks.d/90-requeue-bridge.sh"
    hook.write_text(cluster.run("bridge-agent", "hook").stdout)
    hook.chmod(0o755)
    jobs = [
        cluster.submit(f"#!/bin/sh\n{probe}"),
        cluster.start(probe),
        cluster.start(f"ENROOT_CONFIG_PATH=/none {probe}"),
    ]
    assert [job.ending()[1] for job in jobs] == [127, 0, 0]


def test_a_whole_script_in_the_container_is_explained(cluster):
    options = shlex.split(cluster.container("pyxis", "client").replace('"$PWD"', "/"))
    job = cluster.start("true", *options)
    assert job.ending() == ("FAILED", 125, 0), job.log
    assert "move the --container-* options to the srun line" in job.log
