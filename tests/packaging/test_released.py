"""A run that a release began is finished by the checkout."""

import importlib.metadata
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.packaging.releases import release
from tests.rig import hugging_face, tools
from tests.rig.agent import BIN, OFFLINE, records, run

SCRIPTS = tools.CHECKOUT / "tests/workloads/released"
WORKLOADS = {"lightning": ("fit.py",), "hugging face": ("trainer.py",), "shards": ("fit.py", "fsdp2")}
# None of them is at the end of an epoch, and the first is past one.
STOP_AFTER, STEPS, MORE_STEPS = 9, 14, 19
# With PYTHONVERBOSE, every Python says where each module came from.
LOADED = re.compile(r"# code object from '?(/\S*)/(bridge_client|host_agent)/")
VERBOSE = re.compile(r"^(#|import |Processing |Adding directory).*\n", re.MULTILINE)
# A rehearsal has two attempts, and the second need not load PyTorch only to be stopped again.
ONLY_ONCE = ("--requeue-on-exit=99", "--", "sh", "-c", '[ "$REQUEUE_BRIDGE_ATTEMPT" = 2 ] && exit 99; exec "$@"', "-")


def command(workload, steps):
    script, *more = WORKLOADS[workload]
    return (sys.executable, SCRIPTS / script, f"--max-steps={steps}", *more)


def environ(workload, site=None):
    env = hugging_face.environ() if workload == "hugging face" else {}
    paths = (site, env.get("PYTHONPATH"), os.environ.get("PYTHONPATH"))
    return {**env, "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}


def losses(output):
    return re.findall(r"^step .*", output, re.MULTILINE)


def weights(output, step="final"):
    """One for each rank."""
    return set(re.findall(rf"^weights {step} (\w+)", output, re.MULTILINE))


def undisturbed(workload):
    """The output of a run with no agent. It shows the weights after each step, so it serves for any shorter run."""

    def train(folder):
        done = run(*OFFLINE, *command(workload, MORE_STEPS), cwd=folder, env=environ(workload), check=True)
        assert len(losses(done.stdout)) == MORE_STEPS and weights(done.stdout, STEPS)
        (folder / "output.txt").write_text(done.stdout)

    versions = sorted(f"{one.name} {one.version}" for one in importlib.metadata.distributions())
    sources = [path.read_text() for path in sorted(SCRIPTS.glob("*.py"))]
    key = workload, MORE_STEPS, sources, versions, environ(workload)
    return (tools.cached(f"undisturbed-{workload.replace(' ', '-')}", key, train) / "output.txt").read_text()


class Rehearsal:
    """One call of `bridge-agent rehearse`. `site` is an install to use instead of the checkout."""

    def __init__(self, folder, workload, *words, site=None, status=0):
        agent, env = (site / "bin" if site else BIN) / "bridge-agent", {**environ(workload, site), "PYTHONVERBOSE": "1"}
        done = run(*OFFLINE, agent, "rehearse", "--run-id=old", *words, cwd=folder, env=env)
        self.out, self.log = done.stdout, VERBOSE.sub("", done.stderr)
        assert done.returncode == status, self.log
        for package in ("host_agent", "bridge_client"):
            places = {Path(place) for place, name in LOADED.findall(done.stderr) if name == package}
            assert places == {site} if site else places and not any(tools.CACHE in one.parents for one in places)


def history(folder, site=None):
    agent, env = (site / "bin" if site else BIN) / "bridge-agent", {"PYTHONPATH": str(site or "")}
    done = run(agent, "history", "old", "--json", cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["attempts"]


def outcomes(folder):
    return [attempt["outcome"] for attempt in history(folder)]


def begin(folder, name, workload, *words, status=0):
    site = release(name) / "site"
    old = Rehearsal(folder, workload, *words, site=site, status=status)
    # What the release says of its own run still holds; fields may have been added.
    before = history(folder, site)
    assert [{key: now[key] for key in then} for now, then in zip(history(folder), before, strict=True)] == before
    return old, records(folder, "checkpoint")[-1]


def finish(folder, workload, *words):
    written = {path: path.read_bytes() for path in folder.glob(".requeue-bridge/runs/old/attempt-*.jsonl")}
    new = Rehearsal(folder, workload, "--finish", "--stop-after=never", "--", *words)
    assert written and {path: path.read_bytes() for path in written} == written
    return new


IN_ONE_PROCESS = [("e7cf3b6", "lightning"), ("40f545f", "lightning"), ("40f545f", "hugging face")]


@pytest.mark.parametrize(("name", "workload"), [*IN_ONE_PROCESS, ("40f545f", "shards")])
def test_a_run_that_a_release_stopped_is_continued(tmp_path, name, workload):
    expected, train = undisturbed(workload), command(workload, STEPS)
    (stop := tmp_path / f"stop-after-{STOP_AFTER}").touch()
    old, saved = begin(tmp_path, name, workload, "--stop-after=never", *ONLY_ONCE, *train, status=75)
    assert STOP_AFTER < saved["step"] < STEPS
    assert os.path.isdir(saved["path"]) == (workload != "lightning")
    stop.unlink()

    new = finish(tmp_path, workload, *train)
    assert f"resumed at step {saved['step']} from {saved['path']}, exactly" in new.log
    assert losses(old.out + new.out) == losses(expected)[:STEPS]
    assert weights(new.out) == weights(expected, STEPS)
    assert outcomes(tmp_path) == ["requeued", "requeued", "finished"]


@pytest.mark.parametrize(("name", "workload"), IN_ONE_PROCESS)
def test_a_run_that_a_release_finished_is_not_trained_again_but_can_be_extended(tmp_path, name, workload):
    expected, train, folder = undisturbed(workload), command(workload, STEPS), tmp_path / "run"
    folder.mkdir()
    old, saved = begin(folder, name, workload, "--finish", "--stop-after=never", "--", *train)
    assert saved["final"] and losses(old.out) == losses(expected)[:STEPS]
    shutil.copytree(folder, tmp_path / "as released", symlinks=True)

    again = finish(folder, workload, *train)
    assert saved["path"] in again.log and not losses(again.out)
    assert weights(again.out) == weights(expected, STEPS)
    assert outcomes(folder) == ["finished", "finished"]
    assert re.search(r"^old\b.*finished", run("bridge-agent", "history", cwd=folder).stdout, re.MULTILINE)

    # At the same path, which the ledger holds.
    shutil.rmtree(folder)
    (tmp_path / "as released").rename(folder)
    longer = finish(folder, workload, *command(workload, MORE_STEPS))
    if name == "e7cf3b6":
        # Its final checkpoints hold neither the random state nor the place in the data.
        assert f"resumed at step {STEPS} from {saved['path']}; approximate" in longer.log
        assert [int(line.split()[1]) for line in losses(longer.out)] == list(range(STEPS, MORE_STEPS))
    else:
        assert losses(longer.out) == losses(expected)[STEPS:], longer.log
        assert weights(longer.out) == weights(expected)
    assert outcomes(folder) == ["finished", "finished"]


def test_unseeded_folds_that_a_release_began_are_told_apart_and_keep_their_random_start(tmp_path):
    script = f"{sys.executable} {SCRIPTS / 'folds.py'} --out=runs/$(date +%F_%T)"
    old, _ = begin(tmp_path, "40f545f", "lightning", "--stop-after=never", *ONLY_ONCE, "sh", "-c", script, status=75)
    new = finish(tmp_path, "lightning", "sh", "-c", script)
    assert old.out.splitlines()[0] == new.out.splitlines()[0] and "exactly" in new.log
    trained = (old.out + new.out).count
    assert [trained(f"fold {fold}\n") for fold in range(3)] == [6] * 3 and "not trained again" not in new.log


def test_a_plain_loop_that_a_release_stopped_goes_on_with_its_random_state(tmp_path):
    walk = (sys.executable, release("40f545f") / "source/examples/loop.py", 80)
    _, saved = begin(tmp_path, "40f545f", "plain", "--stop-after=0.1s", *ONLY_ONCE, *walk)
    assert 0 < saved["step"] < 80
    new = finish(tmp_path, "plain", *walk)
    expected = run(*walk, cwd=tmp_path, check=True).stdout.splitlines()[-1]
    assert new.out.splitlines() == [f"starting at step {saved['step']}", expected]
    assert outcomes(tmp_path) == ["requeued", "requeued", "finished"]


def test_a_run_that_the_first_releases_explicit_callback_stopped_is_continued(tmp_path):
    train = (sys.executable, tools.CHECKOUT / "tests/workloads/explicit_callback.py")
    begin(tmp_path, "e7cf3b6", "hugging face", "--stop-after=never", *ONLY_ONCE, *train, status=75)
    new = finish(tmp_path, "hugging face", *train)
    assert f"resumed at step 2 from {tmp_path}/output/checkpoint-2" in new.log
    # The script trains once more, with no agent.
    resumed, alone = re.findall(r"^result .*", new.out, re.MULTILINE)
    assert resumed == alone
