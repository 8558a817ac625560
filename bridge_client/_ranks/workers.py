"""Keeps DataLoader workers alive through a signal to the whole job.

Without its workers, the training process raises before it can save.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any, Callable

from bridge_client import _patches

# The signals of each open block. Blocks may end in any order, so they share one patch.
_shields: list[set[int]] = []
_patch = contextlib.ExitStack()


@contextlib.contextmanager
def shielded(signals: Iterable[int]) -> Iterator[None]:
    """Covers every worker that starts inside the block, whoever made its loader."""
    if not _shields:
        start = functools.partialmethod(_start, BaseProcess.start)
        _patch.enter_context(_patches.attribute("worker start", BaseProcess, "start", start))
    _shields.append(numbers := set(signals))
    try:
        yield
    finally:
        _shields.remove(numbers)
        if not _shields:
            _patch.close()


def _start(process: Any, start: Callable[[Any], None]) -> None:
    if getattr(process._target, "__name__", "") != "_worker_loop":
        return start(process)
    if process._start_method != "fork":
        # Starting this helper unblocks SIGTERM, so it must not start below.
        resource_tracker.ensure_running()
    numbers = {number for shield in _shields for number in shield}
    process._target = functools.partial(_work, numbers, os.getpid(), process._target)
    # The mask is inherited, and so also covers the seconds in which a spawned worker imports PyTorch.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        start(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _work(numbers: set[int], trainer: int, loop: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    def obey_only_the_trainer() -> None:
        # Ignoring SIGTERM altogether would hang the trainer's exit, which ends workers with it.
        while signal.sigwaitinfo(numbers).si_pid != trainer:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=obey_only_the_trainer, daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    loop(*arguments, **keywords)
