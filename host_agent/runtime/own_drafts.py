"""Follows each save of a program from its first byte until `core.wholeness` has judged it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Callable

from host_agent.core import wholeness
from host_agent.core.records import OWN_STAGE, OwnSave, time_of
from host_agent.core.wholeness import Change, Draft, Files, Form, Habits, Hope, Likeness
from host_agent.ledger import own_files
from host_agent.ledger.own_files import Sight
from host_agent.runtime import processes, writers

# A longer time between two looks may be a suspension, in which the program stood still too.
_LONGEST_STEP_SECONDS = 6.0
_MOST_DRAFTS = 32


@dataclass
class _Followed:
    draft: Draft
    pids: set[int] = field(default_factory=set)
    # Of its largest files, to tell one that has grown from one that was written anew.
    ends: dict[str, str] = field(default_factory=dict)
    # The rest at which the other nodes are asked next.
    ask_at: float = wholeness.AT_WORK_SECONDS
    seemed_whole: bool = False


class Drafts:
    """A save is known by its inode, so that its links and its new names are the same save.

    `elsewhere` says whether another node writes to some inodes; a job of one node has none.
    """

    def __init__(
        self,
        habits: Habits,
        since_ns: int,
        is_temporary: Callable[[str], bool],
        elsewhere: Callable[[set[int]], bool | None] | None,
    ) -> None:
        self.habits, self._since_ns, self._is_temporary, self._elsewhere = habits, since_ns, is_temporary, elsewhere
        self.changed_at = self._looked_at = time.time()
        self.has_changed = False
        # The newest that has seemed whole.
        self.newest: Draft | None = None
        self._known: dict[int, Files] = {}
        self._followed: dict[int, _Followed] = {}
        self._whole: list[Draft] = []
        # Versions that had seemed whole, and then went on.
        self.recalled: set[str] = set()
        self._last_end: float | None = None
        self._recorded: Draft | None = None
        self._is_written_here = False

    @property
    def all(self) -> list[Draft]:
        """Oldest first."""
        return [one.draft for one in self._in_order()]

    @property
    def unfinished(self) -> list[Draft]:
        return [one.draft for one in self._in_order() if not (one.draft.is_settled or one.seemed_whole)]

    def leave_out(self, sight: Sight) -> None:
        self._known[sight.root.st_ino] = sight.files

    def look(self, sights: Iterable[Sight], is_alive: bool) -> list[OwnSave]:
        """`sights` include those of `all` that are still there. Returns what has become whole."""
        self.has_changed, now = False, time.time()
        by_inode: dict[int, Sight] = {}
        for sight in sights:
            known = self._followed.get(sight.root.st_ino)
            if sight.root.st_ino not in by_inode or (known and known.draft.path == sight.path):
                by_inode[sight.root.st_ino] = sight
        passed = min(now - self._looked_at, _LONGEST_STEP_SECONDS) * is_alive
        for sight in sorted(by_inode.values(), key=lambda sight: sight.modified_ns):
            self._see(sight.root.st_ino, sight, now, passed, is_alive)
        for inode in self._followed.keys() - by_inode.keys():
            # The program deletes a save for a later one, or because it has failed.
            gone = self._followed.pop(inode)
            self._known[inode] = gone.draft.files
            is_replaced = gone.seemed_whole or any(
                one.shape.family == gone.draft.shape.family and one.began_at > gone.draft.changed_at for one in self.all
            )
            self._leave(gone.draft, is_replaced)
        self._judge(is_alive)
        self._looked_at = now
        whole, self._whole = sorted(self._whole, key=lambda one: one.modified_ns), []
        return [self._record(one) for one in whole if self._is_news(one)]

    def last_hope(self) -> tuple[OwnSave, Hope] | None:
        for one in reversed(self._in_order()):
            hope = None if one.draft.is_settled else wholeness.hope(one.draft, one.seemed_whole, self.habits)
            if hope and self._is_news(one.draft):
                return self._record(one.draft), hope
        return None

    def _in_order(self) -> list[_Followed]:
        return sorted(self._followed.values(), key=lambda one: one.draft.modified_ns)

    def _see(self, inode: int, sight: Sight, now: float, passed: float, is_alive: bool) -> None:
        one = self._followed.get(inode)
        if one and (one.draft.files, one.draft.path) == (sight.files, sight.path):
            return self._rest(one, sight, passed, is_alive)
        before = one.draft if one else None
        old = {name: file for name, file in sight.files.items() if file.modified_ns < self._since_ns}
        base = {**(before.files if before else self._known.get(inode, {})), **old}
        # The file server's clock may differ from ours.
        at = min(max(sight.modified_ns / 1e9, self._looked_at), now)
        draft = Draft(sight.path, sight.files, base, at, at, self._last_end)
        if one and before and before.files == sight.files:
            one.draft = before._replace(path=sight.path, is_settled=False)
            return self._examine(one, sight, is_alive, is_renamed=True)
        draft = self._after(one, draft) if one else draft
        is_old = sight.changed_ns < self._since_ns or (not one and self._has_only_gained(inode, sight.files))
        if is_old or not draft.written:
            # The program may be pruning it.
            self._followed.pop(inode, None)
            return self.leave_out(sight)
        is_the_same = one is not None and before is not None and draft.began_at == before.began_at
        self._followed[inode] = one = _Followed(draft, one.pids if one and is_the_same else set())
        self.has_changed, self.changed_at, self._last_end = True, now, at
        self._examine(one, sight, is_alive)

    def _has_only_gained(self, inode: int, files: Files) -> bool:
        """An earlier save of this launch may get a file later, such as the result of an evaluation."""
        known = self._known.get(inode, {})
        is_earlier = self._recorded is not None and any(file.modified_ns >= self._since_ns for file in known.values())
        return is_earlier and known.items() <= files.items()

    def _after(self, one: _Followed, draft: Draft) -> Draft:
        before = one.draft
        extended = [name for name in before.written if self._is_extended(one, draft, name)]
        if plain := wholeness.without_staged(before, draft.files, extended):
            self.habits = self.habits._replace(pause=self.habits.last_pause).after(plain)
            return draft._replace(base=plain.unmixed or plain.files)
        change = wholeness.change(before, draft.files, extended, self.habits)
        # A new file may get the inode of one that was just deleted.
        if before.path != draft.path and not extended and change is Change.GOES_ON and "" in before.files:
            change = Change.ANOTHER
        if change in (Change.NEXT, Change.ANOTHER):
            if change is Change.NEXT or before.unmixed is not None:
                self._leave(before, is_proved=change is Change.NEXT)
            return draft._replace(base=before.unmixed or draft.base)
        if before.is_settled:
            self.recalled.add(own_files.version(before.files))
            self.habits = self.habits._replace(shapes=())
        draft = wholeness.going_on(before, draft, change)
        self.habits = self.habits._replace(pause=max(self.habits.pause, draft.pause))
        return draft

    def _is_extended(self, one: _Followed, draft: Draft, name: str) -> bool:
        then = one.draft.files[name]
        # It may also have been renamed.
        moved = (other for other, file in draft.files.items() if file.inode == then.inode)
        now = name if name in draft.files else next(moved, None)
        if now is None or draft.files[now].inode != then.inode or draft.files[now].size <= then.size:
            return False
        with contextlib.suppress(OSError):
            return name not in one.ends or own_files.ends(draft.path, now, then.size) == one.ends[name]
        return False

    def _rest(self, one: _Followed, sight: Sight, passed: float, is_alive: bool) -> None:
        draft = one.draft
        if draft.is_open and draft.rest == 0:
            return self._examine(one, sight, is_alive)
        one.draft = draft = draft._replace(rest=draft.rest + passed)
        if draft.is_settled or not is_alive:
            return
        if draft.form in (Form.UNKNOWN, Form.ENDED) and self._was_moved(draft, sight):
            return self._examine(one, sight, is_alive)
        one.draft = draft = draft._replace(is_orphan=draft.is_orphan or not all(map(processes.is_alive, one.pids)))
        if draft.is_open is not False and draft.form is not Form.TORN and self._elsewhere and draft.rest >= one.ask_at:
            is_open = self._elsewhere({file.inode for file in draft.written.values()})
            if (again := own_files.see(draft.path)) and again.files == draft.files:
                one.ask_at = 1.5 * draft.rest + 0.5
                # A writer that lets go without another byte has most likely died.
                is_orphan = draft.is_orphan or bool(draft.is_open and not is_open)
                one.draft = draft._replace(is_open=is_open, is_orphan=is_orphan, is_remote=True)

    def _was_moved(self, draft: Draft, sight: Sight) -> bool:
        """A `chmod` or a link between two parts of a save leaves the same times as a rename."""
        may_go_on = self.habits.pause and wholeness.likeness(draft, self.habits) in (Likeness.FIRST, Likeness.SHORT)
        return sight.was_moved and len(draft.written) == len(draft.files) and not may_go_on

    def _examine(self, one: _Followed, sight: Sight, is_alive: bool, is_renamed: bool = False) -> None:
        draft = one.draft
        written = draft.written
        pids = writers.here({file.inode for file in written.values()}, one.pids)
        one.pids |= pids
        self._is_written_here |= bool(pids)
        one.draft = draft._replace(is_open=True, rest=0.0)
        if pids:
            return
        with contextlib.suppress(OSError):
            form = own_files.form(draft.path, draft.files, written)
            one.ends = {
                name: own_files.ends(draft.path, name, written[name].size) for name in own_files.largest(written)
            }
            content = own_files.content(draft.path, draft.files)
            # Or else the writer has closed it only after more than we have seen.
            if (again := own_files.see(draft.path)) is None or again.files != draft.files:
                return
            if self._is_temporary(draft.path):
                form = Form.TORN
            elif form is not Form.TORN and (is_renamed or self._was_moved(draft, sight)):
                form = Form.PUBLISHED
            is_one_file = "" in draft.files and (form is Form.ENDED or self._is_written_here)
            is_sure = self._elsewhere is None or form is Form.PUBLISHED or is_one_file or not is_alive
            is_orphan = not all(map(processes.is_alive, one.pids))
            one.draft = one.draft._replace(
                form=form, is_open=False if is_sure else None, is_orphan=is_orphan, content=content
            )
            # The end of the launch has closed it.
            if not is_alive and one.pids and form is Form.UNKNOWN:
                one.draft = one.draft._replace(is_open=None)

    def _judge(self, is_alive: bool) -> None:
        ordered = self._in_order()
        for at, one in enumerate(ordered):
            draft = one.draft
            if draft.is_settled:
                continue
            one.seemed_whole = wholeness.seems_whole(draft, self.habits) if is_alive else one.seemed_whole
            is_whole = wholeness.is_whole(draft, self.habits)
            if is_whole or any(wholeness.is_passed(draft, later.draft, self.habits) for later in ordered[at + 1 :]):
                is_a_guess = not self.habits.shapes
                self._leave(draft, is_proved=True, is_whole=is_whole)
                one.draft = draft._replace(is_settled=True, is_a_guess=is_a_guess)
            if is_whole or one.seemed_whole:
                self.newest = draft
        settled = [inode for inode, one in self._followed.items() if one.draft.is_settled and one is not ordered[-1]]
        for inode in {*settled, *[*self._followed][:-_MOST_DRAFTS]}:
            self._known[inode] = self._followed.pop(inode).draft.files

    def _leave(self, draft: Draft, is_proved: bool, is_whole: bool = False) -> None:
        if draft.is_settled or draft.form is Form.TORN or (draft.is_open and draft.unmixed is None):
            return
        if is_whole or (is_proved and wholeness.was_whole(draft, self.habits)):
            self._whole.append(draft)
        # Also of one that does not count, so that the saves may shrink for good.
        self.habits = self.habits.after(draft)

    def _is_news(self, draft: Draft) -> bool:
        """Not an older save, nor the newest again under a name such as `best`."""
        last = self._recorded
        if last and (last.modified_ns > draft.modified_ns or last.content == draft.content):
            return last.modified_ns <= draft.modified_ns and last.shape.family == draft.shape.family
        return True

    def _record(self, draft: Draft) -> OwnSave:
        self._recorded = draft
        return OwnSave(
            time_of(draft.changed_at),
            OWN_STAGE,
            draft.path,
            save_seconds=draft.changed_at - draft.began_at,
            fingerprint=own_files.version(draft.files),
            size=sum(file.size for file in draft.files.values()),
            modified_ns=draft.modified_ns,
            content=draft.content,
            files_written=draft.shape.files,
            bytes_written=draft.shape.size,
            interval=interval_of(draft),
            pause=round(self.habits.pause, 3),
        )


def interval_of(draft: Draft) -> float | None:
    return None if draft.follows is None else max(0.001, draft.changed_at - draft.follows)
