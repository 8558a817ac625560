"""With over two ranks a sum depends on its order, and a resume must keep that."""

import pytest

from bridge_client import Interrupted
from bridge_client._state import buckets
from tests.contract.acts import how_it_resumed, on_ranks, undisturbed, warn
from tests.contract.scripts import FITS, Script
from tests.rig.selection import full

pytestmark = pytest.mark.parametrize("run", FITS)
# So that some sums do depend on their order.
WIDE = {"width": 120}


@pytest.fixture(autouse=True)
def imported_before_the_forks(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    undisturbed(run, steps=1)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (3, {}),
        (4, {"accumulates": 2, "ddp": {"gradient_as_bucket_view": True, "bucket_cap_mb": 6e-4}}),
        (3, {"ddp": {"static_graph": True}}),
        full(4, {"ddp": {"static_graph": True, "gradient_as_bucket_view": True}}),
        full(3, {"accumulates": 3}),
        full(3, {"ddp": {"find_unused_parameters": True}}),
    ],
    ids=str,
)
def test_it_ends_as_it_does_alone(agent, capfd, tmp_path, run, ranks, options):
    options = {**options, **WIDE}
    expected = on_ranks(ranks, tmp_path, lambda _: undisturbed(run, **options))
    # After the first step, when the order is yet to be decided; and after the first step of a resume.
    for at in (0, 2, 3):
        script = Script(before={at: warn}, **options)
        assert on_ranks(ranks, tmp_path, lambda _: run(script)) == [Interrupted] * ranks  # noqa: B023
        agent.next_attempt()
    assert on_ranks(ranks, tmp_path, lambda _: run(Script(**options))) == expected
    assert capfd.readouterr().err.count(", exactly\n") == 3


def test_without_the_order_the_weights_differ_and_the_log_says_so(agent, capfd, tmp_path, monkeypatch, run):
    expected = on_ranks(3, tmp_path, lambda _: undisturbed(run, **WIDE))
    on_ranks(3, tmp_path, lambda _: run(Script(before={2: warn}, **WIDE)))
    agent.next_attempt()
    monkeypatch.setattr(buckets, "made_in_order", lambda _, made=buckets.made_in_order: made([]))
    assert on_ranks(3, tmp_path, lambda _: run(Script(**WIDE))) != expected
    assert how_it_resumed(capfd.readouterr().err) == "gradients may be summed in another order"
