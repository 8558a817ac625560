"""predict(), test() and validate() stop, save and resume, and never get the results of other weights or data."""

import builtins
import contextlib
import csv
import datetime
import functools
import hashlib
import io
import json
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from bridge_client import Interrupted
from bridge_client._identity import evaluation as identity
from bridge_client._ranks.stop_coordinator import StopCoordinator
from bridge_client._session import evaluation
from bridge_client._state import contents
from tests.lightning.fits import PLAIN, Killed, alone
from tests.rig import tools
from tests.rig.agent import run
from tests.workloads import evaluations, noting
from tests.workloads.evaluations import CASES, Net, Rows, Writer, evaluate, loader
from tests.workloads.models import Fit, pl
from tests.workloads.noting import noted, plain

pytestmark = pytest.mark.filterwarnings("ignore")


def undisturbed(*case):
    Path("alone").mkdir(exist_ok=True)
    with alone(), contextlib.chdir("alone"):
        return noting.until_stopped(lambda: evaluate(*case))


def attempt(agent, case, stop_after=0):
    result, computed = noting.until_stopped(lambda: evaluate(*case), stop_after)
    agent.next_attempt(75 if result is None else 99)
    return result, computed


def in_pieces(agent, case, size):
    return noting.in_pieces(lambda: evaluate(*case), size, agent.next_attempt)


@pytest.fixture
def all_are_long(monkeypatch):
    monkeypatch.setattr(evaluation, "_LONG_SECONDS", 0)


@pytest.fixture
def loading_is_slow(monkeypatch):
    monkeypatch.setattr(evaluation, "_MOST_SECONDS", 0)


@pytest.mark.parametrize("name", [name for name in CASES if name != "long"])
def test_in_pieces_it_is_as_undisturbed_and_is_then_handed_back(agent, name):
    expected = undisturbed(*CASES[name])
    assert in_pieces(agent, CASES[name], 1 if "several" in name else 3) == expected
    assert attempt(agent, CASES[name]) == (expected[0], [])


@pytest.mark.parametrize(
    "name", ["predict several", "validate several", "shuffled and augmented", "augmented in workers"]
)
def test_the_same_where_loading_takes_long(agent, loading_is_slow, name):
    assert in_pieces(agent, CASES[name], 3) == undisturbed(*CASES[name])


def test_neither_loading_nor_saving_grows_with_the_batches_that_are_done(agent, loading_is_slow):
    case = CASES["long"]
    for _ in range(2):
        attempt(agent, case, 20)
    [outputs] = Path().glob(".requeue-bridge/checkpoints/*/stage-predict*/outputs-0")
    before, _ = outputs.read_bytes(), noted("TEST_LOADED", clear=True)
    attempt(agent, case, 19)
    assert len({at for at in noted("TEST_LOADED") if at < 80}) <= 12
    assert outputs.read_bytes().startswith(before) and outputs.stat().st_size < 1.6 * len(before)
    earlier, last = (one.stat().st_size for one in sorted(outputs.parent.glob("*.ckpt/rank-0.zip")))
    assert last < earlier + 100


def one_other_weight():
    module = Net()
    module.net.bias.data[1] += 1e-4
    return module


def other_scale():
    module = Net()
    module.scale = 2.0
    return module


class OtherCode(Net):
    def forward(self, rows):
        return super().forward(rows) + 1


def one_other_row(at):
    def rows():
        (data := Rows()).values[at] = -1
        return data

    return loader(rows)


OTHERS = {
    "weights": (loader(), one_other_weight),
    "an attribute": (loader(), other_scale),
    "code": (loader(), OtherCode),
    "the first row": (one_other_row(0), Net),
    "a later row": (one_other_row(3), Net),
    "more rows": (loader(functools.partial(Rows, 16)), Net),
    "batch size": (lambda: DataLoader(Rows(), batch_size=3), Net),
}


@pytest.mark.parametrize("stop_after", [5, 0], ids=["unfinished", "finished"])
def test_another_evaluation_never_gets_these_results(agent, all_are_long, loading_is_slow, capsys, stop_after):
    for name, other in OTHERS.items():
        attempt(agent, CASES["predict"], stop_after)
        capsys.readouterr()
        assert attempt(agent, ("predict", *other)) == undisturbed("predict", *other), name
        assert "afresh" in capsys.readouterr().err or not stop_after, name
        for folder in Path().glob(".requeue-bridge/checkpoints/*/stage-predict*/"):
            shutil.rmtree(folder)


def test_a_global_that_the_step_reads_counts(agent, monkeypatch, capsys):
    attempt(agent, CASES["predict"], 3)
    monkeypatch.setattr(evaluations, "THRESHOLD", -9.0)
    assert attempt(agent, CASES["predict"]) == undisturbed(*CASES["predict"])
    assert "differs in THRESHOLD of the script" in capsys.readouterr().err


def test_what_belongs_to_the_attempt_or_to_training_does_not(agent):
    class Timed(Net):
        def on_predict_start(self):
            self.began, self.attempt = time.time(), int(os.environ.get("REQUEUE_BRIDGE_ATTEMPT", 0))

        def training_step(self, rows, index):
            return self.trained_for

    def module():
        (made := Timed()).trained_for = np.random.default_rng().integers(1 << 30).item()
        return made

    case = "predict", loader(), module
    assert in_pieces(agent, case, 4) == undisturbed(*case)


class Setting(Net):
    def predict_step(self, rows, index):
        return self(rows) + getattr(self.setting, "loc", self.setting)


@pytest.mark.parametrize("values", [(False, True), (1, 2), [torch.distributions.Normal(at, 1) for at in (0, 1)]])
def test_a_setting_counts_though_it_goes_with_the_attempts(agent, values):
    def module(value):
        (made := Setting()).setting = value
        return made

    first, second = (("predict", loader(), functools.partial(module, one)) for one in values)
    attempt(agent, first, 3)
    assert attempt(agent, second) == undisturbed(*second)


def test_so_does_one_entry_of_a_table():
    one, other = ([at == changed for at in range(2000)] for changed in (7, 8))
    assert dict(identity._leaves("table", one, True)) != dict(identity._leaves("table", other, True))


def test_a_flag_counts_unless_it_is_worked_out_from_the_attempt(agent, monkeypatch):
    class Warned(Net):
        def __init__(self):
            super().__init__()
            self.is_the_first_try = os.environ.get("REQUEUE_BRIDGE_ATTEMPT") == "1"

        def predict_step(self, rows, index):
            return self(rows) * bool(self.is_the_first_try or rows.numel()) + evaluations.THRESHOLD

    case = "predict", loader(), Warned
    monkeypatch.setattr(evaluations, "THRESHOLD", False)
    attempt(agent, case, 3)
    assert len(attempt(agent, case, 1)[1]) == 1 and len(attempt(agent, case)[1]) == 3
    monkeypatch.setattr(evaluations, "THRESHOLD", True)
    assert attempt(agent, case) == undisturbed(*case)


def test_a_batch_is_told_by_its_content_whatever_its_class():
    class Slotted:
        __slots__ = ("rows",)

        def __init__(self, rows):
            self.rows = rows

        def to_numpy(self, dtype):
            raise NotImplementedError

    for make in (Slotted, lambda day: datetime.date(2020, 1, day), lambda one: {one}):
        assert contents.of_batch(make(1)) == contents.of_batch(make(1)) != contents.of_batch(make(2))
    assert contents.of_batch(unreadable := (one for one in ())) != contents.of_batch(unreadable)


def test_a_script_may_replace_open(agent, monkeypatch):
    monkeypatch.setattr(builtins, "open", lambda *arguments, **keywords: io.open(*arguments, **keywords))  # noqa: SIM115, UP020
    assert in_pieces(agent, CASES["open file"], 4) == undisturbed(*CASES["open file"])


def test_a_file_that_only_its_writer_leads_to_keeps_its_lines(agent):
    def write():
        with open("table", "w") as file:
            rows, module = csv.writer(file), Net()
            module.net.register_forward_hook(lambda layer, given, scores: rows.writerow(given[0][0].tolist()) and None)
            return evaluate("predict", loader(), lambda: module)

    noting.in_pieces(write, 4, agent.next_attempt)
    assert Path("table").read_text().split() == [f"{at}.0" for at in range(0, 14, 2)]


@pytest.mark.parametrize("kind", ["text", "database", "hash"])
def test_what_a_native_object_gathers_is_never_silently_lost(agent, capsys, kind):
    def module():
        made, text, database = Net(), io.StringIO(), sqlite3.connect(":memory:")
        database.execute("create table seen (text)")
        add, item = {
            "text": (text.write, "x"),
            "database": (functools.partial(database.execute, "insert into seen values (?)"), "x"),
            "hash": (hashlib.sha256().update, b"x"),
        }[kind]
        made.net.register_forward_hook(lambda *_: add(item) and None)
        return made

    attempt(agent, ("predict", loader(), module), 3)
    assert "which cannot be copied" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["manager", "queue", "pipe", "shared array", "subprocess"])
def test_nor_is_what_goes_to_another_process(agent, capsys, kind):
    context, module = multiprocessing.get_context("spawn"), Net()
    with contextlib.ExitStack() as stack:
        if kind == "manager":
            sink, send = {"scores": stack.enter_context(context.Manager()).list()}, lambda: sink["scores"].append(1)
        elif kind == "queue":
            (sink := context.Queue()).put("the header")
            send = functools.partial(sink.put, 1)
        elif kind == "pipe":
            sink = context.Pipe()
            send = functools.partial(sink[0].send, 1)
        elif kind == "shared array":
            sink, send = context.Array("d", 1), lambda: sink.__setitem__(0, sink[0] + 1)
        else:
            sink = stack.enter_context(subprocess.Popen(["wc"], stdin=subprocess.PIPE))
            send = lambda: sink.stdin.write(b"frame")  # noqa: E731
        module.net.register_forward_hook(lambda *_: send() and None)
        attempt(agent, ("predict", loader(), lambda: module), 3)
    assert "which cannot be copied" in capsys.readouterr().err
    assert not agent.records("checkpoint")


def test_a_lock_carries_no_results(agent):
    def module():
        made, lock = Net(), multiprocessing.RLock()
        made.net.register_forward_hook(lambda *_: lock.acquire() and lock.release())
        return made

    assert in_pieces(agent, ("predict", loader(), module), 4) == undisturbed("predict", loader(), module)


def test_a_layer_of_a_librarys_counts_with_the_names_that_it_was_given(agent):
    def module(kind):
        made = Net()
        made.net = torch.nn.Sequential(made.net, torch.nn.GELU(kind))
        return made

    first, second = (("predict", loader(), functools.partial(module, kind)) for kind in ("none", "tanh"))
    attempt(agent, first, 3)
    assert attempt(agent, second) == undisturbed(*second)


def test_metrics_that_a_fit_has_used_do_not_count(agent):
    class Trains(Net):
        def __init__(self):
            super().__init__()
            self.scores = torchmetrics.MetricCollection([torchmetrics.CatMetric(), torchmetrics.SumMetric()])

        def training_step(self, rows, index):
            self.scores.update(rows)
            return self.net(rows).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def both():
        trainer, module = pl.Trainer(logger=False, max_epochs=1, limit_val_batches=0, **evaluations.QUIET), Trains()
        trainer.fit(module, loader()())
        return plain(trainer.predict(module, loader()()))

    with alone():
        expected = noting.until_stopped(both)
    assert noting.in_pieces(both, 4, agent.next_attempt) == expected


FROM_THE_ENVIRONMENT = """
import os, torch
from tests.workloads.evaluations import Net, evaluate, loader

class Shifted(Net):
    def predict_step(self, rows, index):
        return self(rows) + len(os.environ["OUT_DIR"])

torch.set_float32_matmul_precision(os.environ["PRECISION"])
print(os.environ["RUN_ID"], evaluate("predict", loader(), Shifted)[0][:1])
"""


def test_the_variables_that_the_script_names_count(agent, tmp_path):
    """Each command has a process of its own, since what a script sets itself is not its environment."""
    (script := tmp_path / "script.py").write_text(FROM_THE_ENVIRONMENT)

    def stage(**changed):
        given = {"OUT_DIR": "a", "PRECISION": "highest", "RUN_ID": "a", "TEST_STOP_AFTER": "3", **changed}
        done = run(sys.executable, script, env={**agent.environ, **given, "PYTHONPATH": str(tools.CHECKOUT)})
        assert done.returncode == 75, done.stderr
        agent.next_attempt()
        return Path(agent.records("checkpoint")[-1]["path"]).parent

    # A place or an id counts only where a step reads it.
    assert len({first := stage(), stage(OUT_DIR="ab"), stage(PRECISION="high")}) == 3 and stage(RUN_ID="b") == first


def test_each_of_two_alike_gets_its_own(agent, all_are_long):
    def twice():
        trainer, module = pl.Trainer(logger=False, **evaluations.QUIET), evaluations.Draws()
        np.random.seed(1)
        return [plain(trainer.predict(module, loader()())) for _ in range(2)]

    with alone():
        expected = twice()
    os.environ["TEST_STOP_AFTER"] = "10"
    with pytest.raises(Interrupted):
        twice()
    agent.next_attempt()
    noted("TEST_COMPUTED", clear=True)
    assert twice() == expected and expected[0] != expected[1] and len(noted("TEST_COMPUTED")) == 4


def test_one_that_is_warned_in_its_last_batch_is_handed_back(agent):
    result, _ = noting.until_stopped(lambda: evaluate(*CASES["predict"]), 7)
    agent.next_attempt()
    assert attempt(agent, CASES["predict"]) == (result, [])


def test_a_short_one_leaves_nothing(agent, monkeypatch):
    monkeypatch.setattr(evaluation, "_LONG_SECONDS", 600)
    evaluate(*CASES["test"])
    assert not [*Path().glob(".requeue-bridge/checkpoints/*/stage-*"), *agent.records("training")]
    assert agent.finish() == 0


class Emptying(Writer):
    def __init__(self):
        shutil.rmtree("out", ignore_errors=True)
        super().__init__()


class Mapped(pl.Callback):
    def __init__(self):
        self.scores = np.memmap("scores.bin", "float32", "w+", shape=7)

    def on_predict_batch_end(self, trainer, module, outputs, batch, index):
        self.scores[index] = outputs["scores"].sum()


def test_files_that_the_script_empties_are_written_again(agent, capsys):
    case = "predict", loader(), Net, [Emptying]
    attempt(agent, case, 3)
    assert attempt(agent, case) == undisturbed(*case)
    assert "no longer has what it wrote" in capsys.readouterr().err


def test_so_is_a_memory_map(agent):
    case = "predict", loader(), Net, [Mapped]
    attempt(agent, case, 3)
    assert attempt(agent, case) == undisturbed(*case)
    assert Path("scores.bin").read_bytes() == Path("alone/scores.bin").read_bytes()


def test_a_folder_for_each_attempt_gets_all_the_batches(agent, capsys):
    case = "predict", loader(), Net, [lambda: Writer(f"out-{time.time_ns()}")]
    attempt(agent, case, 3)
    attempt(agent, case)
    assert len([*max(Path().glob("out-*")).glob("*.pt")]) == 7
    assert "two places" in capsys.readouterr().err


def test_what_cannot_be_copied_is_named_and_costs_only_time(agent, capsys):
    class Counts(Net):
        def __init__(self):
            super().__init__()
            self.numbers = (number for number in range(99))

        def predict_step(self, rows, index):
            return self(rows) + next(self.numbers)

    case = "predict", loader(), Counts
    attempt(agent, case, 3)
    assert "it changes numbers of the module" in capsys.readouterr().err
    assert attempt(agent, case) == undisturbed(*case)


def test_after_a_kill_it_goes_on_from_a_periodic_save(agent, monkeypatch):
    class Dies(evaluations.Table):
        def on_predict_batch_start(self, trainer, module, batch, index):
            if index == 5 and os.environ.get("REQUEUE_BRIDGE_ATTEMPT") == os.environ.get("TEST_DIES"):
                raise Killed

    case, points = ("predict", loader(), Net, [Dies]), iter(range(99))
    monkeypatch.setattr(StopCoordinator, "reached_save", lambda _: next(points) == 3)
    monkeypatch.setenv("TEST_DIES", "1")
    with pytest.raises(Killed):
        evaluate(*case)
    agent.next_attempt(99)
    monkeypatch.setenv("TEST_DIES", "0")
    expected, computed = undisturbed(*case)
    assert attempt(agent, case) == (expected, computed[3:])


def test_damaged_outputs_are_computed_again(agent, capsys):
    attempt(agent, CASES["predict"], 3)
    [outputs] = Path().glob(".requeue-bridge/checkpoints/*/*/outputs-0")
    outputs.write_bytes(outputs.read_bytes()[:-9] + bytes(9))
    assert attempt(agent, CASES["predict"]) == undisturbed(*CASES["predict"])
    assert "has changed since it was saved" in capsys.readouterr().err


def test_what_is_restored_can_be_trained_with(agent):
    def test():
        (trainer := pl.Trainer(logger=False, **evaluations.QUIET)).test(module := Net(), loader()(), verbose=False)
        return trainer, module

    os.environ["TEST_STOP_AFTER"] = "3"
    with pytest.raises(Interrupted):
        test()
    agent.next_attempt()
    _, module = test()
    module.total += 1
    assert not module.total.is_inference() and torch.isfinite(module.total)


def test_one_that_starts_afresh_in_each_attempt_makes_no_progress(start_agent):
    agent, seeds = start_agent("--max-stalled-attempts=2").join(), iter(range(9))
    for _ in range(3):
        module = functools.partial(Net, next(seeds))
        assert noting.until_stopped(lambda: evaluate("predict", loader(), module), 3)[0] is None  # noqa: B023
        agent.exit(75)
        if agent.attempt < 4:
            agent.join()
    assert agent.wait() == 124 and agent.records("end")[-1]["outcome"] == "stalled"


@pytest.mark.parametrize(("then", "status"), [(None, 124), (other_scale, 0), (one_other_weight, 0)])
def test_a_script_that_leaves_out_one_that_was_stopped_has_not_finished(agent, then, status):
    attempt(agent, CASES["predict"], 3)
    if then:
        evaluate("predict", loader(), then)
    assert agent.finish() == status


def test_the_runs_checkpoint_is_still_its_model(agent, all_are_long):
    Fit(PLAIN, agent.folder, 0).run()
    evaluate(*CASES["predict"])
    assert agent.finish() == 0 and "predict~" in agent.records("checkpoint")[-1]["path"]
    [row] = json.loads(run("bridge-agent", "history", "--json", cwd=agent.folder).stdout)
    assert row["checkpoint"].endswith("main/attempt-0001-step-00000010-final.ckpt")
