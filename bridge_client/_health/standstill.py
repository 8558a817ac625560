"""Finds out what a rank waits for while its loop stands still, by looking at it once a second from another thread.

A rank is stuck only if it waits for something inside itself. A file, a socket, a child or a timer may yet answer,
however long that takes, and a thread that computes may yet finish.
"""

from __future__ import annotations

import collections
import os
import re
import sys
import threading
import traceback
from types import FrameType

from bridge_client._health import collectives, kernel, motion, source
from bridge_client._health.children import Children
from bridge_client._health.kernel import Wait
from bridge_client._protocol.files import Stance

# A stance holds once it has been seen in so many looks. It is judged by the last so many, of which a few may differ,
# since a thread that polls is now and then caught awake.
_DEADLOCK_LOOKS, _LEAST_LOOKS, _LOOKS, _ODD_LOOKS = 8, 5, 120, 2
_ENDLESS = {Wait.LOCK, Wait.FOR_EVER}
_CPU_SECONDS = 0.1
# Rank 0 has the store, which every rank polls.
_BYTES, _BYTES_PER_RANK = 4096, 512
_EXPECTS_A_RESULT = re.compile(r"/(queue|concurrent/futures/\w+)\.py:|/threading\.py:join$")


class Standstill:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._children = Children()
        self._seen: collections.deque[Stance] = collections.deque(maxlen=_LOOKS)
        self._before: tuple[float, int, float] | None = None

    @property
    def stance(self) -> Stance:
        seen = list(self._seen)
        if seen[-_DEADLOCK_LOOKS:].count(Stance.DEADLOCKED) == _DEADLOCK_LOOKS:
            return Stance.DEADLOCKED
        stuck = seen.count(Stance.STUCK) + seen.count(Stance.DEADLOCKED)
        if stuck >= max(_LEAST_LOOKS, len(seen) - _ODD_LOOKS):
            return Stance.STUCK
        return Stance.WAITS if seen.count(Stance.WAITS) >= max(1, len(seen) - _ODD_LOOKS) else Stance.UNCLEAR

    def look(self, thread: threading.Thread, stood: float) -> None:
        """`thread` runs the loop."""
        frame, loop = sys._current_frames().get(thread.ident or 0), kernel.id_of(thread)
        talking = {one.native_id for one in threading.enumerate() if _only_talks(one)}
        others = [one for one in kernel.threads(self._pid) if one not in talking]
        now = (
            sum(kernel.seconds(self._pid, one) for one in others),
            motion.bytes_moved(),
            kernel.seconds(self._pid, loop),
        )
        before, self._before, wait = self._before or now, now, kernel.wait(self._pid, loop)
        works = (
            self._children.are_at_work()
            or now[0] - before[0] > _CPU_SECONDS
            or abs(now[1] - before[1]) > _BYTES + _BYTES_PER_RANK * collectives.ranks()
            or any(kernel.state(self._pid, one) == "D" for one in others)
        )
        if frame is not None and _waits_for_ranks(frame, wait):
            self._seen.append(Stance.WAITS)
        elif wait is Wait.LOCK and now[2] != before[2]:
            # Something has woken it, so it gets on, although it waits in the same place.
            self._seen.clear()
        else:
            self._seen.append(Stance.UNCLEAR if works or not frame else self._by_itself(thread, frame, wait, stood))

    def _by_itself(self, thread: threading.Thread, frame: FrameType, wait: Wait, stood: float) -> Stance:
        if workers := _loader_workers(frame):
            # One that has nothing to do polls for more.
            waits = [{kernel.wait(pid, one) for one in kernel.threads(pid)} for pid in workers]
            return Stance.STUCK if any(one and one <= _ENDLESS for one in waits) else Stance.UNCLEAR
        if wait not in _ENDLESS and not source.sleeps_for_ever(frame):
            return Stance.UNCLEAR
        calls = [f"{one.f_code.co_filename}:{one.f_code.co_name}" for one, _ in traceback.walk_stack(frame)]
        expects = any(map(_EXPECTS_A_RESULT.search, calls))
        # Native code, which also completes futures, may wait for threads of its own that Python does not know.
        is_sure = not expects and (frame.f_code.co_filename == threading.__file__ or wait is not Wait.LOCK)
        for other in threading.enumerate():
            its = kernel.id_of(other)
            # Python keeps a native thread that has once called it in its list, also after its end.
            if other is thread or _only_talks(other) or not kernel.state(self._pid, its):
                continue
            if kernel.wait(self._pid, its) not in _ENDLESS:
                # Trackers have daemon threads that wake for ever, and that no loop waits for.
                if expects or not other.daemon or kernel.age(self._pid, its) < stood + 2:
                    return Stance.UNCLEAR
                is_sure = False
        return Stance.DEADLOCKED if is_sure else Stance.STUCK


def _only_talks(thread: threading.Thread) -> bool:
    """No loop waits for these: ours that poll, and the one that redraws progress bars, which nearly every job has."""
    return thread.name.startswith("requeue-bridge") or type(thread).__module__ == "tqdm._monitor"


def _waits_for_ranks(frame: FrameType, wait: Wait) -> bool:
    name = frame.f_code.co_filename
    if motion.is_in_our_exchange(frame):
        return True
    if wait is Wait.OTHER or name == threading.__file__:
        return False
    # NCCL's calls return at once, and the rank spins in whatever next needs the GPU. In gloo's it sleeps.
    is_asleep = wait in (Wait.LOCK, Wait.TIMED_LOCK)
    in_gloo = is_asleep and (name.endswith("/distributed_c10d.py") or collectives.are_pending(on_the_gpu=False))
    return in_gloo or collectives.are_pending(on_the_gpu=True)


def _loader_workers(frame: FrameType) -> list[int]:
    """Those of the PyTorch loader that it waits for."""
    for one, _ in traceback.walk_stack(frame):
        if one.f_code.co_name == "_try_get_data":
            return [worker.pid for worker in getattr(one.f_locals.get("self"), "_workers", ())]
    return []
