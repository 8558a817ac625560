"""The two promises, held against the release itself: its code and its examples, from this repository's history."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.rig import tools
from tests.rig.agent import BIN, records, run

RELEASE = "e7cf3b68a5365e7c842a159cab71c887aae12442"
# With PYTHONVERBOSE, every Python says where each module came from.
LOADED = re.compile(r"# code object from '?(/\S*)/(bridge_client|host_agent)/")
VERBOSE = re.compile(r"^(#|import ).*\n", re.MULTILINE)


@pytest.fixture(scope="module")
def release():
    """Has the release's `source`, and its install in `site`."""
    git = ("git", "-C", tools.CHECKOUT)
    tools.need(run(*git, "cat-file", "-e", RELEASE).returncode == 0, f"this clone lacks {RELEASE}: fetch all history")
    python = tools.installed(tools.VENV) / "bin/python"

    def build(folder):
        tools.call(*git, "archive", "--prefix=source/", f"--output={folder}/source.tar", RELEASE)
        tools.call("tar", "-xf", "source.tar", cwd=folder)
        options = ("--no-build-isolation", "--no-deps", "--no-index", "--target", folder / "site")
        tools.call(python, "-m", "pip", "install", *options, folder / "source")

    return tools.cached("release", RELEASE, build)


class Rehearsal:
    """One call of `bridge-agent rehearse`, with the step probe. `site` is an install to use instead of the checkout."""

    def __init__(self, folder, *words, site=None, verbose=True, warn_at=0):
        paths = (site, os.environ.get("PYTHONPATH"), tools.CHECKOUT / "tests/workloads/probe")
        steps = folder / "batches.jsonl"
        steps.write_text("")
        env = {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONVERBOSE": "1" if verbose else "",
            "PROBE_LOG": str(steps),
            "PROBE_AT": str(warn_at),
        }
        done = run((site / "bin" if site else BIN) / "bridge-agent", "rehearse", *words, cwd=folder, env=env)
        self.out, self.log = done.stdout, VERBOSE.sub("", done.stderr)
        assert done.returncode == 0, self.log
        self.steps = [json.loads(line)["step"] for line in steps.read_text().splitlines()]
        self._loaded = set(LOADED.findall(done.stderr))

    def places_of(self, package):
        return {Path(place) for place, name in self._loaded if name == package}


def outcomes(folder):
    return [record["outcome"] for record in records(folder, "end")]


def train(release):
    return (sys.executable, release / "source/examples/train.py", "--steps=160")


@pytest.fixture(scope="module")
def undisturbed(release, tmp_path_factory):
    done = run(*train(release), "--step-seconds=0", cwd=tmp_path_factory.mktemp("undisturbed"), check=True)
    return re.search("finished at step 160: weights .*", done.stdout)[0]


def with_released_client(folder, release, stop_after, *command, **options):
    """The current agent. The command finds the released client before all that the agent brings."""
    wrapper = ("sh", "-c", 'PYTHONVERBOSE=1 PYTHONPATH="$0:$PYTHONPATH" PATH="$0/bin:$PATH" exec "$@"')
    words = ("--finish", f"--stop-after={stop_after}", "--", *wrapper, release / "site", *command)
    done = Rehearsal(folder, *words, verbose=False, **options)
    assert done.places_of("bridge_client") == {release / "site"}
    assert outcomes(folder) == ["requeued", "finished"], done.log
    return done


@pytest.mark.parametrize(("program", "example", "steps"), [("python", "loop.py", 80), ("bash", "loop.sh", 10)])
def test_the_released_bridge_and_command_work_with_this_agent(tmp_path, release, program, example, steps):
    done = with_released_client(tmp_path, release, "0.1s", program, release / "source/examples" / example, steps)
    [saved] = {record["step"] for record in records(tmp_path, "checkpoint")}
    assert saved > 0
    assert done.out.splitlines() == ["starting at step 0", f"starting at step {saved}", f"finished at step {steps}"]


def test_the_released_callback_works_with_this_agent(tmp_path, release, undisturbed):
    done = with_released_client(tmp_path, release, "never", *train(release), "--step-seconds=0", warn_at=140)
    assert re.search(r"resumed at step 14\d from \S+, exactly", done.log), done.log
    assert done.steps == list(range(160))
    assert undisturbed in done.out


def released_then_current(folder, release, options, command):
    """The release begins a run, and the checkout takes it up."""
    site = release / "site"
    old = Rehearsal(folder, "--run-id=old", *options, "--", *command, site=site)
    assert old.places_of("host_agent") == old.places_of("bridge_client") == {site}
    written = {path: path.read_bytes() for path in folder.glob(".requeue-bridge/runs/old/attempt-*.jsonl")}
    assert written
    newest, history = records(folder, "checkpoint")[-1], read_history(folder, BIN)
    # What the release says of its own run still holds; fields may have been added.
    before = read_history(folder, site / "bin", env={"PYTHONPATH": str(site)})
    assert [{key: now[key] for key in then} for now, then in zip(history, before, strict=True)] == before

    new = Rehearsal(folder, "--run-id=old", "--finish", "--stop-after=never", "--", *command)
    for package in ("host_agent", "bridge_client"):
        assert new.places_of(package) and site not in new.places_of(package)
    assert {path: path.read_bytes() for path in written} == written
    return old, newest, new


def read_history(folder, programs, env=None):
    done = run(programs / "bridge-agent", "history", "old", "--json", cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["attempts"]


def test_a_run_that_the_release_stopped_is_continued(tmp_path, release, undisturbed):
    old, saved, new = released_then_current(tmp_path, release, ["--stop-after=0.1s"], train(release))
    assert 0 < saved["step"] < 160
    assert f"resumed at step {saved['step']} from {saved['path']}, exactly" in new.log
    assert old.steps + new.steps == list(range(160))
    assert undisturbed in new.out
    assert [attempt["outcome"] for attempt in read_history(tmp_path, BIN)] == ["requeued", "requeued", "finished"]


def test_a_run_that_the_release_finished_is_not_trained_again(tmp_path, release, undisturbed):
    command = (*train(release), "--step-seconds=0")
    old, saved, new = released_then_current(tmp_path, release, ["--finish", "--stop-after=never"], command)
    assert saved["final"]
    assert (old.steps, new.steps) == (list(range(160)), [])
    assert saved["path"] in new.log
    assert undisturbed in new.out
    assert [attempt["outcome"] for attempt in read_history(tmp_path, BIN)] == ["finished", "finished"]
    assert re.search(r"^old\b.*finished", run("bridge-agent", "history", cwd=tmp_path).stdout, re.MULTILINE)
