"""Lets a test see, and stop, the batches of an evaluation. The notes are in the environment, where no resume looks."""

import json
import os
import signal

from bridge_client import Interrupted


def note(name, value):
    os.environ[name] = json.dumps([*noted(name), value])


def noted(name, clear=False):
    return json.loads((os.environ.pop if clear else os.environ.get)(name, "[]"))


def computes(batch):
    note("TEST_COMPUTED", batch)
    if len(noted("TEST_COMPUTED")) == int(os.environ.get("TEST_STOP_AFTER", 0)):
        signal.raise_signal(signal.SIGUSR1)


def until_stopped(evaluate, stop_after=0):
    """Its result, or None; and the batches that it has computed."""
    os.environ.update(TEST_STOP_AFTER=str(stop_after), TEST_COMPUTED="[]")
    try:
        result = evaluate()
    except Interrupted:
        result = None
    del os.environ["TEST_STOP_AFTER"]
    return result, noted("TEST_COMPUTED", clear=True)


def in_pieces(evaluate, size, next_attempt):
    """The same over all attempts, each of which is warned after so many batches; and their number."""
    computed = []
    for attempts in range(1, 30):
        result, more = until_stopped(evaluate, size)
        computed += more
        next_attempt(75 if result is None else 99)
        if result is not None:
            assert attempts > 1
            return result, computed
    raise AssertionError("it never ends")


def plain(value):
    if isinstance(value, dict):
        return {key: plain(one) for key, one in value.items()}
    return list(map(plain, value)) if isinstance(value, (list, tuple)) else getattr(value, "tolist", lambda: value)()
