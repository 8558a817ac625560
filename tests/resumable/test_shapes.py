import pytest

from tests.resumable.harness import alone, crashed, resumes, stopped_again_and_again, ticking
from tests.resumable.shapes import LOOPS

pytestmark = pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)


def allowed(loop):
    """After the last batch of a loader with no length, there is none to check."""
    unsized = {LOOPS["zipped_loaders"]: "zip", LOOPS["a_slice"]: "islice", LOOPS["a_stream"]: "Stream"}
    return {"exactly", *([f"the order that {unsized[loop]} gives could not be checked"] if loop in unsized else ())}


def without_advice(said):
    return said.replace("warning: a resume passes over each loop that has ended", "")


def test_stopped_at_each_step_it_ends_as_it_does_alone_and_is_then_handed_back(agent, capsys, loop):
    expected, batches = alone(loop)
    result, seen, stops = stopped_again_and_again(agent, loop)
    said = without_advice(capsys.readouterr().err)
    assert (seen, result) == (batches, expected)
    assert stops >= 2 and "warning:" not in said, said
    assert len(outcomes := resumes(said)) == stops and outcomes[0] == "exactly"
    assert {*outcomes} <= allowed(loop), said
    agent.next_attempt(99)
    tick, seen = ticking()
    assert (loop(tick), seen) == (expected, [])
    assert "warning:" not in (said := without_advice(capsys.readouterr().err)), said


@pytest.mark.full
def test_killed_after_any_periodic_save_it_ends_as_it_does_alone(start_agent, always_due, tmp_path, capsys, loop):
    expected, batches = alone(loop)
    for at in range(1, len(batches)):
        agent = start_agent("--requeue-on-exit=99", folder=tmp_path / str(at)).join()
        crashed(agent, loop, at)
        assert loop(ticking()[0]) == expected, at
        assert {*resumes(capsys.readouterr().err)} <= allowed(loop), at
        agent.close()
