"""evaluate() and predict() stop, save and resume."""

import functools

import pyarrow
import pytest

from bridge_client._session import evaluation
from tests.lightning.fits import alone
from tests.workloads.evaluating_trainers import CASES, adapted, evaluate, scored
from tests.workloads.noting import in_pieces, plain, until_stopped
from tests.workloads.trainers import rows


@pytest.mark.parametrize("name", CASES)
def test_in_pieces_it_is_as_undisturbed_and_is_then_handed_back(agent, monkeypatch, name):
    monkeypatch.setattr(evaluation, "_LONG_SECONDS", 0)
    case = functools.partial(evaluate, name)
    with alone():
        expected = until_stopped(case)
    assert in_pieces(case, 4, agent.next_attempt) == expected
    result, computed = until_stopped(case)
    assert result == expected[0] and (not computed or name == "metrics by batch")


@pytest.mark.parametrize("name", ["predict", "random collator"])
def test_the_same_where_loading_takes_long(agent, monkeypatch, name):
    monkeypatch.setattr(evaluation, "_MOST_SECONDS", 0)
    case = functools.partial(evaluate, name)
    with alone():
        expected = until_stopped(case)
    assert in_pieces(case, 6, agent.next_attempt) == expected


@pytest.mark.parametrize(
    "switch", [lambda model: model.set_adapter("other"), lambda model: model.disable_adapter()], ids=["other", "none"]
)
def test_another_adapter_gets_its_own_results(agent, switch):
    def scores(switch, stop_after=0):
        return until_stopped(lambda: plain(adapted(switch).predictions), stop_after)[0]

    with alone():
        expected = scores(switch)
    # All from one line, or they would be other calls.
    for chosen, stop_after, wanted in ((lambda model: None, 6, None), (switch, 0, expected)):
        assert scores(chosen, stop_after) == wanted
        agent.next_attempt(99)


@pytest.mark.parametrize("item", ["a text", None], ids=["its length", "a property"])
def test_a_native_object_whose_count_grows_is_not_silently_lost(agent, capsys, item):
    builder = pyarrow.lib.StringBuilder()

    def gather(model):
        model.get_base_model().net.register_forward_hook(lambda *_: builder.append(item))

    until_stopped(lambda: adapted(gather), 3)
    assert "it changes builder of the script, which cannot be copied" in capsys.readouterr().err


def test_other_data_gets_its_own_results(agent, capsys):
    until_stopped(lambda: scored("predict"), 6)
    agent.next_attempt()
    (other := rows(21))[5]["inputs"][1] = 9
    with alone():
        expected = scored("predict", other).predictions
    assert plain(scored("predict", other).predictions) == plain(expected)
    assert "its batches are other ones" in capsys.readouterr().err
