"""`Bridge` against the real agent."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from bridge_client import Bridge, BridgeError
from tests.rig import tools
from tests.rig.agent import run
from tests.rig.wait import until


def save(bridge, step):
    return Path(bridge.save_checkpoint(lambda path: Path(path).write_text(f"step {step}"), step))


def resumed_step(agent, status=99, **options):
    agent.next_attempt(status)
    with Bridge(**options) as bridge:
        return bridge.resume_checkpoint().step


def test_with_no_agent_it_does_nothing(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with Bridge(dirpath=tmp_path / "checkpoints") as bridge:
        assert signal.getsignal(signal.SIGTERM) == before
        assert (bridge.resume_checkpoint(), bridge.stop_requested(), bridge.request_requeue()) == (None, False, False)
        assert bridge.save_checkpoint(pytest.fail, 1) is None
    assert not list(tmp_path.iterdir())


def test_the_users_handlers_still_run_and_are_restored(agent):
    heard = []
    before = signal.signal(signal.SIGUSR2, mine := lambda number, _: heard.append(number))
    with Bridge(signal="usr2") as bridge:
        assert not bridge.stop_requested()
        signal.raise_signal(signal.SIGUSR2)
        assert bridge.stop_requested()
    assert signal.signal(signal.SIGUSR2, before) is mine
    assert (heard, signal.getsignal(signal.SIGUSR1)) == ([signal.SIGUSR2], signal.SIG_DFL)


def test_only_its_own_old_checkpoints_are_pruned(agent):
    with Bridge(dirpath="saves", keep=2) as bridge:
        folder = save(bridge, 1).parent
        (folder / "best.ckpt").touch()
        bridge.record_checkpoint(folder / "best.ckpt", 1)
        newest = [save(bridge, step) for step in (2, 3, 4)][1:]
    assert sorted(folder.iterdir()) == [*newest, folder / "best.ckpt"]


def test_a_damaged_checkpoint_falls_back_and_none_left_is_an_error(agent, capsys):
    with Bridge(keep=3) as bridge:
        first, second, third = (save(bridge, step) for step in (1, 2, 3))
    third.unlink()
    second.write_text("step 9")
    assert resumed_step(agent) == 1
    warnings = capsys.readouterr().err
    assert "it is gone" in warnings and "it has changed" in warnings
    first.unlink()
    with pytest.raises(BridgeError, match="all 3 recorded checkpoints"):
        resumed_step(agent)


def test_a_kill_in_mid_save_leaves_the_checkpoint_before(agent):
    code = """if True:
        import os, pathlib, bridge_client
        with bridge_client.Bridge() as bridge:
            if whole := bridge.resume_checkpoint():
                print(pathlib.Path(whole.path).read_text(), whole.path)
                print(bridge.save_checkpoint(lambda path: pathlib.Path(path).write_text("whole"), 2))
                raise SystemExit
            bridge.save_checkpoint(lambda path: pathlib.Path(path).write_text("whole"), 1)
            bridge.save_checkpoint(lambda path: (pathlib.Path(path).write_text("wh"), os.kill(os.getpid(), 9)), 2)
    """
    assert run(sys.executable, "-c", code, env=agent.environ).returncode == -9
    agent.next_attempt(99)
    text, *paths = run(sys.executable, "-c", code, env=agent.environ).stdout.split()
    assert (text, paths) == ("whole", sorted(map(str, Path(paths[0]).parent.iterdir())))


def test_runs_and_stages_that_share_a_folder_stay_apart(start_agent, tmp_path):
    for name in ("one", "two"):
        start_agent(folder=tmp_path / name).join()
        for stage in ("", "main", "a/b", "a%2Fb", ".."):
            with Bridge(stage, dirpath=tmp_path / "shared") as bridge:
                assert bridge.resume_checkpoint() is None
                save(bridge, 1)
    assert len({path.parent for path in (tmp_path / "shared").glob("*/*/*.ckpt")}) == 10


def test_a_run_id_that_another_ledger_has_used_gets_none_of_its_checkpoints(start_agent, tmp_path):
    start_agent("--run-id=same", folder=tmp_path / "one").join()
    with Bridge(dirpath=tmp_path / "shared") as bridge:
        theirs = save(bridge, 5)
    start_agent("--run-id=same", folder=tmp_path / "two").join()
    with pytest.raises(BridgeError, match="holds another run of this name"), Bridge(dirpath=tmp_path / "shared"):
        pass
    assert theirs.exists()


def test_a_checkpoint_that_the_ledger_has_missed_is_found(agent):
    with Bridge() as bridge:
        save(bridge, 1).with_name("attempt-0001-step-00000002.ckpt").write_text("step 2")
    assert resumed_step(agent) == 2


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "dead"])
def test_a_silent_agent_costs_one_warning_and_no_checkpoint(agent, capfd, fate):
    said = []
    with Bridge(dirpath="saves") as bridge:
        save(bridge, 1)
        agent.process.send_signal(fate)
        until(lambda: said.append(capfd.readouterr().err) or "does not answer" in "".join(said))
        assert not bridge.stop_requested()
        signal.raise_signal(signal.SIGUSR1)
        assert bridge.stop_requested()
        path = save(bridge, 2)
        assert not bridge.request_requeue(path, 2)
    assert ("".join(said) + capfd.readouterr().err).count("warning:") == 1
    if fate == signal.SIGSTOP:
        agent.process.send_signal(signal.SIGCONT)
        assert resumed_step(agent, 75, dirpath="saves") == 2


def test_a_call_starts_no_thread_and_a_fork_may_come_in_the_middle(agent):
    code = """if True:
        import os, sys, threading
        from bridge_client._transport import calls

        def call():
            while not over.wait(0.001):
                calls.get_status()

        over, threads = threading.Event(), set()
        threading.Thread(target=call).start()
        for _ in range(100):
            threads.add(len(os.listdir("/proc/self/task")))
            if not (pid := os.fork()):
                os._exit(calls.get_status().attempt)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
        over.set()
        print(threads, {"grpc", "google.protobuf"} & sys.modules.keys())
    """
    done = run(sys.executable, "-c", code, env=agent.environ, timeout=120)
    assert (done.stdout, done.stderr) == ("{2} set()\n", "")


def test_a_job_that_inherited_the_variables_has_no_agent(agent):
    os.environ["SLURM_JOB_ID"] = "12345"
    with Bridge() as bridge:
        assert not bridge.request_requeue()
    assert not agent.records("client")


def test_a_loop_saves_although_its_shell_died_before_the_agent_heard_the_signal(start_agent):
    count = Path(__file__).parents[1] / "workloads/count.py"
    agent = start_agent(command=("bash", "-c", 'echo $$ > group; python "$0"; true', count))
    agent.wait_for("counting")
    os.killpg(int((agent.folder / "group").read_text()), signal.SIGUSR1)
    assert agent.wait() == 0
    assert f"counted to {agent.records('checkpoint')[0]['step']}\n" in agent.log


@pytest.mark.parametrize("wrong", ["100", -1, float("inf"), float("nan")])
def test_total_steps_must_be_a_number_of_steps(wrong):
    with pytest.raises(ValueError, match="is no number of steps"):
        Bridge(total_steps=wrong)


def test_total_steps_lets_status_say_when_training_will_finish(start_agent):
    agent = start_agent(command=(sys.executable, tools.CHECKOUT / "examples/loop.py", 100_000))
    agent.wait_for("starting at step 0")
    status = ("bridge-agent", "status", agent.records("start")[0]["run"], "--json")
    row = until(lambda: (row := json.loads(run(*status).stdout))["finish_seconds"] and row, 120, "a speed")
    # A step takes at least 0.05 s.
    assert row["last_step"] == 100_000 and row["finish_seconds"] > 2_000
