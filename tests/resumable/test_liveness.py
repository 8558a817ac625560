"""Which variables count as a loop's state, and setting them, on each Python."""

import sys

import pytest

from tests.rig import tools
from tests.rig.agent import run

SCRIPT = """
import contextlib, sys
from bridge_client.loops.resumable import frames, liveness

def rounds(found):
    yield 0
    frame = sys._getframe(1)
    found += sorted(liveness.live(frame) & {*frames.read(frame)} & NAMES)
    frames.write(frame, {"count": 10, "shared": 20})
    try:
        yield 1
    except GeneratorExit:
        found.append(liveness.is_leaving_a_loop(sys._getframe(1)))

def train(found, fails):
    count = shared = errors = last = 0
    report = lambda: shared
    for step in rounds(found):
        batch = [step]
        with contextlib.nullcontext():
            outputs = [one + batch[0] for one in batch]
        try:
            count += len(outputs)
        except MemoryError:
            errors += 1
        last = step
        if step:
            1 / (not fails)
            break
    return count, report(), last

NAMES = {"count", "shared", "errors", "last", "batch", "outputs", "step"}
print(train(found := [], False), found)
with contextlib.suppress(ZeroDivisionError):
    train(found := [], True)
print(found[-1])
"""


@pytest.mark.parametrize("python", [None, tools.PYTHON_39, tools.PYTHON_NEWEST], ids=["this", "oldest", "newest"])
def test_what_the_next_round_sets_anew_is_no_state(python):
    python = tools.installed(python) / "bin/python" if python else sys.executable
    done = run(python, "-c", SCRIPT, cwd=tools.CHECKOUT)
    assert done.stdout == "(11, 20, 1) ['count', 'errors', 'last', 'shared', True]\nFalse\n", done.stderr
