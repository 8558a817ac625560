"""What befalls one rank reaches the other. Left waiting, that one would outlast the test's patience."""

import json
import sys
from pathlib import Path

from tests.rig import tools
from tests.rig.agent import OFFLINE, TORCHRUN, run

OWN = "KeyError: 'planted'"


def outcomes(start_agent, tmp_path, *ways):
    """By way: both ranks' results, and the agent."""
    agents = {way: start_agent("--exit-grace=1h", folder=tmp_path / str(at)) for at, way in enumerate(ways)}
    Path("plan").write_text(json.dumps({way: agent.environ for way, agent in agents.items()}))
    done = run(*OFFLINE, *TORCHRUN, tools.CHECKOUT / "tests/workloads/failing_rank.py", "plan", timeout=400)
    assert done.returncode == 0, done.stderr[-6000:]
    ranks = [json.loads(Path(f"plan.{rank}").read_text()) for rank in (0, 1)]
    return {way: [rank[way] for rank in ranks] for way in ways}, agents


def test_any_exception_reaches_the_other_rank(start_agent, tmp_path):
    expected = {
        "rank 0 before a save": [OWN, f"RankFailed: rank 0 failed with {OWN}"],
        "rank 1 before a save": [f"RankFailed: rank 1 failed with {OWN}", OWN],
        "between steps": [f"RankFailed: rank 1 failed with {OWN}", OWN],
        "in our own exchange": [OWN, f"BridgeError: rank 0 failed with {OWN}"],
        "on all ranks": [OWN, OWN],
        "a failed save that is caught": ["whole, False"] * 2,
    }
    found, _ = outcomes(start_agent, tmp_path, *expected, "in a hook of the save", "a sharded save that fails")
    assert all(rank.startswith("BridgeError: could not save") for rank in found.pop("a sharded save that fails"))
    assert all(f"{OWN}. Earlier checkpoints are untouched" in rank for rank in found.pop("in a hook of the save"))
    assert found == expected


def test_should_stop_in_answer_to_a_warning_is_undone_on_all_ranks(start_agent, tmp_path):
    warned = ("should_stop, heard by rank 0", "should_stop, heard by rank 1", "should_stop on that rank alone")
    found, agents = outcomes(start_agent, tmp_path, *warned, unwarned := "should_stop with no warning")
    assert found == {**dict.fromkeys(warned, ["Interrupted: 75"] * 2), unwarned: ["ended at step 3"] * 2}
    for way, agent in agents.items():
        assert [record.get("final", False) for record in agent.records("checkpoint")] == [way == unwarned]


def test_a_rank_that_fails_does_not_wait_for_one_that_is_inside_a_collective(agent):
    code = """if True:
        import torch.distributed as dist
        from bridge_client.distributed import DistributedBridge

        dist.init_process_group("gloo")
        with DistributedBridge() as bridge:
            bridge.save_checkpoint(lambda path: dist.barrier() if dist.get_rank() == 0 else 1 / 0, 1)
    """
    done = run(*OFFLINE, *TORCHRUN, "--no-python", sys.executable, "-c", code, env=agent.environ, timeout=300)
    assert "could not save" in done.stderr and "ZeroDivisionError" in done.stderr
