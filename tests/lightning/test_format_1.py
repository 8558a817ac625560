"""What format 1 stored must open in every later version. Never regenerate these fixtures."""

import json
import shutil

import pytest

from bridge_client import BridgeError
from tests.lightning.fits import PLAIN, trainer, undisturbed
from tests.rig import tools
from tests.rig.agent import run
from tests.workloads.models import Fit, Manual, loader

FIXTURE = tools.CHECKOUT / "tests/fixtures/format-1"


@pytest.fixture
def ledger(tmp_path):
    """The run as it was left in /tmp/fixture, after two attempts, moved here."""
    (runs := tmp_path / ".requeue-bridge/runs/fixture").mkdir(parents=True)
    (saves := tmp_path / "requeue-checkpoints/fixture/main").mkdir(parents=True)
    for path in FIXTURE.glob("*.jsonl"):
        (runs / path.name).write_text(path.read_text().replace("/tmp/fixture", str(tmp_path)))
    shutil.copy(next(FIXTURE.glob("*.ckpt")), saves)
    return runs


def history(folder):
    return run("bridge-agent", "history", "fixture", "--json", cwd=folder)


def test_the_run_goes_on(ledger, start_agent, tmp_path):
    expected, samples, _ = undisturbed(PLAIN, tmp_path)
    agent = start_agent("--run-id=fixture")
    agent.attempt = 3
    agent.join()
    fit = Fit(PLAIN, tmp_path, 99).run()
    assert fit.model.seen == samples[6:]
    outcome = fit.outcome()
    assert outcome["random"] == expected["random"]
    # The fixture's six steps were computed on another processor.
    assert outcome["weights"]["net.2.weight"][0] == pytest.approx(expected["weights"]["net.2.weight"][0], abs=1e-4)
    assert agent.finish() == 0


def test_it_has_no_marks_and_still_refuses_another_class(ledger, start_agent):
    agent = start_agent("--run-id=fixture")
    agent.attempt = 3
    agent.join()
    with pytest.raises(BridgeError, match="belongs to Model, and this fit"):
        trainer().fit(Manual(), loader())


def test_history_reads_it_whatever_is_added_or_torn(ledger, tmp_path):
    before = json.loads(history(tmp_path).stdout)
    rows = [(one["first_step"], one["last_step"], one["outcome"], one["lost_seconds"]) for one in before["attempts"]]
    assert rows == [(0, 3, "requeued", 7.038), (3, 6, "capped", None)]

    path = ledger / "attempt-0002.jsonl"
    text = path.read_text().replace('"type"', '"later": [1], "type"')
    path.write_text(text + '{"v": 1, "type": "later", "time": "2030-01-01T00:00:00Z"}\n{"v": 1, "type": "chec')
    assert json.loads(history(tmp_path).stdout) == before

    path.write_text(text.replace('"v": 1', '"v": 999'))
    assert "upgrade requeue-bridge" in history(tmp_path).stderr
