"""A loop's progress, in a page of memory that the agent reads. So it shows even while native code holds the GIL."""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import sys
from collections.abc import Iterator

from bridge_client._vitals import source
from bridge_client.claims import Work

# Beats, work and step.
LAYOUT = struct.Struct("qqq")
NO_STEP = -1


def file_name(claim: str) -> str:
    """Beside the socket."""
    return f"pace-{claim.encode().hex()}"


class Pace:
    def __init__(self) -> None:
        self.beats = 0
        self.step = NO_STEP
        # Where the last step began, for a loop that may never say that it has ended.
        self.places: list[tuple[str, int]] = []
        self._work = Work.STARTING
        self._steps = 0
        self._page: mmap.mmap | None = None

    def share(self, folder: str, claim: str) -> None:
        """On the rank that talks to the agent. A loop that cannot is not watched."""
        with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, file_name(claim)), "a+b", 0) as file:
            # Written first: on a full disk, the first touch of a mapped hole would be a SIGBUS.
            file.write(bytes(max(0, LAYOUT.size - file.tell())))
            self._page = mmap.mmap(file.fileno(), LAYOUT.size)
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
        self._work = work if self._steps > 1 or work is Work.DONE else Work.STARTING
        if self._page is not None:
            LAYOUT.pack_into(self._page, 0, self.beats, self._work, self.step)

    @contextlib.contextmanager
    def doing(self, work: Work) -> Iterator[None]:
        before = self._work
        self.beat(work)
        try:
            yield
        finally:
            self.beat(before)
