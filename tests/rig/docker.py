"""A Docker engine and a training image for testcontainers, with no registry and no network."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import docker
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer

from . import images, tools
from .host import Host
from .scratch import Scratch
from .wait import until


def _answers() -> bool:
    try:
        with contextlib.closing(docker.from_env()) as client:
            return client.ping()
    except docker.errors.DockerException:
        return False


@contextlib.contextmanager
def engine() -> Iterator[None]:
    """Start an engine of our own, and point DOCKER_HOST at it. One that the machine runs is left alone."""
    tools.need(os.geteuid() == 0, "starting a Docker engine needs root")
    tools.need(shutil.which("dockerd", path=tools.SYSTEM_PATH), "dockerd is missing: run scripts/install-test-tools")
    with contextlib.ExitStack() as stack:
        scratch = Scratch()
        stack.callback(scratch.remove)
        root, log = scratch.path, scratch.path / "dockerd.log"
        # The engine finds the sources of bind mounts in its own namespace, so it needs our temporary folders.
        host = Host("docker", log, private=("/run",))
        stack.callback(host.wait)
        stack.callback(host.power_off)
        (root / "daemon.json").write_text("{}")
        host.daemon(
            f"dockerd --config-file={root}/daemon.json --data-root={root}/data --host=unix://{root}/docker.sock "
            f"--iptables=false --bridge=none --cgroup-parent={root.name}"
        )
        stack.enter_context(mock.patch.dict(os.environ, DOCKER_HOST=f"unix://{root}/docker.sock"))
        until(_answers, 90, lambda: f"dockerd\n{log.read_text()[-4000:]}")
        yield


class Image(str):
    """An image's name, which can also make containers of the variants in images.py."""

    def container(self, variant: str, *shared: Path, **docker_options: object) -> DockerContainer:
        """An idle container, not yet started, that sees the `shared` folders at their own paths."""
        container = DockerContainer(str(self)).with_command("sleep infinity")
        container.with_kwargs(**{"network_mode": "none", **docker_options})
        for source, target in images.mounts(variant).items():
            container.with_volume_mapping(str(source), target, "ro")
        for folder in shared:
            container.with_volume_mapping(str(folder), str(folder), "rw")
        return container


@contextlib.contextmanager
def training_image() -> Iterator[Image]:
    root = tools.installed(tools.IMAGE)
    # Ryuk would have to be pulled, and the engine takes its containers with it anyway.
    testcontainers_config.ryuk_disabled = True
    with engine(), contextlib.closing(docker.from_env(timeout=300)) as client:
        with tempfile.NamedTemporaryFile() as archive:
            tools.call("tar", "-C", root, "-cf", archive.name, ".")
            client.api.import_image_from_file(archive.name, "requeue-test", changes=[f"ENV PATH={tools.SYSTEM_PATH}"])
        yield Image("requeue-test:latest")
