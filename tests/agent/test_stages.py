"""No loop is given the checkpoint of another. A `Bridge` is known as a fit is, and needs no PyTorch to show it."""

import os
import socket
import sys
import tempfile
import time
import uuid
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from bridge_client import Bridge
from bridge_client._transport import calls
from tests.agent.test_bridge import save
from tests.rig.agent import OFFLINE, PUPPET, TORCHRUN, run

# It prints whose checkpoint it has got, and saves one of its own, which is final unless there is a file `cut`.
LOOP = """
import os, pathlib, sys, bridge_client
def train(who, *more, **options):
    with bridge_client.Bridge(**options) as bridge:
        found = bridge.resume_checkpoint()
        print(found and pathlib.Path(found.path).read_text(), flush=True)
        bridge.stop_requested()
        bridge.save_checkpoint(lambda path: pathlib.Path(path).write_text(who), 1, final=not os.path.exists("cut"))
        if os.path.exists("cut"):
            os._exit(1)
"""
OF_THE_COMMAND = "train(' '.join(sys.argv[1:]))"


def loop(agent, *words, code=OF_THE_COMMAND, cut=False, env=None, before=()):
    Path("loop.py").write_text(LOOP + code)
    Path("cut").touch() if cut else Path("cut").unlink(missing_ok=True)
    return run(*before, sys.executable, "loop.py", *words, env={**agent.environ, **(env or {})})


def test_each_loop_of_a_process_has_its_own(agent):
    for expected in ((None, None), (1, 2)):
        for step, earlier in enumerate(expected, 1):
            with Bridge() as bridge:
                assert getattr(bridge.resume_checkpoint(), "step", None) == earlier
                save(bridge, step)
        agent.next_attempt(99)


def test_two_commands_that_come_in_another_order(agent):
    assert [loop(agent, model).stdout for model in "AB"] == ["None\n", "None\n"]
    agent.next_attempt(99)
    assert [loop(agent, model).stdout for model in "CBA"] == ["None\n", "B\n", "A\n"]


@pytest.mark.parametrize("cut", [False, True], ids=["finished", "cut off"])
def test_within_a_submission_any_other_argument_is_another_loop(agent, cut):
    for name in (
        "2024.csv",
        "2025.csv",
        today := f"{datetime.now():%Y-%m-%d}.csv",
        *(ids := [f"{uuid.uuid4()}" for _ in "ab"]),
    ):
        Path(name).touch()
    # Those files were there before the attempt.
    env = {"REQUEUE_BRIDGE_ATTEMPT_BEGAN": (datetime.now().astimezone() + timedelta(seconds=5.1)).isoformat()}
    pairs = [
        ("--task_name a", "--task_name b"),
        ("--data 2024.csv", "--data 2025.csv"),
        (f"--day {today}", "--day 2024.csv"),
        (f"--input {ids[0]}", f"--input {ids[1]}"),
        ("--seed 20240101", "--seed 20240102"),
        ("--revision 3fa8c1d2", "--revision 9be07a41"),
        ("--since 2024-01-01T10:00:00", "--since 2024-01-02T10:00:00"),
        ("--epochs 3", "--epochs 5"),
        ("--batch_size=2", "--batch_size=4"),
        ("--output_dir out/a", "--output_dir out/b"),
        ("--job_id 0", "--job_id 1"),
        ("hydra.version=1", "hydra.version=2"),
    ]
    for side in range(2):
        assert {loop(agent, *pair[side].split(), cut=cut, env=env).stdout for pair in pairs} == {"None\n"}
        agent.next_attempt(99)


def test_so_is_another_value_of_a_variable_that_the_script_names(agent):
    for path in ("a", "b"):
        assert loop(agent, code="train(os.environ['DATA_PATH'])", env={"DATA_PATH": path}, cut=True).stdout == "None\n"
        agent.next_attempt(99)


@pytest.mark.parametrize("cut", [False, True], ids=["finished", "cut off"])
def test_what_belongs_to_the_attempt_is_excused_by_its_value_and_named(agent, tmp_path, cut):
    said = []
    for job in ("4711", "4712"):
        with socket.create_server(("127.0.0.1", 0)) as server, tempfile.TemporaryDirectory(prefix="data") as folder:
            words = [f"--a=runs/{datetime.now():%Y-%m-%d/%H-%M-%S.%f}", "--b", time.time(), f"c=job-{job}"]
            words += ["--d", f"tcp://node{job}:{server.getsockname()[1]}", f"{folder}/x", f"--e={uuid.uuid4().hex}"]
            env = {"REQUEUE_BRIDGE_JOB_IDS": job, "SLURMD_NODENAME": f"node{job}"}
            said.append(loop(agent, *words, code="train('it')", env=env, cut=cut))
        agent.next_attempt(99)
    assert said[1].stdout == "it\n", said[1].stderr
    for excuse in (
        "a time within the attempt",
        "the job's id",
        "job's node and a port",
        "a temporary folder",
        "a UUID",
    ):
        assert excuse in said[1].stderr


def test_an_exact_match_wins_over_an_excused_one(agent):
    first, second = (uuid.uuid4().hex for _ in range(2))
    loop(agent, first), loop(agent, second, cut=True)
    agent.next_attempt(99)
    assert loop(agent, second).stdout == f"{second}\n"


@pytest.mark.parametrize("values", ["[True, False]", "[0.1 ** (1 / 3), 0.1 ** (2 / 3)]"])
def test_a_field_of_a_loops_configuration_tells_twins_apart(agent, values):
    code = f"for options in [{{'x': x}} for x in {values}][int(sys.stdin.read()):][:1]:\n    train('it')"
    for skipped in "01":
        assert loop(agent, code=code, before=("sh", "-c", f'echo {skipped} | "$@"', "-")).stdout == "None\n"
        agent.next_attempt(99)


def test_what_the_script_sets_or_merely_holds_is_no_part_of_its_command(agent):
    code = "os.environ['CACHE'] = run_id = os.urandom(4).hex()\n"
    code += "cloud = type('Cloud', (), {'__fspath__': lambda _: os._exit(3)})()\ntrain('it')"
    for expected in ("None\n", "it\n"):
        assert loop(agent, code=code).stdout == expected
        agent.next_attempt(99)


def test_a_finished_loop_whose_code_is_edited_trains_again(start_agent):
    agent = start_agent().join()
    for body, expected in ((1, "None\n"), (1, "it\n"), (2, "None\n")):
        assert loop(agent, code=f"def loss(): return {body}\ntrain('it')").stdout == expected
        agent = agent.submitted_again(start_agent)


def test_a_finished_loop_that_is_trained_again_in_each_attempt_stalls_the_run(start_agent):
    agent = start_agent("--requeue-on-exit=99", "--max-stalled-attempts=2").join()
    for attempt in range(3):
        said = loop(agent, code="mine = os.urandom(4).hex()\ntrain('it')").stderr
        agent.next_attempt(99) if attempt < 2 else agent.finish(99)
    assert "mine has changed" in said and agent.records("end")[-1]["outcome"] == "stalled"


def test_a_command_that_names_its_own_checkpoint_resumes(agent):
    loop(agent, "A", cut=True)
    agent.next_attempt(99)
    assert loop(agent, "A", "--from", agent.records("checkpoint")[0]["path"]).stdout == "A\n"


ENSEMBLE = """
import random, time
began, is_first = time.perf_counter(), os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1"
def member(name):
    took = time.perf_counter() - began
    train("member " + name)
member(pathlib.Path("next").read_text())
"""


@pytest.mark.parametrize(
    ("cut", "same", "other"), [(False, "member a\n", "None\n"), (True, "member a\n", "member a\n")]
)
def test_a_plain_value_tells_twins_apart_but_never_holds_up_the_only_unfinished(agent, cut, same, other):
    outputs = []
    for name in "aab":
        Path("next").write_text(name)
        outputs.append(loop(agent, code=ENSEMBLE, cut=cut).stdout)
        agent.next_attempt(99)
    assert outputs == ["None\n", same, other]


def test_a_value_that_is_new_in_each_attempt_does_not_keep_a_pipeline_from_getting_on(agent):
    code = "mine = os.urandom(4).hex()\ntrain('first', stage='first')\nopen('cut', 'w')\ntrain('second')"
    assert loop(agent, code=code).stdout == "None\nNone\n"
    for _ in range(2):
        agent.next_attempt(99)
        assert loop(agent, code=code).stdout == "first\nsecond\n"


def test_nor_does_one_that_is_new_for_each_fold_beside_a_whole_corpus(agent):
    code = "corpus, large = 'word ' * 10**7, 10**5000\nfor fold in range(2):\n"
    code += "    fold and open('cut', 'w')\n    train(str(fold), os.urandom(4).hex())"
    for expected in ("None\nNone\n", "0\n1\n"):
        assert loop(agent, code=code).stdout == expected
        agent.next_attempt(99)


def test_a_new_submission_may_extend_and_resize_but_not_edit(start_agent):
    agent, code = start_agent().join(), "train('it', total_steps=int(sys.argv[1]))"
    loop(agent, 100, "--batch_size=2", "--rate=0.1", code=code)
    agent = agent.submitted_again(start_agent)
    assert loop(agent, 200, "--batch_size=4", "--rate=0.1", code=code).stdout == "it\n"
    for words, named in (
        ((200, "--batch_size=4", "--rate=0.2"), "--rate was 0.1 and is now 0.2"),
        ((150, "--batch_size=4", "--rate=0.2"), "max_steps was 200 and is now 150"),
        ((150, "--batch_size=8", "--rate=0.2"), "--batch_size was 4 and is now 8"),
    ):
        agent = agent.submitted_again(start_agent)
        done = loop(agent, *words, code=code)
        assert done.stdout == "None\n" and named in done.stderr and "It trains afresh" in done.stderr


def test_an_argument_that_is_new_in_each_attempt_ends_the_run_with_that_cause(start_agent):
    agent = start_agent("--requeue-on-exit=99", "--max-stalled-attempts=2").join()
    for word in "ab":
        loop(agent, "--name", word, cut=True)
        agent.next_attempt(99)
    assert "--name has changed. If they are one fit, keep its command" in loop(agent, "--name", "c", cut=True).stderr
    assert (agent.finish(99), agent.records("end")[-1]["outcome"]) == (124, "stalled")


def test_no_text_of_a_script_reaches_the_ledger_the_log_or_an_alert(start_agent):
    agent, said = start_agent("--on-change=fail", "--alert=cat >> alerts").join(), ""
    code = "db_pass = sys.argv[2]; options = {'aws': os.environ['AWS'], '4ML2Q9X7AIKA'[::-1]: 1}; train('it')"
    for key in ("swordfish", "hunter2"):
        said += loop(agent, "--db", key, f"-p{key}", f"{key}x==", f"x={key}", code=code, env={"AWS": key}).stderr
        agent = agent.submitted_again(start_agent, "--on-change=fail", "--alert=cat >> alerts") if not said else agent
    assert "$AWS has changed" in said and "--db has changed" in said
    agent.finish(1)
    stored = (path.read_bytes() for path in Path(".requeue-bridge").glob("[rc]*/**/*") if path.is_file())
    everything = b"".join([*stored, said.encode(), agent.log.encode(), Path("alerts").read_bytes()])
    assert b"swordfish" not in everything and b"hunter2" not in everything and b"AKIA7X9Q2LM4" not in everything


def test_two_of_one_command_at_once_load_nothing(agent):
    code = (
        "import subprocess\nwith bridge_client.Bridge() as bridge:\n    print(bridge.resume_checkpoint(), flush=True)\n"
    )
    code += "    bridge.save_checkpoint(lambda path: open(path, 'w').write('x'), 1)\n"
    code += "    if sys.stdin.read():\n        subprocess.run([sys.executable, 'loop.py'], input='')"
    for _ in range(2):
        done = loop(agent, code=code, before=("sh", "-c", 'echo again | "$@"', "-"))
        assert done.stdout == "None\nNone\n" and "cannot be told from another" in done.stderr
        agent.next_attempt(99)


def test_a_rank_that_torchrun_restarts_keeps_its_stage(agent):
    code = "import time\nbegan = time.time()\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '1': os.unlink('cut')\n"
    torchrun = (*OFFLINE, *TORCHRUN[:-1], "--max-restarts=1", "--no-python")
    assert loop(agent, "A", code=code + OF_THE_COMMAND, cut=True, before=torchrun).stdout == "None\nA\n"


# A client that sends no fingerprint, as a program with stubs of its own.


def hello(identity):
    claim = uuid.uuid4().hex
    return calls.get_status(claim=claim, identity=identity, activity="ACTIVITY_STARTING", list_checkpoints=True)


def test_without_a_fingerprint_the_first_loop_keeps_the_stage(agent):
    assert [hello(identity).stage_taken for identity in "AB"] == [False, True]
    calls.record_checkpoint("", {"path": "/of/A", "step": 1})
    agent.next_attempt(99)
    second, first = hello("B"), hello("A")
    assert second.stage_taken and [one.path for one in first.checkpoints] == ["/of/A"]
    agent.next_attempt(99)
    assert hello("C").stage_in_doubt


@pytest.mark.parametrize(("final", "found"), [(False, "old\n"), (True, "None\n")])
def test_the_checkpoint_of_such_a_loop_goes_to_another_command_only_if_it_is_unfinished(agent, final, found):
    hello("A")
    Path("old").write_text("old")
    calls.record_checkpoint("", {"path": os.path.abspath("old"), "step": 1, "final": final})
    agent.next_attempt(99)
    assert loop(agent, "B").stdout == found


def test_a_loop_without_a_stage_that_sigterm_ends_has_not_finished_the_run(start_agent):
    agent = start_agent(command=("bash", "-c", f"trap 'exit 0' TERM; {PUPPET}")).join()
    calls.get_status(claim="a", identity="A", activity="ACTIVITY_STARTING")
    calls.get_status(claim="a", activity="ACTIVITY_DONE")
    assert hello("B").stage_taken
    agent.process.terminate()
    agent.wait()
    assert agent.records("end")[-1]["outcome"] == "terminated"
