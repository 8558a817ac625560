"""Crashes and hangs of a plain loop, under the real agent."""

import re
import shlex
import socket
import sys

import pytest

from tests.rig.agent import Agent, run
from tests.rig.night import LOOP, Night, logged, results
from tests.rig.wait import until

RECOVER = "--recover --save-every=0.3s"
SHELL = shlex.join(map(str, LOOP))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return results(run(*LOOP, "--step-seconds=0", cwd=tmp_path_factory.mktemp("alone"), check=True).stdout)


@pytest.mark.parametrize(
    ("mishap", "text"),
    [
        ("exception", "RuntimeError: the night's error"),
        ("kill", "it was killed by SIGKILL"),
        ("segfault", "it was killed by SIGSEGV"),
        ("abort", "it was killed by SIGABRT"),
        ("exception_and_hang_at_exit", "RuntimeError: the night's error"),
        ("exception_and_leave_a_thread", "RuntimeError: the night's error"),
    ],
)
def test_a_crash_is_followed_by_another_launch(tmp_path, expected, mishap, text):
    night = Night(tmp_path, RECOVER, *LOOP, mishap, "--at=25", "--step-seconds=0.15")
    assert (night.status, night.results, night.launches) == (0, expected, 2), night.log
    assert f"first error: rank 0 on {socket.gethostname()} at step 25: {text}" in night.log
    assert re.search(r"launch 1\.2\ntraining from [1-9]", night.out)
    [attempt] = night.history()[1]["attempts"]
    assert (attempt["launches"], attempt["outcome"], attempt["failures"][0]["error"]) == (2, "finished", text)


def test_without_the_option_a_crash_ends_the_run_and_is_named(tmp_path):
    night = Night(tmp_path, "", *LOOP, "exception")
    assert (night.status, night.launches) == (1, 1)
    assert "at step 5: RuntimeError: the night's error; --recover would go on" in night.log


def test_the_variable_turns_it_on(tmp_path):
    assert Night(tmp_path, "", *LOOP, "kill", env={"REQUEUE_BRIDGE_RECOVER": "on"}).launches == 2


@pytest.mark.parametrize(
    "mishap",
    ["exception", "kill", "exception --text 'and a teardown that hangs'", "exception --text 'Connection reset'"],
)
def test_a_pipe_hides_no_crash(tmp_path, expected, mishap):
    night = Night(tmp_path, RECOVER, "bash", "-c", f"{SHELL} {mishap} | tee out")
    assert (night.status, night.results, night.launches) == (0, expected, 2), night.log


@pytest.mark.parametrize(
    ("script", "status"),
    [
        (f"{SHELL} exit", 3),
        (f"{SHELL} exit_with_1", 1),
        (f"{SHELL} exit_at_once", 3),
        (f"{SHELL} exit | tee out", 3),
        (f"{SHELL} --end exit", 3),
        (f"{SHELL} --end exit_with_1", 1),
        (f"{SHELL}; exit 1", 1),
        (f"{SHELL} --no-such-option", 2),
        (f"{sys.executable} -c 'import no_such_module'", 1),
        (f"{sys.executable} -c 'from bridge_client import Bridge; Bridge().resume_checkpoint(); 1 / 0'", 1),
        ("kill -KILL $$", 137),
    ],
    ids=lambda value: str(value).replace(SHELL, "loop").replace(sys.executable, "python"),
)
def test_a_deliberate_exit_or_a_failure_before_training_is_passed_on(tmp_path, script, status):
    night = Night(tmp_path, RECOVER, "bash", "-c", script, before=logged())
    assert (night.status, night.launches) == (status, 1), night.log


@pytest.mark.parametrize(("mishap", "status"), [("exception", 1), ("segfault", 139), ("hang", 124)])
def test_the_same_error_at_the_same_step_ends_the_run_at_the_third_try(tmp_path, mishap, status):
    text = "at 0x7f00\x1b[2J $(touch forged)"
    night = Night(tmp_path, f"{RECOVER} --hang-timeout=4s", *LOOP, mishap, "--always", f"--text={text}")
    assert (night.status, night.launches) == (status, 3), night.log
    table, whole = night.history()
    assert whole["state"] == "failed" and "the same error has come 3 times" in whole["why"]
    assert table.count("at 0x7f00\\x1b[2J $(touch forged)") == 4 * (mishap == "exception")
    assert "\x1b" not in table and not (tmp_path / "forged").exists()


@pytest.mark.parametrize("mishap", ["exception", "kill"])
def test_the_same_error_at_other_steps_is_another(tmp_path, expected, mishap):
    night = Night(tmp_path, "--recover --save-every=off", *LOOP, mishap, "--at=3,4,5,6")
    assert (night.status, night.results, night.launches) == (0, expected, 5), night.log


def test_launches_that_never_get_to_a_checkpoint_come_to_an_end(tmp_path):
    steps = ",".join(map(str, range(2, 20)))
    night = Night(tmp_path, "--recover --save-every=off", *LOOP, "kill", f"--at={steps}", "--step-seconds=0")
    assert (night.status, night.launches) == (137, 10), night.log


def test_an_error_before_the_client_in_a_later_launch_is_read_from_the_log(tmp_path, expected):
    script = (
        f"set -e; {sys.executable} -c 'import os; 1 / (int(os.getenv(\"REQUEUE_BRIDGE_LAUNCH\")) - 2)'; {SHELL} kill"
    )
    night = Night(tmp_path, RECOVER, "bash", "-c", script, before=logged())
    assert (night.status, night.results) == (0, expected), night.log
    assert night.failures[1]["text"] == "ZeroDivisionError: division by zero"


def test_a_script_that_deals_with_its_own_crash_is_left_alone(tmp_path, expected):
    night = Night(tmp_path, RECOVER, "bash", "-c", f"{SHELL} exception || REQUEUE_BRIDGE_STAGE=b {SHELL}")
    assert (night.status, night.results, night.launches) == (0, expected, 1), night.log


def test_an_exception_that_the_script_catches_is_no_teardown(tmp_path):
    (tmp_path / "caught.py").write_text(
        "import time\nfrom bridge_client import Bridge\ntry:\n    with Bridge() as bridge:\n"
        "        bridge.stop_requested()\n        1 / 0\n"
        "except ArithmeticError:\n    time.sleep(12)\nprint('result 1')\n"
    )
    night = Night(tmp_path, RECOVER, sys.executable, "caught.py")
    assert (night.status, night.results, night.launches) == (0, {"1"}, 1), night.log


def test_a_port_that_another_program_holds_is_waited_for(tmp_path, expected):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        script = f"((REQUEUE_BRIDGE_LAUNCH > 1)) && export MISHAP_PORT={holder.getsockname()[1]}; exec {SHELL} kill"
        agent = Agent(tmp_path, "--recover", command=("bash", "-c", script))
        until(lambda: len(agent.records("failure")) == 4, 120, lambda: agent.log)
    assert (agent.wait(), results(agent.log)) == (0, expected), agent.log


def test_an_unseeded_script_has_the_same_random_start_in_each_launch(tmp_path):
    draw = f"{sys.executable} -c 'import random; print(\"result\", random.random())'"
    night = Night(tmp_path, RECOVER, "bash", "-ec", f"{draw}; {SHELL} kill --at=15,16 --step-seconds=0.15 > /dev/null")
    assert (night.launches, night.out.count("result"), len(night.results)) == (3, 3, 1)


@pytest.mark.parametrize("mishap", ["hang", "hang_with_the_gil", "freeze"])
def test_a_hang_is_shown_and_ended(tmp_path, expected, mishap):
    night = Night(tmp_path, f"{RECOVER} --hang-timeout=4s", *LOOP, mishap)
    assert (night.status, night.results, night.launches) == (0, expected, 2), night.log
    assert re.search(r"a hang: no progress for \S+ after step 5 .*; rank 0 on \S+ fell behind", night.log)
    shown = "no stack of rank 0" if mishap == "freeze" else f"mishaps.py.*in {mishap}\n.*in strike\n"
    assert re.search(shown, night.log)


def test_without_the_option_a_hang_is_only_shown(tmp_path, expected):
    agent = Agent(tmp_path, "--hang-timeout=2s", command=(*LOOP, "wait_for_go"))
    agent.wait_for("nothing is ended")
    (tmp_path / "go").touch()
    assert (agent.wait(), results(agent.log)) == (0, expected)
    assert agent.log.count("a hang") == 1 and "in wait_for_go" in agent.log and "has got on again" in agent.log
    assert agent.records("decision")[0]["paces"]["loop"] < 2


def test_work_outside_a_loop_is_no_hang(tmp_path, expected):
    script = f"sleep 5; {SHELL}; sleep 5; REQUEUE_BRIDGE_STAGE=b {SHELL}; sleep 5"
    night = Night(tmp_path, "--recover --hang-timeout=3s", "bash", "-ec", script)
    assert (night.status, night.results, night.launches) == (0, expected, 1) and "hang" not in night.log


@pytest.mark.parametrize("mishap", ["hang_at_exit", "hang_at_exit_with_the_gil", "leave_a_thread"])
def test_a_hang_at_exit_after_a_finished_run_is_a_finish(tmp_path, expected, mishap):
    night = Night(tmp_path, "--recover --hang-timeout=3s", "bash", "-ec", f"{SHELL} --end {mishap}; echo afterwards")
    assert (night.status, night.results, night.launches) == (0, expected, 1), night.log
    assert "afterwards" in night.out and night.history()[1]["state"] == "finished"


HEAD = """import atexit, sys, threading, time
from bridge_client import Bridge
leave = sys.exit
with Bridge() as bridge:
    bridge.stop_requested()
"""
BUSY = """
def work():
    end = time.time() + 9
    while time.time() < end:
        pass
    print("result late")
threading.Thread(target=work).start()
"""

UPLOAD = """
import socket
server = socket.create_server(("127.0.0.1", 0))
sender = socket.create_connection(server.getsockname())
def receive(peer=server.accept()[0]):
    while peer.recv(100_000):
        time.sleep(0.05)
def upload():
    sender.sendall(bytes(25_000_000))
    print("result late")
threading.Thread(target=receive, daemon=True).start()
atexit.register(upload)
"""
CHILD = "import multiprocessing as mp, os\nmp.Process(target=os.system, args=['sleep 9; echo result late']).start()"


@pytest.mark.parametrize(
    ("tail", "status", "printed"),
    [
        ("print('result kept')\ntime.sleep(3600)", 0, "kept"),
        ("time.sleep(9)\nprint('result late')", 0, "late"),
        (BUSY, 0, "late"),
        ("print('result kept')\natexit.register(time.sleep, 3600)\nsys.exit(3)", 3, "kept"),
        ("atexit.register(print, 'result late')\natexit.register(time.sleep, 3600)\nraise SystemExit(3)", 3, "late"),
        ("print('result kept')\nthreading.Thread(target=time.sleep, args=[3600]).start()\nleave(3)", 3, "kept"),
        ("print('result kept')\nthreading.Thread(target=time.sleep, args=[3600]).start()\nleave(0)", 0, "kept"),
        (UPLOAD, 0, "late"),
        (CHILD, 0, "late"),
    ],
    ids=[
        *("the last line", "not the last line", "a thread at work", "a status", "a status that is raised"),
        *("a status that we do not hear", "a success that we do not hear", "an upload", "a child at work"),
    ],
)
def test_ending_a_process_at_its_exit_costs_no_work_and_no_status(tmp_path, tail, status, printed):
    (tmp_path / "script.py").write_text(f"{HEAD}{tail}\n")
    night = Night(tmp_path, "--recover --hang-timeout=3s", sys.executable, "script.py")
    assert (night.status, night.results, night.launches) == (status, {printed}, 1), night.log


@pytest.mark.parametrize("then", ["", "import gc; gc.freeze()"], ids=["plain", "frozen"])
def test_a_process_that_is_ended_keeps_what_it_wrote_to_an_open_file(tmp_path, then):
    write = "scores = open('scores', 'w'); scores.write('0.93')"
    (tmp_path / "script.py").write_text(f"{HEAD}{write}\n{then}\natexit.register(time.sleep, 3600)\nsys.exit(3)\n")
    night = Night(tmp_path, "--recover --hang-timeout=3s", sys.executable, "script.py")
    assert "it is ended with status 3" in night.log
    assert (tmp_path / "scores").read_text() == "0.93"


TRAIN = """import os, subprocess, time
from bridge_client import Bridge
def train(fails):
    for step in range(3):
        bridge.stop_requested()
    assert not (fails and os.environ["REQUEUE_BRIDGE_LAUNCH"] == "1")
"""
LATE = "sleep 12; echo result $REQUEUE_BRIDGE_LAUNCH"
BLOCK = "try:\n    with Bridge() as bridge:\n        train(True)\n"


@pytest.mark.parametrize(
    ("tail", "printed"),
    [
        ("bridge = Bridge()\ntrain(False)\ntime.sleep(9)\nprint('result 1')", {"1"}),
        (f"{BLOCK}except AssertionError:\n    os.system('{LATE}')", {"1"}),
        (f"{BLOCK}finally:\n    print(subprocess.check_output('{LATE}', shell=True, text=True))", {"1", "2"}),
    ],
    ids=["after a bridge that is never closed", "in a handler", "to tidy up after a crash"],
)
def test_work_after_the_loop_is_left_to_finish(tmp_path, tail, printed):
    (tmp_path / "script.py").write_text(f"{TRAIN}{tail}\n")
    night = Night(tmp_path, "--recover --hang-timeout=5s", sys.executable, "script.py")
    assert (night.status, night.results, night.launches) == (0, printed, len(printed)), night.log


@pytest.mark.parametrize("mishap", ["exception", "kill", "hang", "exception --at=1 --step-seconds=0"])
@pytest.mark.parametrize(
    "script", ["[ -d out ] || {{ mkdir out; {}; }}", "((REQUEUE_BRIDGE_LAUNCH == 1)) && {} | cat; false | cat"]
)
def test_a_launch_that_never_gets_back_to_the_loop_has_not_finished(tmp_path, script, mishap):
    night = Night(tmp_path, f"{RECOVER} --hang-timeout=4s", "bash", "-ec", script.format(f"{SHELL} {mishap}"))
    assert (night.status, night.launches) == (124, 2) and "nothing took that up" in night.log, night.log


def test_a_crash_after_the_loop_does_not_ask_for_the_loop_again(tmp_path, expected):
    night = Night(tmp_path, RECOVER, "bash", "-ec", f"[ -d out ] || {{ mkdir out; {SHELL} --end exception; }}")
    assert (night.status, night.results, night.launches) == (0, expected, 2), night.log


OWN_WAY = """import os, pathlib, sys
from bridge_client import Bridge
path = pathlib.Path("own")
step = first = int(path.read_text()) if path.exists() else 0
with Bridge() as bridge:
    while step < 100:
        bridge.stop_requested()
        step += 1
        if step % 5 == 0:
            path.write_text(str(step))
            bridge.record_checkpoint(path, step if sys.argv[1] == "steps" else None)
        assert step != eval(sys.argv[2])
"""


@pytest.mark.parametrize(
    ("records", "fails_at", "status", "launches"),
    [("steps", "first + 22", 0, 5), ("none", "first + 22", 0, 5), ("steps", "23", 1, 3)],
)
def test_a_loop_that_loads_its_own_checkpoint_is_judged_by_its_progress(tmp_path, records, fails_at, status, launches):
    night = Night(tmp_path, "--recover", sys.executable, "-c", OWN_WAY, records, fails_at)
    assert (night.status, night.launches) == (status, launches), night.log


def test_a_checkpoint_that_is_final_once_more_is_no_progress(tmp_path):
    script = f"{HEAD}    open('model', 'w')\n    bridge.record_checkpoint('model', final=True)\n{{}}[3]"
    night = Night(tmp_path, "--recover", sys.executable, "-c", script)
    assert (night.status, night.launches) == (1, 3), night.log


def test_an_exception_that_the_script_turns_into_a_status_of_its_own_is_deliberate(tmp_path):
    script = f"{TRAIN}{BLOCK}except AssertionError:\n    os._exit(3)"
    night = Night(tmp_path, "--recover", sys.executable, "-c", script)
    assert (night.status, night.launches) == (3, 1), night.log
