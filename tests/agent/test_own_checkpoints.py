"""`--checkpoints`, with real files and processes and no Slurm."""

import json
import os
import re
import resource
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.rig import tools
from tests.rig.agent import records, run
from tests.rig.selection import full_except
from tests.rig.wait import until

PROGRAM = tools.CHECKOUT / "tests/workloads/saves_itself.py"
EXAMPLE = tools.CHECKOUT / "examples/own_checkpoints.py"
GIVEN = '${REQUEUE_BRIDGE_CHECKPOINT:+"$REQUEUE_BRIDGE_CHECKPOINT"}'
WAYS = (
    *("overwritten", "in_place", "reopened", "numbered", "pruned_first", "linked", "archive"),
    *("folders", "one_folder", "renamed_folders"),
)


def program(way, epochs, given=GIVEN):
    return ("bash", "-c", f"exec {sys.executable} -S {PROGRAM} {way} {epochs} {given}")


def example(options="", given=GIVEN):
    resume = "${REQUEUE_BRIDGE_CHECKPOINT:+--resume} " + given if given else ""
    return ("bash", "-c", f"exec {sys.executable} {EXAMPLE} --epoch-seconds=0.5 {options} {resume}")


def events(word="", name="out"):
    path = Path(f"{name}.events")
    return [line for line in (path.read_text().splitlines() if path.exists() else []) if line.startswith(word)]


def tell(*words):
    [folder] = Path(".requeue-bridge/runs").iterdir()
    return run("bridge-agent", *words, folder.name, timeout=90)


def wait_for_saves(agent, count):
    until(lambda: len(agent.records("ownsave")) >= count, 60, lambda: f"{count} saves:\n{agent.log}")


@pytest.mark.parametrize("way", full_except(WAYS, "overwritten", "pruned_first", "linked", "archive", "one_folder"))
def test_a_crash_in_mid_write_costs_only_that_save(start_agent, way):
    mishap = "exception" if way == "archive" else "crash"
    agent = start_agent("--recover", "--checkpoints=out/*", command=program(way, 5), env={"MISHAP": mishap})
    assert agent.wait() == 0, agent.log
    assert (events("from"), events("saved")) == (["from 0", "from 3"], [f"saved {n}" for n in range(1, 6)]), agent.log
    assert "NOT protected" not in agent.log and not list(Path(".requeue-bridge").glob("checkpoints/*/copies"))


@pytest.mark.parametrize("way", full_except(WAYS, "reopened", "folders"))
def test_so_does_a_hang_there(start_agent, way):
    options = ("--recover", "--hang-timeout=12s", "--checkpoints=out/*")
    agent = start_agent(*options, command=program(way, 5), env={"MISHAP": "hang"})
    assert agent.wait() == 0, agent.log
    assert events("from") == ["from 0", "from 3"] and "a hang: no new checkpoint for" in agent.log, agent.log


@pytest.mark.parametrize("way", full_except(WAYS, "reopened", "renamed_folders"))
def test_a_crash_in_the_very_first_save_starts_over(start_agent, way):
    env = {"MISHAP": "crash", "AT": "1", "PAUSE": "2", "EPOCH": "0.2"}
    agent = start_agent("--recover", "--checkpoints=out/*", command=program(way, 1), env=env)
    assert (agent.wait(), events("from")) == (0, ["from 0", "from 0"]), agent.log
    assert "does not count as a checkpoint" in agent.log


@pytest.mark.parametrize("way", full_except(WAYS, "reopened", "one_folder"))
def test_a_stop_in_mid_write_comes_just_after_that_save(start_agent, way):
    agent = start_agent("--checkpoints=out/*", command=program(way, 4), env={"EPOCH": "2.5"})
    until(lambda: "saving 3" in events(), 60, lambda: agent.log)
    agent.process.send_signal(signal.SIGUSR1)
    assert agent.wait() == 0, agent.log
    assert events()[-5:] == ["saving 3", "saved 3", "from 3", "saving 4", "saved 4"], agent.log
    assert "was lost" not in agent.log


def test_a_writer_that_dies_while_the_script_lingers_has_left_nothing_whole(start_agent):
    script = f"{sys.executable} -S {PROGRAM} in_place 5 {GIVEN} || {{ sleep 12; kill -KILL $$; }}"
    agent = start_agent("--recover", "--checkpoints=out/*", command=("bash", "-c", script), env={"MISHAP": "crash"})
    assert (agent.wait(), events("from")) == (0, ["from 0", "from 3"]), agent.log


def test_a_shell_program_with_spaces_in_its_path_crashes_with_status_1(start_agent):
    script = r"""
        step=$(cat "${REQUEUE_BRIDGE_CHECKPOINT:-/dev/null}"); echo "from ${step:=0}" >> out.events; mkdir -p "my out"
        while ((step++ < 5)); do
            sleep 1.5; ((step == 4 && REQUEUE_BRIDGE_LAUNCH == 1)) && : > "my out/a state" && exit 1
            echo $step > "my out/a state"
        done"""
    env = {"REQUEUE_BRIDGE_CHECKPOINTS": " $PWD/my out/a *\n", "PWD": os.getcwd()}
    agent = start_agent("--recover", command=("bash", "-c", script), env=env)
    assert (agent.wait(), events("from")) == (0, ["from 0", "from 3"]), agent.log
    assert f"that is a copy, since {Path.cwd()}/my out/a state has changed" in agent.log


def test_old_files_are_neither_progress_nor_touched_and_a_large_folder_is_seldom_listed(start_agent):
    (out := Path("out")).mkdir()
    for name, age in (("epoch-99.bin", 0), ("last.bin", 3600), ("epoch-77.bin", -3600)):
        (out / name).write_text("a stranger's")
        os.utime(out / name, (time.time() - age,) * 2)
    for number in range(20_000):
        os.link(out / "last.bin", out / f"sample-{number}.png")
    before = {name: (out / name).stat().st_ctime_ns for name in ("epoch-99.bin", "last.bin", "epoch-77.bin")}
    env = {"MISHAP": "crash", "REQUEUE_BRIDGE_CHECKPOINT": "out/last.bin"}
    agent = start_agent("--recover", "--checkpoints=out/*.bin", command=program("numbered", 5), env=env)
    wait_for_saves(agent, 3)
    Path("brought.bin").write_text("an old one, moved here later")
    os.utime("brought.bin", (1e9, 1e9))
    Path("brought.bin").rename(out / "epoch-88.bin")
    assert (agent.wait(), events("from")) == (0, ["from 0", "from 3"]), agent.log
    # On a busy machine, the first listing with a new match may already show later ones.
    recorded = [Path(one["path"]).name for one in agent.records("ownsave")]
    assert recorded in ([f"epoch-{n}.bin" for n in range(first, 6)] for first in (1, 2, 3))
    assert "are not this run's" in agent.log and before == {name: (out / name).stat().st_ctime_ns for name in before}


def test_the_commands_of_a_login_node(start_agent):
    agent = start_agent("--checkpoints=out/last.bin", command=program("overwritten", 99), env={"EPOCH": "2"})
    wait_for_saves(agent, 2)
    last = str(Path("out/last.bin").resolve())
    row = until(lambda: (row := json.loads(tell("status", "--json").stdout))["state"] == "training" and row)
    # It is the copy if the next save has begun meanwhile.
    assert row["checkpoint"].endswith("/last.bin") and row["unsaved_seconds"] is not None
    assert tell("save").stdout.split()[-1] == last
    done = tell("stop")
    assert (done.returncode, agent.wait(), events()[-1].split()[0]) == (0, 124, "saved"), done.stderr + agent.log
    assert "the program's next save" in done.stderr
    whole = json.loads(tell("history", "--json").stdout)
    assert whole["checkpoint"] == last and 0.3 < whole["goodput"] < 0.95 and whole["seconds"]["saving"] > 1
    *_, older, newest = json.loads(tell("checkpoints", "--json").stdout)
    assert newest["path"] == last and "/copies/" in older["path"] and older["sound"] and newest["sound"]

    # A rehearsal cannot be submitted, but the choice is noted.
    assert "goes back to" in tell("resume", "--from", older["path"]).stderr
    saved, content = len(events("saved")), Path(last).read_bytes()
    assert tell("clean", "--yes").returncode == 0
    assert len(list(Path(".requeue-bridge").glob("checkpoints/*/copies/*"))) == 1 and os.path.exists(older["path"])
    again = start_agent(f"--run-id={row['run']}", "--checkpoints=out/last.bin", command=program("overwritten", 0))
    assert (again.wait(), events("from")[-1]) == (0, f"from {saved - 1}"), again.log
    assert tell("clean", "--everything", "--yes").returncode == 0 and Path(last).read_bytes() == content


def test_a_second_live_run_with_the_same_pattern_is_refused(start_agent):
    agent = start_agent("--checkpoints=out/*.json", command=example("--epochs=999"))
    wait_for_saves(agent, 1)
    other = ("bridge-agent", "rehearse", "--stop-after=never", "--checkpoints")
    done = run(*other, "./out/../out/*.json", "--", "touch", "ran")
    assert done.returncode == 2 and "each would take the other's saves" in done.stderr and not Path("ran").exists()
    assert run(*other, "out/$REQUEUE_BRIDGE_RUN/*.json", "--", "true").returncode == 0
    agent.close()
    assert run(*other, "out/*.json", "--", "true").returncode == 0


def test_a_checkpoint_that_the_program_cannot_load_is_passed_over(start_agent):
    script = r"""
        echo "from ${REQUEUE_BRIDGE_CHECKPOINT##*/}" >> out.events; mkdir -p out
        case ${REQUEUE_BRIDGE_CHECKPOINT##*/} in
            "") echo [1] > out/1.json; sleep 0.1; echo [2] > out/2.json; kill -KILL $$ ;;
            2.json) exit 1 ;;
        esac"""
    agent = start_agent("--recover", "--checkpoints=out/*.json", command=("bash", "-c", script))
    assert (agent.wait(), events()) == (0, ["from ", "from 2.json", "from 2.json", "from 1.json"]), agent.log


@pytest.mark.parametrize("name", ["last.json", "model"])
def test_what_a_program_saves_where_it_has_loaded_a_copy_from_is_kept(start_agent, name):
    script = f"""
        [[ $REQUEUE_BRIDGE_CHECKPOINT ]] && echo [2] > "${{REQUEUE_BRIDGE_CHECKPOINT%/*}}/{name}" && exit
        echo [1] > last.json; until [[ -e crash ]]; do sleep 0.1; done; : > last.json; exit 1"""
    agent = start_agent("--recover", "--checkpoints=last.json", command=("bash", "-c", script))
    copy = until(lambda: next(Path(".requeue-bridge").glob("checkpoints/*/copies/[!p]*/last.json"), None))
    Path("crash").touch()
    assert (agent.wait(), copy.with_name(name).read_text()) == (0, "[2]\n"), agent.log
    assert f"the program writes into {copy.parent.resolve()}" in agent.log


@pytest.mark.parametrize(("first", "second"), [("$n/a", "$n/b"), ("$n", "$n")], ids=["a folder", "a file"])
def test_a_chmod_between_two_parts_of_a_save_is_not_taken_for_a_rename(start_agent, first, second):
    script = f"""
        [[ $REQUEUE_BRIDGE_CHECKPOINT ]] && echo "from ${{REQUEUE_BRIDGE_CHECKPOINT##*/}}" > out.events && exit
        for n in 1 2 3; do
            mkdir -p "$(dirname out/{first})"; seq 999 > out/{first}; sleep 0.05; chmod 750 out/$n; sleep 1.5
            ((n == 3)) && kill -KILL $$; seq 999 >> out/{second}; sleep 1.5
        done"""
    agent = start_agent("--recover", "--checkpoints=out/*", command=("bash", "-c", script))
    assert (agent.wait(), events()) == (0, ["from 2"]), agent.log


def test_the_last_copy_stays_while_no_newer_one_can_be_made(start_agent):
    script = r"""
        [[ $REQUEUE_BRIDGE_CHECKPOINT ]] && exec cp "$REQUEUE_BRIDGE_CHECKPOINT" loaded
        for n in 1 2 3 4; do
            echo "[$n, \"$(head -c $((n > 1 ? 9000000 : 0)) /dev/zero | tr '\0' a)\"]" > last.json
            until [[ -e seen-$n ]]; do sleep 0.1; done
        done; : > last.json; exit 1"""
    agent = start_agent("--recover", "--checkpoints=last.json", command=("bash", "-c", script))
    until(lambda: list(Path(".requeue-bridge").glob("checkpoints/*/copies/[!p]*/last.json")))
    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, (8_000_000,) * 2)
    for count in range(1, 5):
        wait_for_saves(agent, count)
        Path(f"seen-{count}").touch()
    assert (agent.wait(), json.loads(Path("loaded").read_text())) == (0, [1, ""]), agent.log


def test_a_slash_at_the_end_leaves_out_the_files_beside_the_folders(start_agent):
    script = """
        [[ $REQUEUE_BRIDGE_CHECKPOINT ]] && echo "from ${REQUEUE_BRIDGE_CHECKPOINT##*/}" > out.events && exit
        mkdir out new; echo 1 > new/weights; sleep 0.1; mv new out/1; sleep 0.1; echo [1] > out/loss.json; exit 42"""
    agent = start_agent("--checkpoints=out/*/", "--requeue-on-exit=42", command=("bash", "-c", script))
    assert (agent.wait(), events()) == (0, ["from 1"]), agent.log


def test_the_same_save_again_is_no_progress(start_agent):
    script = "mkdir -p out; echo [1] > out/last.json; exit 42"
    agent = start_agent("--checkpoints=out/last.json", "--requeue-on-exit=42", command=("bash", "-c", script))
    assert agent.wait() == 124 and "3 attempts in a row made no progress" in agent.log
    assert len(agent.records("start")) == 4


@pytest.mark.parametrize("then", ["exit 0", "true"], ids=["it exits", "it goes on"])
def test_a_program_that_saves_on_a_signal(start_agent, then):
    script = f"""
        [[ $REQUEUE_BRIDGE_CHECKPOINT ]] && exec cp "$REQUEUE_BRIDGE_CHECKPOINT" loaded
        trap '{{ echo first half; sleep 2; echo second half; }} > state; {then}' USR2
        touch ready; while true; do sleep 0.1; done"""
    options = ("--checkpoints=state", "--notify-signal=USR2", "--exit-grace=1s")
    agent = start_agent(*options, command=("bash", "-c", script))
    until(Path("ready").exists)
    agent.process.send_signal(signal.SIGUSR1)
    assert agent.wait() == 0 and Path("loaded").read_text() == "first half\nsecond half\n", agent.log


def test_a_save_on_our_own_sigterm_is_not_cut_off(start_agent):
    script = """
        [[ $REQUEUE_BRIDGE_CHECKPOINT ]] && exit
        trap '{ echo [; sleep 3; echo 0]; } > state.json; exit' TERM
        while true; do echo "[$((++step))]" > state.json; sleep 1.5 & wait; done"""
    agent = start_agent("--checkpoints=state.json", command=("bash", "-c", script))
    wait_for_saves(agent, 1)
    agent.process.send_signal(signal.SIGUSR1)
    assert agent.wait() == 0 and json.loads(Path("state.json").read_text()) == [0], agent.log


def test_beside_a_client_the_loop_decides_the_stop(start_agent):
    Path("both.py").write_text(
        "import json, os, time\nfrom bridge_client import Bridge, Interrupted\n"
        "with Bridge() as bridge:\n"
        "    checkpoint = bridge.resume_checkpoint()\n"
        "    print('from', checkpoint and checkpoint.step, os.environ.get('REQUEUE_BRIDGE_CHECKPOINT'), flush=True)\n"
        "    for step in range(0 if checkpoint else 999):\n"
        "        with open('last.json', 'w') as file: json.dump([step], file)\n"
        "        if bridge.stop_requested():\n"
        "            time.sleep(3)\n"
        "            bridge.request_requeue(bridge.save_checkpoint(lambda to: open(to, 'w').write('x'), step), step)\n"
        "            raise Interrupted\n"
        "        time.sleep(0.5)\n"
    )
    agent = start_agent("--checkpoints=last.json", command=(sys.executable, "both.py"))
    wait_for_saves(agent, 2)
    agent.process.send_signal(signal.SIGUSR1)
    assert agent.wait() == 0, agent.log
    [saved] = agent.records("checkpoint")
    assert f"from {saved['step']} {Path.cwd()}/last.json" in agent.log and "ending the workload" not in agent.log
    assert json.loads(tell("history", "--json").stdout)["checkpoint"] == saved["path"]


def rehearse(*words, cwd):
    return run("bridge-agent", "rehearse", "--stop-after=1s", *words, cwd=cwd, timeout=120)


def test_a_rehearsal_says_what_it_has_checked(tmp_path):
    done = rehearse("--checkpoints=out/*.json", "--", *example("--epochs=999"), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"rehearsal passed\. Checked: .*saved anew\. Not checked: whether it loaded.*weights", done.stderr)
    before, after = done.stdout.split("starting after epoch ")[1:]
    assert after.split()[0] == re.findall(r"epoch (\d+):", before)[-1]


def test_a_rehearsal_fails_for_a_program_that_starts_over(tmp_path):
    done = rehearse("--checkpoints=out/*.json", "--", *example("--epochs=999", given=""), cwd=tmp_path)
    assert done.returncode == 1 and "it has started over" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), ["no client connected within 2s", "Resumable", "docs/own-loop.md", "docs/own-checkpoints.md"]),
        (("--checkpoints=uot/*",), ["nothing new matches --checkpoints uot/* within 2s", "check the pattern"]),
    ],
)
def test_a_rehearsal_does_not_run_to_its_end_what_nothing_protects(tmp_path, options, words):
    done = rehearse("--start-within=2s", *options, "--", *example("--epochs=999"), cwd=tmp_path)
    assert done.returncode == 1 and all(one in done.stderr for one in (*words, "rehearsal FAILED")), done.stderr
    assert [one["outcome"] for one in records(tmp_path, "end")] == ["unfinished"]


def test_a_crash_of_a_script_with_its_own_resume_code_is_told_the_remedy(start_agent):
    agent = start_agent("--recover", command=program("overwritten", 2), env={"MISHAP": "crash", "AT": "2"})
    assert agent.wait() == 137
    assert "name its files with --checkpoints" in agent.log and "ever trained" not in agent.log


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("s3://bucket/*.pt -- true", "no pattern of files"),
        ("--recover -- true", "no pattern of files"),
        ("out/$NONESUCH/*.pt -- true", "$NONESUCH is not set"),
        ("out/{a,b}.pt -- true", "only a shell expands"),
        ("out/{1..9}.pt -- true", "only a shell expands"),
        ("out/${HOME:-a}/*.pt -- true", "only a shell understands ${HOME:-a}"),
        ("out/[[:digit:]]* -- true", "only a shell understands [:digit:]"),
        ("a.pt b.pt -- true", "put the pattern in quotes"),
    ],
)
def test_a_bad_pattern_gets_one_line(tmp_path, words, remedy):
    (tmp_path / "b.pt").touch()
    done = run("bridge-agent", "run", "--checkpoints", *words.split(), cwd=tmp_path)
    assert (done.returncode, remedy in done.stderr, done.stderr.count("\n")) == (2, True, 1), done.stderr
