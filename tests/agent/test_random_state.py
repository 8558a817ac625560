"""`Bridge.keep_random_state` against the real agent."""

import json
import random
import shutil
import sys
from pathlib import Path

import pytest

from bridge_client import Bridge, BridgeError
from tests.rig import tools
from tests.rig.agent import OFFLINE, run


def write(path):
    Path(path).write_text("whole")


def begin(bridge, *generators):
    """As a script does, which sets its seed in every attempt."""
    random.seed(0)
    checkpoint = bridge.resume_checkpoint()
    bridge.keep_random_state(*generators)
    return checkpoint


def resumed(agent, status=99):
    """The step, and the first number drawn."""
    agent.next_attempt(status)
    with Bridge() as bridge:
        return begin(bridge).step, random.random()


def states(folder):
    return sorted(folder.glob(".requeue-bridge/checkpoints/*/random/main/*"))


def every_kind():
    """The generators to pass, and a draw from them and from the global ones."""
    import numpy
    import torch

    random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
    algorithms = (numpy.random.PCG64, numpy.random.MT19937, numpy.random.Philox, numpy.random.SFC64)
    of_numpy = [make(one(1)) for one in algorithms for make in (numpy.random.Generator, numpy.random.RandomState)]
    of_python, of_torch = random.Random(1), torch.Generator().manual_seed(1)

    def draw():
        # Normal numbers are made in pairs, so the second one is part of the state.
        return [
            *(one.gauss(0, 1) for one in (random, of_python)),
            *(one.normal() for one in (numpy.random, *of_numpy)),
            *(torch.randn((), generator=one).item() for one in (None, of_torch)),
        ]

    return (of_python, of_torch, *of_numpy), draw


def test_every_kind_goes_on_as_if_nothing_had_been_saved(agent):
    _, draw = every_kind()
    undisturbed = [draw() for _ in range(3)]
    generators, draw = every_kind()
    with Bridge() as bridge:
        begin(bridge, *generators)
        assert draw() == undisturbed[0]
        bridge.save_checkpoint(lambda path: (draw(), write(path)), 1)
        assert draw() == undisturbed[1]
    agent.next_attempt(99)
    generators, draw = every_kind()
    with Bridge() as bridge:
        begin(bridge, *generators)
        assert [draw(), draw()] == undisturbed[1:]


def test_a_checkpoint_without_a_state_says_so_and_repeats_no_number(agent, capsys):
    first = every_kind()[1]()
    with Bridge() as bridge:
        bridge.save_checkpoint(write, 1)
    agent.next_attempt(99)
    generators, draw = every_kind()
    with Bridge() as bridge:
        begin(bridge, *generators)
    assert not {*first} & {*draw()}
    assert "was saved without a random state, so the loop draws new random numbers" in capsys.readouterr().err


def test_a_generator_that_is_new_or_a_state_that_is_damaged_is_named(agent, capsys, tmp_path):
    with Bridge() as bridge:
        begin(bridge)
        bridge.save_checkpoint(write, 1)
        expected = random.random()
    agent.next_attempt(99)
    with Bridge() as bridge:
        begin(bridge, new := random.Random(0))
    assert random.random() == expected != new.random()
    assert "has no random state for argument 1 (random.Random)" in capsys.readouterr().err
    [state] = states(tmp_path)
    state.write_bytes(state.read_bytes()[:100])
    assert resumed(agent)[1] != expected
    assert f"{state} is damaged" in capsys.readouterr().err


def test_a_state_that_cannot_be_written_costs_no_checkpoint(agent, capsys):
    with Bridge() as bridge:
        begin(bridge)
        bridge.save_checkpoint(write, 1)
        shutil.rmtree(folder := states(agent.folder)[0].parent)
        folder.touch()
        bridge.save_checkpoint(write, 2)
    assert "the random state cannot be saved" in capsys.readouterr().err
    assert resumed(agent)[0] == 2


@pytest.mark.parametrize("way", ["save_checkpoint", "own file", "own folder"])
def test_an_older_checkpoint_has_its_own_state_until_it_is_gone(agent, tmp_path, way):
    paths, following = {}, {}
    with Bridge(keep=2) as bridge:
        begin(bridge)
        for step in (1, 2, 3):
            if way == "save_checkpoint":
                paths[step] = Path(bridge.save_checkpoint(write, step))
            else:
                paths[step] = tmp_path / str(step) / "weights"
                paths[step].parent.mkdir()
                write(paths[step])
                shutil.rmtree(tmp_path / str(step - 2), ignore_errors=True)
                bridge.record_checkpoint(paths[step] if way == "own file" else paths[step].parent, step)
            following[step] = random.random()
    assert len(states(tmp_path)) == 2
    assert resumed(agent) == (3, following[3])
    paths[3].write_text("torn")
    assert resumed(agent) == (2, following[2])


def test_a_file_that_is_overwritten_has_the_state_of_its_last_writing(agent, tmp_path):
    with Bridge() as bridge:
        begin(bridge)
        for step in (1, 2):
            Path("mine").write_text(str(step))
            bridge.record_checkpoint("mine", step)
            expected = random.random()
        assert len(states(tmp_path)) == 1
        # The loop has trained on, and names the file without writing it again.
        bridge.request_requeue("mine")
    assert resumed(agent, 75)[1] == expected
    agent.next_attempt(99)
    with Bridge() as bridge:
        begin(bridge)
        random.random()
        Path("mine").write_text("3")
        bridge.request_requeue("mine", 3)
        expected = random.random()
    assert resumed(agent, 75) == (3, expected)
    assert len(states(tmp_path)) == 1


def test_a_checkpoint_that_the_ledger_has_missed_has_its_state(agent):
    code = """if True:
        import os, pathlib, random, bridge_client
        with bridge_client.Bridge() as bridge:
            found, *_ = bridge.resume_checkpoint(), random.seed(5), bridge.keep_random_state()
            print(found and found.step, random.random(), flush=True)
            bridge._session._record = lambda *_, **__: os._exit(9)
            bridge.save_checkpoint(lambda path: pathlib.Path(path).write_text("whole"), 1)
    """
    assert run(sys.executable, "-c", code, env=agent.environ).returncode == 9
    agent.next_attempt(99)
    (seeded := random.Random(5)).random()
    again = run(sys.executable, "-c", code, env=agent.environ).stdout
    assert (again, agent.records("checkpoint")) == (f"1 {seeded.random()}\n", [])


def test_it_imports_only_what_was_in_use_and_covers_numpys_unseeded_generators(tmp_path):
    code = """if True:
        import pathlib, sys, bridge_client
        def draw():
            import numpy
            print(numpy.random.random(), numpy.random.default_rng().random())
        with bridge_client.Bridge() as bridge:
            checkpoint = bridge.resume_checkpoint()
            bridge.keep_random_state()
            assert ("numpy" in sys.modules, "torch" in sys.modules) == (bool(checkpoint), False)
            if not checkpoint:
                draw()
                bridge.save_checkpoint(lambda path: pathlib.Path(path).write_text("whole"), 1)
            draw()
        sys.exit(0 if checkpoint else 9)
    """
    agent = ("bridge-agent", "rehearse", "--finish", "--stop-after=never", "--requeue-on-exit=9", "--")
    done = run(*agent, sys.executable, "-c", code, cwd=tmp_path)
    first, second, again = done.stdout.splitlines()
    assert second == again and not {*first.split()} & {*again.split()}, done.stderr


def test_each_rank_gets_its_own_back_and_more_ranks_share_no_stream(agent):
    def attempt(ranks):
        done = run(
            *OFFLINE, sys.executable, tools.CHECKOUT / "tests/workloads/drawing_ranks.py", ranks, env=agent.environ
        )
        assert done.returncode == 0, done.stderr
        agent.next_attempt(99)
        return [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(ranks)], done.stderr

    (first, _), (second, _), (third, log) = attempt(2), attempt(2), attempt(3)
    assert [rank["before"] for rank in second] == [rank["after"] for rank in first]
    assert log.count("has the random state of 2 rank(s), not of 3") == 1
    own, shared = zip(*(rank["before"] for rank in third))
    assert (len({*own}), len({*shared})) == (3, 1)
    assert not {*own, *shared} & {number for rank in first + second for draw in rank.values() for number in draw}


def test_the_state_of_a_gpu_follows_its_rank_to_another_number(agent, monkeypatch):
    """With generators of the CPU in the place of CUDA's, which have the same methods."""
    import torch

    def draws(current, saves):
        gpus = [torch.Generator().manual_seed(seed) for seed in range(3)]
        monkeypatch.setattr(torch.cuda, "default_generators", gpus)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
        with Bridge() as bridge:
            begin(bridge)
            if saves:
                [torch.rand(5, generator=gpu) for gpu in gpus]
                bridge.save_checkpoint(write, 1)
        agent.next_attempt(99)
        return [torch.rand((), generator=gpu).item() for gpu in gpus]

    expected = draws(0, saves=True)
    assert draws(0, saves=False) == expected
    assert draws(2, saves=False)[2] == expected[0]


def test_with_no_agent_it_does_nothing_but_refuse_mistakes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Bridge() as bridge:
        begin(bridge)
        assert random.getstate() == random.Random(0).getstate()
        with pytest.raises(BridgeError, match="once"):
            bridge.keep_random_state()
    with pytest.raises(BridgeError, match="after resume_checkpoint"):
        Bridge().keep_random_state()
    with Bridge() as bridge, pytest.raises(BridgeError, match="before the loop"):
        bridge.resume_checkpoint(), bridge.stop_requested(), bridge.keep_random_state()
    for wrong in (5, [random.Random()], random.SystemRandom()):
        with pytest.raises(TypeError, match=f"cannot keep a {type(wrong).__name__}"):
            begin(Bridge(), wrong)
    assert not list(tmp_path.iterdir())
