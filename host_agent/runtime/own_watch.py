"""Watches the matches of `--checkpoints` during one launch, in a thread of its own, since their disk may be stuck."""

from __future__ import annotations

import collections
import contextlib
import heapq
import itertools
import os
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Callable

from host_agent import log
from host_agent.core import events as e
from host_agent.core import own_pace, own_saves, wholeness
from host_agent.core.records import OWN_STAGE, OwnSave
from host_agent.core.state import Phase, State
from host_agent.core.wholeness import Draft, Files, Form, Habits, Likeness
from host_agent.ledger import own_files, places
from host_agent.ledger.own_files import Sight
from host_agent.runtime.own_drafts import Drafts, interval_of
from host_agent.runtime.pattern import Pattern
from host_agent.runtime.writers import Elsewhere
from host_agent.scheduler.nodes import Nodes

_SHORTEST_PAUSE_SECONDS = 0.1
# Looking takes at most this share of a core.
_SHARE = 1 / 10
# How many of the old matches' files are looked at: before the launch, and in turn at each look.
_FILES_AT_THE_START, _FILES_IN_TURN = 2000, 16
_MOST_NEW = 16
# A small copy is waited for, since the next save may come soon.
_COPY_SECONDS, _SMALL_BYTES = 0.5, 1 << 24
# Some file systems count in whole seconds.
_COARSE_NS = 10**9
_WATCHED = (Phase.LAUNCHING, Phase.RUNNING, Phase.STOPPING, Phase.ORPHANED, Phase.EXITING, Phase.AWAITING_PYXIS)


class Watch:
    """`state` gives the machine's latest, and `post` hands it an event."""

    def __init__(
        self,
        pattern: Pattern,
        state: Callable[[], State],
        state_dir: Path,
        nodes: Nodes,
        post: Callable[[e.Event], None],
    ) -> None:
        self._pattern, self._state, self._post = pattern, state, post
        self._copies, self._launch = own_files.Copies(state_dir, state().run), len(state().launches)
        self._saves = state().run.own_saves
        places.make(state_dir, self._copies.folder)
        # The file server's clock, and the owner that it gives this user's files.
        os.utime(self._copies.folder)
        stamp = self._copies.folder.stat()
        self._owners, self._elsewhere = {0, os.getuid(), stamp.st_uid}, Elsewhere(nodes)
        since_ns = min(stamp.st_mtime_ns, time.time_ns()) - _COARSE_NS
        asks = self._is_written_elsewhere if state().setup.job.nodes > 1 else None
        self._drafts = Drafts(Habits.of(self._saves), since_ns, pattern.is_temporary, asks)
        self._matches: dict[str, int] = {}
        self._new: collections.deque[str] = collections.deque(maxlen=_MOST_NEW)
        self._next: list[str] = []
        self._in_turn: Iterator[str] = iter(())
        # What the launch has resumed from, until that is copied.
        self._resumed: Sight | None = None
        # The folder of the copy that it has resumed from, until it saves.
        self._lent: Path | None = None
        # Versions: the one that the program may still be loading, those to keep, and those whose copy was begun.
        self._offered: set[str] = set()
        self._kept: set[str] = set()
        self._tried: set[str] = set()
        self._newest_copied: list[OwnSave] = []
        self._copier: threading.Thread | None = None
        self._has_warned = False
        self._told = e.Watched()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def begin(self) -> str | None:
        """Before the launch. Returns the checkpoint that it goes on from."""
        self._matches = self._pattern.matches()
        plain = (path for path in self._matches if not self._pattern.is_numbered(path))
        self._new.extend(itertools.islice(plain, _MOST_NEW))
        self._expect_after("")
        there = list(self._sights(iter([*self._new, *self._next, *self._matches]), _FILES_AT_THE_START))
        for sight in there:
            self._drafts.leave_out(sight)
        for save in own_saves.offered(self._state().run):
            if path := self._copies.locate(save, there):
                self._say_what_is_offered(save.path, path, is_newest=save is self._saves[-1])
                self._offered, self._resumed = {save.fingerprint}, own_files.see(path) if path == save.path else None
                self._newest_copied = [save]
                self._lent = Path(path).parent if Path(path).is_relative_to(self._copies.folder) else None
                self._new.append(save.path)
                self._expect_after(save.path)
                return path
        if self._saves:
            log.say(
                f"warning: {self._saves[-1].path} and the run's other checkpoints are gone or have changed, "
                "so REQUEUE_BRIDGE_CHECKPOINT is not set"
            )
        elif there and not self._state().run.since_restart()[1:]:
            log.say(
                f"the matches of --checkpoints that are there already, such as {there[0].path}, are not this run's, so "
                "REQUEUE_BRIDGE_CHECKPOINT is not set; to begin from one, write ${REQUEUE_BRIDGE_CHECKPOINT:-PATH}"
            )
        return None

    def _say_what_is_offered(self, original: str, path: str, is_newest: bool) -> None:
        log.say(f"REQUEUE_BRIDGE_CHECKPOINT is {path}")
        if not is_newest:
            log.say(f"warning: the newest, {self._saves[-1].path}, is gone or has changed, or launches fail from it")
        if Path(path).is_relative_to(self._copies.folder) and os.path.exists(original):
            log.say(
                f"warning: that is a copy, since {original} has changed and may be torn; "
                "a program that opens that by itself must load $REQUEUE_BRIDGE_CHECKPOINT instead"
            )

    def start(self) -> None:
        self._thread.start()

    def is_writing(self) -> bool:
        return self._told.is_writing and self._thread.is_alive()

    def end(self, patience: float) -> None:
        """Once the workload is gone: the last look."""
        self._over.set()
        self._thread.join(patience)

    def _run(self) -> None:
        try:
            while not self._over.is_set():
                began = time.thread_time()
                with contextlib.suppress(OSError):
                    self._look()
                self._pause(time.thread_time() - began)
            self._last_look()
        except Exception as error:
            log.say(f"warning: the agent no longer sees new checkpoints: {error!r}; please report this as a bug")

    def _pause(self, took: float) -> None:
        """Looks grow rarer the longer nothing has changed, unless a stop waits for one."""
        still = time.time() - self._drafts.changed_at
        until = time.monotonic() + min(own_pace.UNSEEN_SHARE * still, own_pace.UNSEEN_SECONDS)
        self._over.wait(max(_SHORTEST_PAUSE_SECONDS, min(took / _SHARE, own_pace.UNSEEN_SECONDS)))
        hurry = time.monotonic() + 1.0
        while time.monotonic() < (min(until, hurry) if self._state().cause else until):
            if self._over.wait(_SHORTEST_PAUSE_SECONDS):
                return

    def _look(self) -> None:
        sights, drafts = self._see_all(at_once=False), self._drafts
        state = self._state()
        self._pass_on(drafts.look(sights, is_alive=state.phase in _WATCHED and state.launch.status is None))
        unfinished, newest, told = drafts.unfinished, drafts.newest, self._told
        is_writing = bool(unfinished) or (bool(drafts.all) and time.time() - drafts.changed_at < drafts.habits.lull)
        self._told = e.Watched(is_writing, drafts.has_changed, told.saved_at, told.interval, self._doubt())
        if newest and not is_writing:
            self._told = e.Watched(False, drafts.has_changed, newest.changed_at, interval_of(newest))
        if self._told != told or drafts.has_changed or state.phase is Phase.STOPPING:
            self._send(self._told)
        self._keep_copies()

    def _last_look(self) -> None:
        sights = self._see_all(at_once=True)
        self._pass_on(self._drafts.look(sights, is_alive=False))
        newest = next(filter(None, (self._copies.locate(one, sights) for one in reversed(self._saves))), "")
        self._send(e.Left(newest, self._doubt(is_over=True), self._drafts.has_changed))
        if hope := self._drafts.last_hope():
            self._send(e.Found(*hope))

    def _doubt(self, is_over: bool = False) -> str:
        drafts = [one for one in self._drafts.all if not one.is_settled] if is_over else self._drafts.unfinished
        return "".join(f"{one.path} {wholeness.doubt(one, self._drafts.habits)}" for one in drafts[-1:])

    def _send(self, event: e.Event) -> None:
        if len(self._state().launches) == self._launch:
            self._post(event)

    def _pass_on(self, saves: list[OwnSave]) -> None:
        if self._lent and self._offered and not own_files.is_as_copied(self._lent):
            log.say(
                f"warning: the program writes into {self._lent}, where it was given a copy to resume from; "
                f"that is kept, but counts as no checkpoint, so have it save to {self._pattern}"
            )
            self._lent = None
        for save in saves:
            # One that was replaced before it could be copied is of no use.
            if os.path.exists(self._copies.path(save.path, save.fingerprint)) or self._copies.locate(save):
                self._saves, self._offered = [*self._saves[-63:], save], set()
                self._send(e.Found(save))
                self._expect_after(save.path)

    def _expect_after(self, last: str) -> None:
        """No listing shows it when the program overwrites what an earlier run has left, most likely in their order."""
        later = ((len(path), path) for path in self._matches)
        self._next = [path for _, path in heapq.nsmallest(2, filter((len(last), last).__lt__, later))]

    def _see_all(self, at_once: bool) -> list[Sight]:
        before, self._matches = self._matches, self._pattern.matches(at_once)
        new = [] if self._matches is before else [path for path, _ in self._matches.items() - before.items()]
        followed = [draft.path for draft in self._drafts.all]
        # A numbered name comes first: it is the one of a save's links that will last.
        hot = sorted(
            {*new, *self._new, *self._next, *followed}, key=lambda path: (not self._pattern.is_numbered(path), path)
        )
        sights = [sight for path in hot if (sight := self._see(path, afresh=True))]
        # A draft is followed anyway. These are for a name that may be used again, or that has nothing in it yet.
        seen = {sight.path for sight in sights}
        awaited = (path for path in new if path not in seen or not self._pattern.is_numbered(path))
        self._new.extend([path for path in awaited if path not in self._new])
        if not (others := list(self._sights(self._in_turn, _FILES_IN_TURN, but=hot))):
            self._in_turn = iter(self._matches)
            others = list(self._sights(self._in_turn, _FILES_AT_THE_START if at_once else _FILES_IN_TURN, but=hot))
        return sights + others

    def _sights(self, paths: Iterator[str], files: int, but: Collection[str] = ()) -> Iterator[Sight]:
        while files > 0 and (path := next(paths, None)):
            if path not in but:
                sight = self._see(path, afresh=False)
                files -= len(sight.files) if sight else 1
                yield from [sight] if sight else []

    def _see(self, path: str, afresh: bool) -> Sight | None:
        sight = own_files.see(path, afresh)
        if sight is None or sight.root.st_uid not in self._owners or self._pattern.is_ruled_out(sight):
            return None
        runs = self._copies.folder.parents[1]
        within = Path(sight.path).relative_to(runs).parts if sight.path.startswith(f"{runs}/") else ()
        is_a_copy = within[1:2] == (own_files.COPIES,)
        return None if is_a_copy or self._copies.folder.is_relative_to(sight.path) else sight

    def _is_written_elsewhere(self, inodes: set[int]) -> bool | None:
        state = self._state()
        return self._elsewhere.is_writing(inodes, is_urgent=bool(state.cause)) if state.can_start_steps else None

    def _keep_copies(self) -> None:
        """Of the newest two saves, where the program may destroy them; and of a save that may turn out to be whole."""
        drafts = self._drafts
        if self._copier and self._copier.is_alive():
            return
        abandoned = [*self._state().run.stage(OWN_STAGE).abandoned.values()][-1:]
        saves = [one for one in self._saves if one.fingerprint not in drafts.recalled]
        kept = {one.fingerprint for one in (*saves[-2:], *abandoned, *self._last_resort(saves))} | self._offered
        kept |= {own_files.version(one.files) for one in drafts.all}
        wanted = [(one.path, one.files) for one in drafts.all if self._is_worth_a_copy(one)]
        wanted += [(self._resumed.path, self._resumed.files)] if self._resumed else []
        missing = [pair for pair in wanted if self._lacks_a_copy(*pair)]
        if missing or kept != self._kept:
            self._kept, self._resumed = kept, self._resumed if missing[1:] else None
            self._copier = threading.Thread(target=self._copy, args=(missing[:1], kept), daemon=True)
            self._copier.start()
            self._copier.join(_COPY_SECONDS)

    def _last_resort(self, saves: list[OwnSave]) -> list[OwnSave]:
        """Copying may not keep up with the program, so the newest copy stays until there is a newer one."""
        if saves and self._is_at_risk(saves[-1].path, saves[-1].fingerprint, saves[-1].size or 0):
            earlier = [one for one in self._newest_copied if one.fingerprint not in self._drafts.recalled]
            copied = [one for one in earlier + saves[-2:] if self._copies.path(one.path, one.fingerprint).exists()]
            self._newest_copied = copied[-1:]
            return self._newest_copied
        return []

    def _is_worth_a_copy(self, draft: Draft) -> bool:
        if draft.is_open or draft.form is Form.TORN or self._state().launch.loops.open:
            return False
        is_short = not draft.is_settled and wholeness.likeness(draft, self._drafts.habits) is Likeness.SHORT
        return not is_short and (draft.is_settled or draft.shape.size < _SMALL_BYTES or draft.rest >= 1.0)

    def _lacks_a_copy(self, path: str, files: Files) -> bool:
        version, size = own_files.version(files), sum(file.size for file in files.values())
        is_wanted = version not in self._tried and self._is_at_risk(path, version, size)
        return is_wanted and not self._copies.path(path, version).exists()

    def _is_at_risk(self, path: str, version: str, size: int) -> bool:
        earlier = [one.path for one in self._saves if one.fingerprint != version]
        has_lost_one = bool(earlier) and not os.path.exists(earlier[-1])
        return wholeness.is_at_risk(path, size, self._pattern.is_numbered(path), earlier, has_lost_one)

    def _copy(self, wanted: list[tuple[str, Files]], kept: set[str]) -> None:
        for folder in self._copies.all_but({*kept, *(own_files.version(files) for _, files in wanted)}):
            shutil.rmtree(folder, ignore_errors=True)
        for path, files in wanted:
            self._tried = {*self._tried & kept, own_files.version(files)}
            try:
                self._copies.make(path, files)
            except OSError as error:
                if not self._has_warned:
                    log.say(
                        f"warning: cannot keep a copy of {path} in {self._copies.folder} ({error.strerror or error}), "
                        "so a crash while the program replaces it may lose it; give --state-dir a disk with more room"
                    )
                self._has_warned = True
