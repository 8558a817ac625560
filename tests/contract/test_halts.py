"""A rank halts for a stop while another, one step ahead, waits for it in a call that keeps the GIL."""

import ctypes
import faulthandler
import os

import pytest

from bridge_client import Interrupted
from tests.contract.acts import on_ranks, undisturbed, warn
from tests.contract.scripts import FITS, Script
from tests.rig.selection import full

STEPS = 20


@pytest.mark.parametrize("run", FITS)
@pytest.mark.parametrize(("ranks", "ahead"), [(2, 0), full(2, 1), full(3, 1)])
def test_the_stop_comes_a_little_later(agent, tmp_path, monkeypatch, run, ranks, ahead):
    monkeypatch.chdir(tmp_path)
    undisturbed(run, steps=1)
    expected = on_ranks(ranks, tmp_path, lambda _: undisturbed(run, steps=STEPS))
    (has_come, comes), (has_joined, joins), with_the_gil = os.pipe(), os.pipe(), ctypes.PyDLL(None)

    def wait_for_the_others(*_):
        with_the_gil.write(comes, bytes(ranks), ranks - 1)
        for _ in range(ranks - 1):
            with_the_gil.read(has_joined, ctypes.create_string_buffer(1), 1)

    def work(rank):
        # A deadlock fails the test, and leaves no process.
        faulthandler.dump_traceback_later(90, exit=True, file=2)
        if rank == ahead:
            return run(Script(STEPS, before=dict.fromkeys(range(3, STEPS), wait_for_the_others)))
        after = {2: lambda *_: (os.read(has_come, 1), warn())}
        return run(Script(STEPS, before=dict.fromkeys(range(3, STEPS), join), after=after))

    def join(*_):
        os.write(joins, b".")

    assert on_ranks(ranks, tmp_path, work) == [Interrupted] * ranks
    assert 4 <= agent.records("checkpoint")[-1]["step"] <= 10
    agent.next_attempt()
    assert on_ranks(ranks, tmp_path, lambda _: run(Script(STEPS))) == expected
