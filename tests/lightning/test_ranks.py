"""Two ranks, stopped in one pair of processes and resumed in a fresh one."""

import json
import pickle
from pathlib import Path

import pytest

from tests.lightning.fits import PLAIN
from tests.rig import tools
from tests.rig.agent import OFFLINE, TORCHRUN, run
from tests.rig.selection import full

SCRIPT = tools.CHECKOUT / "tests/workloads/two_ranks.py"
# Each rank has half of the batches, and these are the starts of a training or validation batch in all.
BATCHES = {PLAIN: 8, "accumulation": 12, "stateful": 8, "stateful with workers": 4, "own buffers": 6}
EVERY_STOP = {name: range(1, batches - 2) for name, batches in BATCHES.items()}
# In training, at an epoch's last batch, in validation, and inside an accumulation.
SOME_STOPS = {
    PLAIN: (2, 3, 4),
    "accumulation": (1, 3),
    "stateful": (2,),
    "stateful with workers": (1,),
    "own buffers": (2,),
}


def run_pair(cases):
    """For each case, both ranks' results."""
    Path("plan").write_text(json.dumps(cases))
    done = run(*OFFLINE, *TORCHRUN, SCRIPT, "plan")
    assert done.returncode == 0, done.stderr[-6000:]
    return list(zip(*(pickle.loads(Path(f"plan.{rank}").read_bytes()) for rank in (0, 1))))


def test_steps_do_not_wait_for_a_broadcast(start_agent):
    agent = start_agent()
    (ranks,) = run_pair([{"name": PLAIN, "folder": str(agent.folder), "seed": 0, "environ": agent.environ}])
    assert [(rank["batches"], rank["broadcasts"]) for rank in ranks] == [(BATCHES[PLAIN], 0)] * 2


@pytest.mark.parametrize("places", [SOME_STOPS, full(EVERY_STOP)], ids=["some stops", "every stop"])
def test_two_ranks(start_agent, tmp_path, places):
    agents = []

    def case(name=PLAIN, **more):
        # No workload exits until the last case is over.
        agents.append(agent := start_agent("--exit-grace=1h", folder=tmp_path / str(len(agents))))
        return {"name": name, "folder": str(agent.folder), "seed": 0, "environ": agent.environ, **more}

    # One rank is signalled, in turn; in every third case, rank 1 alone can see the socket.
    stops = [case(name, stop=n, signalled=n % 2, blind=[0] * (n % 3 == 0)) for name in BATCHES for n in places[name]]
    stops.append(case(stop=2, sharded=True))
    stops.append(case(stop=3, signalled=1, blind=[0, 1]))
    shrinks, unseen = case(stop=2), case(blind=[0, 1], without_mailbox=True)
    alone = [{"name": name, "folder": name, "seed": 0, "environ": {"REQUEUE_BRIDGE_SOCKET": ""}} for name in BATCHES]
    results = run_pair([*stops, shrinks, unseen, *alone])
    expected = dict(zip(BATCHES, results[-len(alone) :]))
    assert {name: ranks[0]["batches"] for name, ranks in expected.items()} == BATCHES
    assert all("no rank can see the agent's socket" in rank["outcome"] for rank in results[len(stops) + 1])

    for agent in agents[: len(stops) + 1]:
        agent.exit(75)
    resumed = run_pair([{**one, "stop": 0, "seed": 99, "environ": agent.environ} for one, agent in zip(stops, agents)])
    for one, agent, before, after in zip(stops, agents, results, resumed):
        step = agent.records("request")[0]["step"]
        assert [rank["outcome"] for rank in before] == [f"stopped at {step}"] * 2, one
        for first, second, whole in zip(before, after, expected[one["name"]]):
            assert first["seen"] + second["seen"] == whole["seen"], one
            assert second["outcome"] == whole["outcome"], one

    Path("plan").write_text(json.dumps([{**shrinks, "stop": 0, "environ": agents[len(stops)].environ}]))
    shrunk = run(*OFFLINE, *TORCHRUN, "--nproc-per-node=1", SCRIPT, "plan", check=True)
    assert "the number of ranks has changed" in shrunk.stderr
    assert agents[len(stops)].records("checkpoint")[-1]["final"]
