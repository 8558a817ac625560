"""A loop's progress, in a page of memory that the agent reads. So it shows even while native code holds the GIL."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
import time
from collections.abc import Iterator

from bridge_client._health import source
from bridge_client._protocol import environment, files
from bridge_client._protocol.work import Work
from bridge_client._transport.notes import Postcard

NO_STEP = -1
# Through the mailbox: how often the loop's thread sends it, and after how long the loop does that itself.
_SEND_SECONDS, _OVERDUE_SECONDS = 0.5, 3.0
_sending = threading.RLock()


class Heartbeat:
    def __init__(self) -> None:
        self.beats = 0
        self.step = NO_STEP
        # Where the last step began, for a loop that may never say that it has ended.
        self.places: list[tuple[str, int]] = []
        self._work = Work.STARTING
        self._steps = 0
        self._page: mmap.mmap | None = None
        self._postcard: Postcard | None = None
        self._sent, self._sent_at = 0, 0.0

    def share(self, claim: str) -> None:
        """On the rank that talks to the agent. A loop that cannot is not watched."""
        if mailbox := environment.mailbox():
            self._postcard = Postcard(files.heartbeat(claim), mailbox)
            return self.beat(self._work)
        path = os.path.join(os.path.dirname(environment.socket_path()), files.heartbeat(claim))
        with contextlib.suppress(OSError, ValueError), open(path, "a+b", 0) as file:
            # Written first: on a full disk, the first touch of a mapped hole would be a SIGBUS.
            file.write(bytes(max(0, files.HEARTBEAT.size - file.tell())))
            self._page = mmap.mmap(file.fileno(), files.HEARTBEAT.size)
            self.beat(self._work)

    def step_begins(self, step: int, work: Work = Work.STEP) -> None:
        self.step = step
        self._steps += 1
        self.beat(work)

    def step_may_be_the_last(self) -> None:
        self.places = source.places(sys._getframe(2))

    def beat(self, work: Work) -> None:
        """The loop has got on, and now does this. Until its first step is over, all counts as its start."""
        self.beats += 1
        before, self._work = self._work, work if self._steps > 1 or work is Work.DONE else Work.STARTING
        if self._page is not None:
            files.HEARTBEAT.pack_into(self._page, 0, self.beats, self._work, self.step)
        elif self._postcard is not None:
            # Other work has another limit, and may keep the thread from running.
            self.send(_OVERDUE_SECONDS if self._work is before else 0)

    def send(self, after: float = _SEND_SECONDS) -> None:
        if self._postcard is not None and self.beats != self._sent and time.monotonic() >= self._sent_at + after:
            with _sending:
                self._sent, self._sent_at = self.beats, time.monotonic()
                self._postcard.write(files.HEARTBEAT.pack(self._sent, self._work, self.step))

    def close(self) -> None:
        """After the loop's thread has ended."""
        postcard, self._postcard = self._postcard, None
        if postcard is not None:
            postcard.write(files.HEARTBEAT.pack(self.beats, self._work, self.step), is_last=True)

    @contextlib.contextmanager
    def doing(self, work: Work) -> Iterator[None]:
        before = self._work
        self.beat(work)
        try:
            yield
        finally:
            self.beat(before)
