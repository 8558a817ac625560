"""The product as it is installed: outside the checkout, and beside other people's pins."""

import shutil
import zipfile

import pytest

from tests.rig import tools
from tests.rig.agent import run
from tests.rig.selection import full

PYTHONS = {"oldest": tools.PYTHON_39, "newest": tools.PYTHON_NEWEST}
# The floors of grpcio and click go with the oldest Python.
PINS = [
    ("oldest", "protobuf==3.20.3 grpcio==1.51.1 click==8.0.3"),
    *(full("oldest", f"protobuf=={major}.*") for major in (4, 5, 6)),
    *(full("newest", f"protobuf=={major}.*") for major in ("3.20", 5, 6)),
    ("newest", "protobuf"),
]


def environment_with(python, pins):
    def download(folder):
        version = tools.call(python, "-c", "import sys; print(*sys.version_info[:2], sep='.')").strip()
        options = ("--target", folder, "--python-version", version, "--only-binary=:all:", "--no-compile")
        tools.call(tools.VENV / "bin/python", "-m", "pip", "install", *options, "grpcio", "click", *pins.split())

    return tools.cached("pins", (python, pins), download)


def rehearses(folder, agent, python, env=None):
    shutil.copy(tools.CHECKOUT / "examples/loop.py", folder)
    done = run(agent, "rehearse", "--stop-after=0.3s", "--", python, "loop.py", 100_000, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return "resumed at step" in done.stderr


@pytest.mark.parametrize(("python", "pins"), PINS)
def test_the_wheel_beside_each_protobuf(tmp_path, python, pins):
    python = tools.installed(PYTHONS[python] / "bin/python")
    tools.install_wheel("--python", python, "--target", tmp_path / "site")
    env = {"PYTHONPATH": f"{tmp_path}/site:{environment_with(python, pins)}"}
    assert rehearses(tmp_path, tmp_path / "site/bin/bridge-agent", python, env)


def test_installing_from_a_git_url(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(tools.CHECKOUT, repository, ignore=shutil.ignore_patterns(".git", ".*_cache", "__pycache__"))
    git = ("git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (["init"], ["add", "."], ["commit", "-m", "all"]):
        tools.call(*git, *words)
    python = tools.installed(tools.VENV / "bin/python")
    options = ("--no-build-isolation", "--no-deps", "--target", tmp_path / "site")
    tools.call(python, "-m", "pip", "install", *options, f"git+file://{repository}")
    env = {"PYTHONPATH": f"{tmp_path}/site:{environment_with(python, 'protobuf')}"}
    system = "/usr/bin/python3"
    (tmp_path / "agent").write_text(f'#!/bin/sh\nexec {system} site/bin/bridge-agent "$@"')
    (tmp_path / "agent").chmod(0o755)
    assert rehearses(tmp_path, tmp_path / "agent", system, env)


def test_the_wheel_has_the_hooks_and_no_proto_package():
    names = zipfile.ZipFile(tools.wheel()).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {
        "bridge_client",
        "host_agent",
        "pyxis_hooks",
    }
    assert {"pyxis_hooks/90-requeue-bridge.sh", "pyxis_hooks/command.sh", "pyxis_hooks/apptainer.sh"} <= set(names)
