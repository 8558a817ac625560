"""A rank whose write fails in the middle of a sharded save would leave the others waiting in a collective."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Callable

from bridge_client import _patches


def deepspeed_writes(engine: Any) -> list[tuple[Any, str]]:
    """The methods that touch the disk between the barriers of its save. `engine` may be None."""
    writes = [(getattr(engine, "checkpoint_engine", None), name) for name in ("makedirs", "save")]
    return [*writes, (engine, "_copy_recovery_script"), (engine, "_write_latest_tag")]


@contextlib.contextmanager
def errors(methods: Iterable[tuple[Any, str]]) -> Iterator[None]:
    """What these raise in this thread is put off until the block ends."""
    raised: list[Exception] = []
    thread = threading.get_ident()

    def carry_on(owner: Any, name: str, method: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        if threading.get_ident() != thread:
            return method(*arguments, **more)
        # A callback's state may be all its attributes.
        patch = vars(owner).pop(name) if hasattr(type(owner), name) else vars(owner)[name]
        try:
            return method(*arguments, **more)
        except Exception as error:
            raised.append(error)
        finally:
            vars(owner)[name] = patch

    with contextlib.ExitStack() as patches:
        for owner, name in methods:
            wrapper = functools.partial(carry_on, owner, name)
            patches.enter_context(_patches.method("errors put off", owner, name, wrapper))
        yield
    if raised:
        raise raised[0]
