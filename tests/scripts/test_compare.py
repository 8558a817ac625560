"""`rehearse --compare` passes only where the steps after a resume are those without one, and else says why not."""

import re
import signal
import subprocess
import sys

import pytest

from tests.rig import hugging_face, tools
from tests.rig.agent import CLEAN, OFFLINE, TORCHRUN, records, run
from tests.rig.selection import full
from tests.rig.wait import until

SCRIPT = tools.CHECKOUT / "tests/workloads/compared.py"
COMPARE = ("bridge-agent", "rehearse", "--compare", "--stop-after=never")
AGREE = "batches, losses, weights, attributes and random state agree for"
BAD_RESUME, NOT_DETERMINISTIC = "the resume is at fault", "the script is not deterministic"


def compare(folder, *words, prefix=(), env=None):
    return run(*prefix, *COMPARE, *words, cwd=folder, env=env)


def test_what_belongs_to_an_attempt_is_no_alarm_and_the_control_leaves_the_run_as_it_was(tmp_path):
    done = compare(tmp_path, "--compare-steps=6", "--finish", "--", sys.executable, SCRIPT, "clocks")
    assert done.returncode == 0, done.stderr
    assert f"{AGREE} 6 steps after the resume, from step 8 to 13" in done.stderr
    assert "as a clock does: mark of Reporter 1, process of Reporter 1\n" in done.stderr
    assert done.stdout.count("finished at") == 1 and "finished at 20 True" in done.stdout
    # The script has no seed, so its data is the same only with the run's random start.
    assert len(re.findall(r"resumed at step 7 .*, exactly", done.stderr)) == 2
    assert len(records(tmp_path, "start")) == 3
    # A file of the control's would have made ModelCheckpoint number the next one.
    assert not list(tmp_path.rglob("*-v[0-9].ckpt")) and not list(tmp_path.rglob("compare"))


def test_two_ranks_up_to_the_end_of_the_fit(tmp_path):
    done = compare(tmp_path, "--", *TORCHRUN, SCRIPT, prefix=OFFLINE)
    assert done.returncode == 0, done.stderr
    assert "to 12 (the fit ended before all 20)" in done.stderr
    assert "finished at" not in done.stdout and "control" not in done.stderr


@pytest.mark.parametrize(
    ("planted", "found", "verdicts"),
    [
        ("average", "at step 7, before it trains: average.0.weight of Averager 1 differs", [BAD_RESUME]),
        ("batch", "at step 8: the batch differs", [BAD_RESUME]),
        ("kernels", "right after the resume, every part was as it had been saved", [NOT_DETERMINISTIC]),
        full("loss", "at step 8: the loss is ", [BAD_RESUME]),
        full("weights", "at step 9: the weight net.2.bias differs", [BAD_RESUME]),
        full("kernels average", "before it trains: average.0.weight", [BAD_RESUME, NOT_DETERMINISTIC]),
        full("unseeded", "the script does not begin the same way twice", []),
    ],
)
def test_it_names_what_parts_first_and_why(tmp_path, planted, found, verdicts):
    done = compare(tmp_path, "--compare-steps=4", "--", sys.executable, SCRIPT, *planted.split())
    assert done.returncode == 1
    assert found in done.stderr and "rehearsal FAILED" in done.stderr, done.stderr
    assert [one for one in (BAD_RESUME, NOT_DETERMINISTIC) if one in done.stderr] == verdicts


@pytest.mark.full
def test_the_control_finds_the_step_of_a_stop_that_fell_at_a_time(tmp_path):
    done = compare(tmp_path, "--stop-after=0.7s", "--", sys.executable, SCRIPT, "timed", "clocks")
    assert done.returncode == 0 and "as a clock does" in done.stderr, done.stderr


@pytest.mark.full
def test_the_control_loads_the_fits_that_had_finished(tmp_path):
    done = compare(tmp_path, "--finish", "--compare-steps=4", "--", sys.executable, SCRIPT, "second", "clocks")
    assert done.returncode == 0 and "as a clock does" in done.stderr, done.stderr
    assert done.stderr.count("so it is not trained again") == 3


@pytest.mark.full
def test_a_control_that_crashes_proves_nothing_and_the_run_still_finishes(tmp_path):
    done = compare(tmp_path, "--finish", "--compare-steps=2", "--", sys.executable, SCRIPT, "clocks", "crash")
    assert done.returncode == 1 and "the cause is unknown" in done.stderr, done.stderr
    assert len(re.findall(r"resumed at step 7 .*, exactly", done.stderr)) == 2 and "finished at 20" in done.stdout


@pytest.mark.full
def test_an_interrupt_in_the_control_ends_the_rehearsal(tmp_path):
    with open(log := tmp_path / "log", "w") as file:
        words = [*COMPARE, "--finish", "--", sys.executable, SCRIPT, "clocks"]
        agent = subprocess.Popen(words, cwd=tmp_path, env=CLEAN, stdout=file, stderr=file)
    try:
        until(lambda: ", attempt 3," in log.read_text())
        agent.send_signal(signal.SIGINT)
        assert agent.wait(60)
    finally:
        agent.kill()
    assert len(records(tmp_path, "start")) == 2 and "finished at" not in log.read_text()


@pytest.mark.full
def test_hugging_face_with_evaluations_and_a_count_in_a_global(tmp_path):
    script = tools.CHECKOUT / "tests/workloads/compared_trainer.py"
    done = compare(tmp_path, "--", sys.executable, script, env=hugging_face.environ())
    assert done.returncode == 0 and "control" not in done.stderr, done.stderr
    (tmp_path := tmp_path / "global").mkdir()
    done = compare(tmp_path, "--", sys.executable, script, "global", env=hugging_face.environ())
    assert "at step 8: count of Counts 1 is 0 instead of 7" in done.stderr and BAD_RESUME in done.stderr


@pytest.mark.full
@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp2", "zero2", "zero3"])
def test_shards_agree_after_a_validation(tmp_path, strategy):
    script = sys.executable, tools.CHECKOUT / "tests/workloads/compared_shards.py", strategy
    env = {"PYTHONPATH": str(tools.installed(tools.DEEPSPEED))}
    done = compare(tmp_path, "--compare-steps=7", "--", *script, prefix=OFFLINE, env=env)
    assert done.returncode == 0 and f"{AGREE} 7 steps" in done.stderr, done.stderr


@pytest.mark.full
def test_it_names_the_rank_whose_shard_of_the_optimizer_is_lost(tmp_path):
    script = sys.executable, tools.CHECKOUT / "tests/workloads/compared_shards.py", "fsdp2", "forgets"
    done = compare(tmp_path, "--compare-steps=2", "--", *script, prefix=OFFLINE)
    assert "on rank 1, before it trains: state[net.0.weight]['exp_avg'] of the optimizer AdamW" in done.stderr
    assert BAD_RESUME in done.stderr


def test_a_loop_that_cannot_be_compared_does_not_pass(tmp_path):
    done = compare(tmp_path, "--stop-after=0.2s", "--", sys.executable, tools.CHECKOUT / "tests/workloads/count.py")
    assert done.returncode == 1
    assert "nothing was compared" in done.stderr


@pytest.mark.full
def test_under_resumable_it_finds_what_a_loop_keeps_out_of_sight(tmp_path):
    (tmp_path / "counts.py").write_text("seen = {}")
    (tmp_path / "train.py").write_text("""if True:
        import os, signal, torch, counts
        from bridge_client import Resumable
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters(), 0.01)
        with Resumable(model=model, optimizer=optimizer) as run:
            for step in run.steps(20):
                if step == 3 and os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1":
                    signal.raise_signal(signal.SIGUSR1)
                counts.seen[step] = True
                optimizer.zero_grad()
                (model(torch.ones(2)) * len(counts.seen)).sum().backward()
                optimizer.step()
    """)
    done = compare(tmp_path, "--compare-steps=4", "--", sys.executable, "train.py")
    assert done.returncode == 1 and "at step 5: the loss is " in done.stderr and BAD_RESUME in done.stderr, done.stderr
