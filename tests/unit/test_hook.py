"""The enroot hook against enroot's documented contract, with no enroot.

A hook is an executable `hooks.d/*.sh` under ENROOT_CONFIG_PATH. It sees the image at ENROOT_ROOTFS, and appends
fstab lines to ENROOT_MOUNTS and NAME=VALUE lines to ENROOT_ENVIRON. pyxis runs it without the job's PATH.
"""

import re
import subprocess
from pathlib import Path

import pytest

ENROOT_OPTIONS = {"x-create=auto", "x-create=dir", "bind", "ro", "rw", "nofail", "silent", "mode=755"}
IMAGE_ENVIRON = "PATH=/opt/conda/bin\nPYTHONPATH=/code\n"


class Container:
    def __init__(self, folder, job):
        self.root, self.mounts, self.environ = folder / "rootfs", folder / "mounts", folder / "environ"
        for packages in ("opt/conda/lib/python3.12", "app/.venv/lib/python3.10"):
            (self.root / packages / "site-packages").mkdir(parents=True)
        self.mounts.write_text("")
        self.environ.write_text(IMAGE_ENVIRON)
        self.job = {name: value for name, value in job.items() if name != "PATH"}
        self.job.update(ENROOT_ROOTFS=self.root, ENROOT_MOUNTS=self.mounts, ENROOT_ENVIRON=self.environ)

    def start(self, **changes):
        [hook] = Path(self.job["ENROOT_CONFIG_PATH"]).glob("hooks.d/*.sh")
        return subprocess.run([hook], env={**self.job, **changes}, capture_output=True, text=True)

    def table(self):
        def plain(field):
            return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)

        return [list(map(plain, line.split())) for line in self.mounts.read_text().splitlines()]


@pytest.fixture
def container(start_agent, tmp_path):
    agent = start_agent(folder=tmp_path / "a b\t'c'\n\\d", env={"XDG_CONFIG_HOME": str(tmp_path)})
    return Container(tmp_path, agent.whole_environ)


def test_it_appends_valid_mounts_and_variables(container):
    before = sorted(container.root.rglob("*"))
    assert container.start().returncode == 0
    for source, target, kind, options in container.table():
        assert kind == "tmpfs" or Path(source).exists()
        assert target.startswith("/")
        assert set(options.split(",")) <= ENROOT_OPTIONS
    assert {target for _, target, *_ in container.table()} >= {
        container.job["REQUEUE_BRIDGE_RUN_FOLDER"],
        "/.requeue-bridge/kit",
        "/usr/local/bin/scontrol",
        "/opt/conda/lib/python3.12/site-packages/requeue-bridge.pth",
        "/app/.venv/lib/python3.10/site-packages/requeue-bridge.pth",
    }
    added = "PYTHONPATH=/code:/.requeue-bridge/kit/python\nPATH=/opt/conda/bin:/.requeue-bridge/kit/bin\n"
    assert container.environ.read_text() == IMAGE_ENVIRON + added
    assert sorted(container.root.rglob("*")) == before


@pytest.mark.parametrize("changes", [{"REQUEUE_BRIDGE_SOCKET": ""}, {"SLURM_JOB_ID": "12345"}], ids=str)
def test_it_does_nothing_for_a_job_without_an_agent(container, changes):
    assert container.start(**changes).returncode == 0
    assert (container.table(), container.environ.read_text()) == ([], IMAGE_ENVIRON)


def test_a_second_copy_adds_nothing(container):
    container.start()
    once = container.table(), container.environ.read_text()
    assert container.start().returncode == 0
    assert (container.table(), container.environ.read_text()) == once


def test_a_node_without_the_socket_and_an_image_with_scontrol(container):
    (container.root / "usr/bin").mkdir(parents=True)
    (container.root / "usr/bin/scontrol").write_text("real")
    assert container.start(REQUEUE_BRIDGE_SOCKET="/dev/shm/on-another-node/agent.sock").returncode == 0
    assert not [target for _, target, *_ in container.table() if "/shm/" in target or "scontrol" in target]
