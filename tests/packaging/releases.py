"""The releases, built from this repository's history."""

from tests.rig import tools
from tests.rig.agent import run

RELEASES = {
    "e7cf3b6": "e7cf3b68a5365e7c842a159cab71c887aae12442",
    "40f545f": "40f545f240ad1bd2227aa35879ee094838dd458c",
}


def release(name):
    """A folder with the release's `source`, and its install in `site`."""
    git, commit = ("git", "-C", tools.CHECKOUT), RELEASES[name]
    tools.need(run(*git, "cat-file", "-e", commit).returncode == 0, f"this clone lacks {commit}: fetch all history")
    python = tools.installed(tools.VENV) / "bin/python"

    def build(folder):
        tools.call(*git, "archive", "--prefix=source/", f"--output={folder}/source.tar", commit)
        tools.call("tar", "-xf", "source.tar", cwd=folder)
        options = ("--no-build-isolation", "--no-deps", "--no-index", "--target", folder / "site")
        tools.call(python, "-m", "pip", "install", *options, folder / "source")

    return tools.cached("release", commit, build)
