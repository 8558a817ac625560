"""A fit leaves other libraries as it found them, and the base works without the exact layer."""

import contextlib
import os
import signal
from multiprocessing.process import BaseProcess

import pytest

from bridge_client import Interrupted
from bridge_client.distributed import DistributedBridge
from bridge_client.lightning import internals
from tests.lightning.fits import PLAIN, Killed, how_it_resumed, interrupt, kill, trainer, undisturbed
from tests.workloads.models import At, Fit, Model, loader, pl


def traces(fit):
    """Whatever of ours is an attribute, or the class, of an object that the trainer leads to."""
    found, seen, queue = [], set(), [("trainer", fit.trainer)]
    for path, thing in queue:
        if id(thing) in seen or isinstance(thing, (type, type(os))) or type(thing).__name__.endswith("Callback"):
            continue
        seen.add(id(thing))
        homes = (type(thing).__module__, getattr(getattr(type(thing), "__iter__", None), "__module__", None) or "")
        if any(home.startswith("bridge_client") for home in homes):
            found.append(path)
        elif isinstance(thing, (list, tuple)):
            queue += [(f"{path}[]", item) for item in thing]
        else:
            queue += [(f"{path}.{name}", value) for name, value in getattr(thing, "__dict__", {}).items()]
    return found


def surroundings(fit):
    handlers = [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)]
    return handlers, BaseProcess.start, list(fit.trainer.loggers), [id(one) for one in fit.trainer.callbacks]


@pytest.mark.parametrize("ending", ["finished", "stopped", "killed", "resumed"])
def test_every_patch_is_undone(agent, tmp_path, ending):
    options, during = {"checkpointing": {"every_n_train_steps": 1}, "num_sanity_val_steps": 0}, []
    if ending == "resumed":
        interrupt(agent, Fit(PLAIN, tmp_path, 0, At(3), **options))
    last = {"stopped": At(3), "killed": At(3, kill)}.get(ending, At(0))
    fit = Fit(PLAIN, tmp_path, 0, At(1, lambda: during.extend(traces(fit))), last, **options)
    before = surroundings(fit)
    with contextlib.suppress(Interrupted, Killed):
        fit.run()
    assert {"trainer.fit_loop.run", "trainer.fit_loop._combined_loader"} <= set(during)
    assert traces(fit) == []
    assert surroundings(fit) == before
    assert [name for one in fit.trainer.callbacks for name in vars(one) if name.startswith("on_")] == []


def test_bridges_that_close_in_another_order_leave_no_patch(agent):
    before = vars(BaseProcess)["start"]
    first, second = DistributedBridge("a").__enter__(), DistributedBridge("b").__enter__()
    first.close()
    assert vars(BaseProcess)["start"] is not before
    second.close()
    assert vars(BaseProcess)["start"] is before


def test_a_later_version_with_the_same_loops_resumes_exactly(agent, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pl, "__version__", "3.99.0")
    expected, *_ = undisturbed(PLAIN, tmp_path)
    interrupt(agent, Fit(PLAIN, tmp_path / "stopped", 0, At(3)))
    assert Fit(PLAIN, tmp_path / "stopped", 1).run().outcome() == expected
    assert how_it_resumed(capsys.readouterr().err) == "exactly"


def test_where_a_private_name_is_gone_the_base_saves_and_resumes_and_says_so(agent, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(internals, "_ALSO_USED", ("fit_loop._renamed",))
    during = []
    interrupt(agent, fit := Fit(PLAIN, tmp_path, 0, At(3, lambda: during.extend(traces(fit))), At(4)))
    assert "trainer.fit_loop.epoch_loop.advance" not in during != []
    assert capsys.readouterr().err.count("has no `trainer.fit_loop._renamed`") == 1
    assert Fit(PLAIN, tmp_path, 0).run().trainer.current_epoch == 2
    assert "Lightning's own resume" in how_it_resumed(capsys.readouterr().err)
    agent.next_attempt(99)
    assert Fit(PLAIN, tmp_path, 0).run().model.seen == []


def test_a_fit_that_raised_is_not_taken_for_one_that_runs_beside_the_next(agent, capsys):
    for at in (At(1, kill), At(0)):
        pl.seed_everything(0)
        with contextlib.suppress(Killed):
            trainer(at).fit(Model(), loader())
    assert "runs at the same time" not in capsys.readouterr().err
    assert agent.records("checkpoint")[-1]["final"]


def test_after_a_stop_no_hook_writes_to_a_logger_that_is_closed(agent, tmp_path):
    class Reports(pl.Callback):
        def on_exception(self, trainer, *_):
            self.loggers = list(trainer.loggers)

    interrupt(agent, Fit(PLAIN, tmp_path, 0, reports := Reports(), At(3)))
    assert reports.loggers == []


def test_a_test_from_a_hook_is_no_second_fit(agent):
    class Tests(pl.Callback):
        def on_fit_end(self, trainer, module):
            trainer.test(module, loader(), verbose=False)

    trainer(Tests()).fit(Model(), loader())
    assert len(agent.records("fit")) == 1


def test_a_loop_of_the_scripts_own_class_resumes(agent, tmp_path, capsys):
    def fit(at):
        loop = (made := Fit(PLAIN, tmp_path, 0, at)).trainer.fit_loop
        loop.__class__ = type("Own", (type(loop),), {"__module__": __name__})
        return made

    interrupt(agent, fit(At(3)))
    fit(At(0)).run()
    assert how_it_resumed(capsys.readouterr().err) == "exactly"
