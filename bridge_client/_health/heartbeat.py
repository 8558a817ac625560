"""A loop's progress, in a page of memory that the agent reads. So it shows even while native code holds the GIL.

The page's file is locked, so the agent also sees that the loop is gone, however it went. A fork inherits no lock.
"""

from __future__ import annotations

import contextlib
import mmap
import sys
import threading
import time
from collections.abc import Iterator

from bridge_client._health import source
from bridge_client._protocol import environment, files
from bridge_client._protocol.work import Work
from bridge_client._transport.notes import Note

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
        self.work = Work.STARTING
        self._steps = 0
        self._note: Note | None = None
        # None in the mailbox, where a mapped page would not show on another node.
        self._page: mmap.mmap | None = None
        self._sent, self._sent_at = 0, 0.0

    def share(self, claim: str) -> None:
        """On the rank that talks to the agent. A loop that cannot is not watched."""
        with contextlib.suppress(OSError, ValueError):
            self._note = Note(files.heartbeat(claim), mailbox := environment.mailbox())
            # Written first: on a full disk, the first touch of a mapped hole would be a SIGBUS.
            self._write(self._note)
            self._page = None if mailbox else self._note.mapped()

    def step_begins(self, step: int, work: Work = Work.STEP) -> None:
        self.step = step
        self._steps += 1
        self.beat(work)

    def step_may_be_the_last(self) -> None:
        self.places = source.places(sys._getframe(2))

    def beat(self, work: Work) -> None:
        """The loop has got on, and now does this. Until its first step is over, all counts as its start."""
        self.beats += 1
        before, self.work = self.work, work if self._steps > 1 or work is Work.DONE else Work.STARTING
        if (page := self._page) is not None:
            files.HEARTBEAT.pack_into(page, 0, self.beats, self.work, self.step, False)
        elif self._note is not None:
            # Other work has another limit, and may keep the thread from running.
            self.send(_OVERDUE_SECONDS if self.work is before else 0)

    def send(self, after: float = _SEND_SECONDS) -> None:
        if self._page is None and self.beats != self._sent and time.monotonic() >= self._sent_at + after:
            with _sending, contextlib.suppress(OSError):
                if self._note is not None:
                    self._write(self._note)

    def close(self, by_itself: bool = False) -> None:
        """`by_itself` says that the loop has ended in a way that no signal can have caused."""
        with _sending:
            # The page must outlive the last write: it has a descriptor of its own, and closing any gives up the lock.
            note, _page, self._note, self._page = self._note, self._page, None, None
        if note is not None:
            with contextlib.suppress(OSError), contextlib.closing(note):
                self._write(note, by_itself)

    @contextlib.contextmanager
    def doing(self, work: Work) -> Iterator[None]:
        before = self.work
        self.beat(work)
        try:
            yield
        finally:
            self.beat(before)

    def _write(self, note: Note, by_itself: bool = False) -> None:
        self._sent, self._sent_at = self.beats, time.monotonic()
        note.write(files.HEARTBEAT.pack(self._sent, self.work, self.step, by_itself))
