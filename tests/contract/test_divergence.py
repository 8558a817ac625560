"""Weights that turn NaN, under every adapter."""

import json
import math
from pathlib import Path

import pytest
import torch

from bridge_client import Interrupted
from host_agent.commands import disk
from host_agent.ledger import jsonl
from tests.contract.acts import Killed, kill, undisturbed
from tests.contract.scripts import ADAPTERS, Script
from tests.rig import agent as rig

pytestmark = pytest.mark.parametrize("run", ADAPTERS)
ALERT = "--alert=cat >> alerts"


def poison(network, _, value=math.nan):
    network.layers[2].bias.data.fill_(value)


def relaunched(agent, count):
    """The agent has ended its command, and starts it again."""
    agent.wait_for("recovering: launch", count)
    rig.until(lambda: agent.environ["REQUEUE_BRIDGE_LAUNCH"] == str(count + 1), 60, lambda: agent.log)
    agent.join()


def test_the_last_sound_checkpoint_stays_and_the_next_attempt_goes_back_to_it(start_agent, always_due, run):
    agent = start_agent("--run-id=nan", "--requeue-on-exit=99", ALERT).join()
    with pytest.raises(Killed):
        run(Script(before={2: poison, 7: kill}))
    listed = json.loads(rig.run("bridge-agent", "checkpoints", "nan", "--json").stdout)
    assert [(one["step"], one["sound"]) for one in listed] == [(1, True), (2, True), (6, False), (7, False)]
    sound = f"the last sound checkpoint is {listed[1]['path']}"
    assert sound in rig.run("bridge-agent", "status", "nan").stdout.splitlines()[0] and agent.log.count(sound) == 1
    [alert] = rig.until(lambda: Path("alerts").exists() and Path("alerts").read_text().splitlines())
    assert json.loads(alert)["event"] == "diverged" and sound in alert
    doomed = disk.superseded(Path(".requeue-bridge"), jsonl.load(Path(".requeue-bridge"), "nan"))
    assert [str(path) for path in doomed if path.suffix == ".ckpt"] == [listed[0]["path"], listed[2]["path"]]
    agent.next_attempt(99)
    assert run(second := Script()) == undisturbed(run) and second.trained == [2, 3, 4, 5, 6, 7]


def test_recover_goes_back_at_once_and_only_once_from_one_place(start_agent, always_due, run):
    agent = start_agent("--recover").join()
    with pytest.raises(Interrupted):
        run(first := Script(before={3: poison}))
    relaunched(agent, 1)
    weights, *_ = run(second := Script(before={3: poison}))
    assert (first.trained, second.trained) == ([0, 1, 2, 3], [3, 4, 5, 6, 7]) and math.isnan(weights[-1][0])
    assert agent.finish() == 0 and "it is the script's own" in agent.log
    assert "but its weights are not finite" in agent.records("end")[-1]["why"]


def test_infinities_that_are_there_by_design_are_no_alarm(agent, always_due, run):
    class Masked(Script):
        def network(self):
            network = super().network()
            network.mask = torch.nn.Parameter(torch.tensor([0, -math.inf]))
            network.register_buffer("lowest", torch.zeros(()))
            return network

    def observe(network, _):
        network.lowest.fill_(math.inf)

    run(Masked(before={2: observe, 5: lambda *both: poison(*both, math.inf)}))
    assert [one["step"] for one in agent.records("checkpoint") if not one.get("diverged")] == [1, 2, 3, 4, 5]


def test_weights_that_the_script_loads_diverged_are_not_taken_for_its_design(agent, always_due, run):
    class Loads(Script):
        def network(self):
            poison(network := super().network(), None)
            return network

    with pytest.raises(Killed):
        run(Script(before={0: poison, 3: kill}))
    agent.next_attempt(99)
    run(Loads())
    assert all(one.get("diverged") for one in agent.records("checkpoint")[-3:])
