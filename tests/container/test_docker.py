"""The client in a real container with no Slurm and no network, and the agent outside."""

import json
import os

from tests.rig import tools

EXAMPLES = tools.CHECKOUT / "examples"


def inside(container, agent, script, user="root"):
    variables = {name: value for name, value in agent.environ.items() if not name.endswith("KIT")}
    status, output = container.get_wrapped_container().exec_run(
        ["bash", "-c", script], environment=variables, user=user
    )
    return status, output.decode()


def test_a_lightning_run_saves_is_requeued_and_resumes(docker_image, agent, tmp_path):
    def attempt(script):
        socket = os.path.dirname(agent.environ["REQUEUE_BRIDGE_SOCKET"])
        with docker_image.container("client", socket, tmp_path, EXAMPLES) as container:
            assert inside(container, agent, "command -v scontrol || ls /sys/class/net") == (0, "lo\n")
            return inside(container, agent, f"cd {tmp_path}; {script}")

    train = f"python3 {EXAMPLES}/train.py --steps 60"
    warn = f"{train} > out & until grep -q 'step 20' out; do sleep 0.05; done; kill -USR1 $!; wait $!"
    status, output = attempt(warn)
    assert status == 75, output
    [record] = agent.records("checkpoint")
    agent.next_attempt()
    status, output = attempt(train)
    assert (status, f"resumed at step {record['step']} " in output, "finished at step 60" in output) == (0, True, True)


def test_what_a_container_cannot_reach_is_named(docker_image, agent):
    socket = os.path.dirname(agent.environ["REQUEUE_BRIDGE_SOCKET"])
    with docker_image.container("client", socket, EXAMPLES) as container:
        status, output = inside(container, agent, "bridge-requeue status --json")
        assert (status, json.loads(output)["container"]) == (0, True)
        assert "is not mounted" in json.loads(output)["run_folder"]
        assert inside(container, agent, "bridge-requeue", user="nobody")[0] == 69

        status, output = inside(container, agent, f"cd /tmp; python3 {EXAMPLES}/train.py")
        assert status == 1
        assert "dies with the container" in output and "--container-mounts=/tmp/" in output
        assert "step 0" not in output
    assert not agent.records("request")
