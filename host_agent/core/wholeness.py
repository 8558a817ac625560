"""Whether a save that a program makes by itself is whole, judged only from how its files look over time.

No single sign proves it. A writer that dies closes its file, `torch.save` ends its archive well after an exception,
a file may have its full size from the start, and a folder may lie still between two shards. So a save counts once:

- the program has renamed or linked it after the last write, or it is JSON that parses; or
- its format has its end, and it is no smaller than the saves before; or
- nobody has it open, it has about their size, and the program has lived on while it lay still; or
- it has about their size, and the program has gone on to the next.

Where doubt remains it does not count. That costs one interval, and a torn one might cost the run.
"""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from host_agent.core.records import OwnSave

# How long a save must lie still: one of just the size of those before, and any other.
_SHORT_REST_SECONDS, _LONG_REST_SECONDS = 1.0, 10.0
# The first of those, where the writer's death would reach us only through srun.
_REMOTE_REST_SECONDS = 3.0
# What is added to a save after a longer rest is the next save.
_LONGEST_PAUSE_SECONDS = 60.0
# A file that has changed this lately is still being written, wherever its writer is.
AT_WORK_SECONDS = 0.3
_LEAST_SHARE = 0.9
_RECENT = 8
# A first save of this size is copied only where its name shows that the next will replace it.
_LARGE_BYTES = 1 << 30


class File(NamedTuple):
    inode: int
    size: int
    modified_ns: int


# By their paths within a folder. A checkpoint that is one file has the name "".
Files = Mapping[str, File]


class Form(enum.Enum):
    """What its content and its names show."""

    TORN = enum.auto()
    UNKNOWN = enum.auto()
    ENDED = enum.auto()
    PUBLISHED = enum.auto()


class Likeness(enum.Enum):
    """To the saves before it."""

    FIRST = enum.auto()
    SHORT = enum.auto()
    # A little smaller: than saves whose sizes vary, or than saves that all had one size.
    NEAR = enum.auto()
    ODD = enum.auto()
    LARGER = enum.auto()
    SAME = enum.auto()


class Hope(enum.Enum):
    """For a launch's last save, which nothing has proved. How the launch ended decides."""

    POSSIBLE = "nothing shows that it is torn"
    ALIKE = "it is no smaller than those before"
    AT_REST = "it looked whole while the program ran"


class Shape(NamedTuple):
    """Of what one save has written."""

    family: str
    files: int
    size: int


class Draft(NamedTuple):
    """A save in the making, as it was last seen. `base` is what lay there before."""

    path: str
    files: Files
    base: Files
    began_at: float
    changed_at: float
    # When the launch's save before it ended.
    follows: float | None = None
    form: Form = Form.UNKNOWN
    # None where only another node could tell.
    is_open: bool | None = True
    # A process that had it open has gone, and may have died.
    is_orphan: bool = False
    is_remote: bool = False
    # For how long it has been seen unchanged with no writer on this node.
    rest: float = 0.0
    # Its files before a small one was written again, which may have been the start of the next save.
    unmixed: Files | None = None
    content: str = ""
    # The longest that it has lain still, closed, and then gone on.
    pause: float = 0.0
    # It has been judged; and that with no earlier save to hold it against.
    is_settled: bool = False
    is_a_guess: bool = False

    @property
    def written(self) -> Files:
        return {name: file for name, file in self.files.items() if self.base.get(name) != file}

    @property
    def modified_ns(self) -> int:
        return max(file.modified_ns for file in self.files.values())

    @property
    def shape(self) -> Shape:
        written = self.written
        return Shape(family(self.path), len(written), sum(file.size for file in written.values()))


class Habits(NamedTuple):
    """What the program has shown of its way to save."""

    shapes: tuple[Shape, ...] = ()
    # The longest pause within the recent saves, and within the last of them.
    pause: float = 0.0
    last_pause: float = 0.0
    # From the end of one save to the start of the next.
    idles: tuple[float, ...] = ()

    @classmethod
    def of(cls, saves: Sequence[OwnSave]) -> Habits:
        shapes = tuple(Shape(family(one.path), one.files_written, one.bytes_written) for one in saves[-_RECENT:])
        idles = tuple(one.interval - (one.save_seconds or 0.0) for one in saves[-_RECENT:] if one.interval)
        pause = saves[-1].pause if saves else 0.0
        return cls(shapes, pause, pause, idles)

    def after(self, draft: Draft) -> Habits:
        idle = () if draft.follows is None else (max(0.0, draft.began_at - draft.follows),)
        shapes, idles = (*self.shapes, draft.shape)[-_RECENT:], (*self.idles, *idle)[-_RECENT:]
        return Habits(shapes, max(self.last_pause, draft.pause), draft.pause, idles)

    @property
    def calm(self) -> float:
        """How long a save must lie still before the program may be ended."""
        return max(1.5 * self.pause, min(_SHORT_REST_SECONDS, max(self.idles, default=_LONG_REST_SECONDS) / 4))

    @property
    def lull(self) -> float:
        """How long all matches must. One save may be several of them, such as a model and its optimizer."""
        bound = min(max(self.idles, default=0.0) / 4, _LONG_REST_SECONDS)
        return max([self.calm, *(1.5 * idle for idle in self.idles if idle < bound)])


class Change(enum.Enum):
    GOES_ON = "the same save goes on"
    MIXED = "a small file was written again, by this save or by the next"
    NEXT = "the next save has begun"
    ANOTHER = "so it has, but this one may not have been seen to its end"


def family(path: str) -> str:
    return re.sub(r"\d+", "0", path)


def likeness(draft: Draft, habits: Habits) -> Likeness:
    shape = draft.shape
    if not (before := ([one for one in habits.shapes if one.family == shape.family] or habits.shapes)[-2:]):
        return Likeness.FIRST if draft.unmixed is None else Likeness.SHORT
    files, size = max(one.files for one in before), max(one.size for one in before)
    if shape.files < files or shape.size < _LEAST_SHARE * size:
        return Likeness.SHORT
    if (shape.files, shape.size) == (files, size):
        return Likeness.SAME
    if shape.size >= size:
        return Likeness.LARGER
    return Likeness.ODD if habits.pause or all(one.size == size for one in before) else Likeness.NEAR


def change(draft: Draft, files: Files, extended: Collection[str], habits: Habits) -> Change:
    """`extended` are those of its files that still begin with all that they held."""
    written, present = draft.written, {*files.values()}
    redone = {name: file for name, file in written.items() if file not in present and name not in extended}
    weighty = _weighty(redone, draft)
    # A small file that is only gone was a lock, or the like.
    if not (weighty or redone.keys() & files.keys()):
        has_gained = bool(files.keys() - draft.files.keys()) or not redone
        added = {name: file for name, file in files.items() if name not in draft.files}
        is_in_doubt = draft.is_a_guess and (draft.form is not Form.PUBLISHED or extended or _weighty(added, draft))
        may_have_paused = is_in_doubt and has_gained and draft.rest <= _LONGEST_PAUSE_SECONDS
        is_full = (
            has_gained and not extended and likeness(draft, habits) is Likeness.LARGER and seems_whole(draft, habits)
        )
        return Change.NEXT if is_full or (draft.is_settled and not may_have_paused) else Change.GOES_ON
    if draft.form is Form.TORN and not draft.is_settled:
        return Change.GOES_ON
    if draft.is_settled or seems_whole(draft, habits):
        return Change.NEXT
    if draft.unmixed is not None and weighty.items() & draft.unmixed.items():
        return Change.ANOTHER
    if draft.is_open or (draft.is_open is None and draft.rest < AT_WORK_SECONDS):
        has_shrunk = "" in redone and files[""].size < redone[""].size
        return Change.ANOTHER if has_shrunk else Change.GOES_ON
    if not weighty:
        return Change.MIXED
    return Change.NEXT if draft.is_open is False and draft.unmixed is None else Change.ANOTHER


def without_staged(draft: Draft, files: Files, extended: Collection[str]) -> Draft | None:
    """Where a file that seemed to be added to it has replaced one of its own, and so belonged to the next save."""
    written = draft.written
    successors = {files[name].inode for name, file in written.items() if files.get(name, file).inode != file.inode}
    gone = draft.files.keys() - files.keys()
    # A folder that is made anew gets the same inodes again, but loses more than its newest file.
    if not gone or any(draft.files[name].inode not in successors for name in gone):
        return None
    own = {name: file for name, file in draft.files.items() if name not in gone}
    is_staged = all(name in extended or draft.files[name] in files.values() for name in gone)
    return draft._replace(files=own, pause=0.0, is_open=False) if is_staged else None


def going_on(before: Draft, draft: Draft, change: Change) -> Draft:
    """`draft` is the same save as `before`, a look later."""
    has_paused = change is Change.GOES_ON and before.is_open is False and before.form is not Form.TORN
    pause = max(before.pause, min(before.rest, _LONGEST_PAUSE_SECONDS) * has_paused)
    draft = draft._replace(base=before.base, began_at=before.began_at, follows=before.follows, pause=pause)
    # A further large file shows that the next save has not begun.
    added = {name: file for name, file in draft.written.items() if name not in before.written}
    if _weighty(added, before):
        return draft
    return draft._replace(unmixed=before.unmixed or (before.files if change is Change.MIXED else None))


def _weighty(files: Files, among: Draft) -> Files:
    largest = max(file.size for file in among.written.values())
    return {name: file for name, file in files.items() if 2 * file.size >= largest}


def is_whole(draft: Draft, habits: Habits) -> bool:
    if not _may_be_whole(draft):
        return False
    like = likeness(draft, habits)
    if draft.form is Form.PUBLISHED:
        return True
    if draft.form is Form.ENDED and draft.is_open is False and like in (Likeness.SAME, Likeness.LARGER):
        return True
    if draft.is_orphan or like in (Likeness.SHORT, Likeness.ODD):
        return False
    is_same = like is Likeness.SAME and draft.unmixed is None
    if draft.is_open is None:
        return is_same and draft.rest >= max(_LONGEST_PAUSE_SECONDS, habits.calm)
    needed = (_REMOTE_REST_SECONDS if draft.is_remote else _SHORT_REST_SECONDS) if is_same else _LONG_REST_SECONDS
    return draft.rest >= max(needed, habits.calm)


def seems_whole(draft: Draft, habits: Habits) -> bool:
    """Enough to end the program on. Only a crash in that very moment could have left it so."""
    if is_whole(draft, habits):
        return True
    like = likeness(draft, habits)
    is_known = draft.unmixed is None and (like is not Likeness.FIRST or draft.form is Form.ENDED)
    needed = habits.calm if is_known else max(_LONG_REST_SECONDS, habits.calm)
    return _may_be_whole(draft) and draft.is_open is False and like is not Likeness.SHORT and draft.rest >= needed


def was_whole(draft: Draft, habits: Habits) -> bool:
    """Of one that the program has gone on from."""
    return _may_be_whole(draft) and likeness(draft, habits) is not Likeness.SHORT


def is_passed(draft: Draft, by: Draft, habits: Habits) -> bool:
    """Whether the program has left it for another match. Saves may overlap, so it must have lain still first."""
    ahead = (min(file.modified_ns for file in by.written.values()) - draft.modified_ns) / 1e9
    if ahead <= 0 or by.began_at < draft.changed_at or draft.is_open:
        return False
    is_plain = ("" in draft.files and not habits.pause) or likeness(draft, habits) is Likeness.SAME
    needed = habits.calm if by.shape.family == draft.shape.family else max(_LONG_REST_SECONDS, habits.calm)
    return max(draft.rest, ahead) >= needed or (is_plain and draft.is_open is False)


def hope(draft: Draft, seemed_whole: bool, habits: Habits) -> Hope | None:
    """Once the launch is over, and nobody has it open."""
    if not _may_be_whole(draft._replace(is_open=False)):
        return None
    is_alike = likeness(draft, habits) in (Likeness.SAME, Likeness.LARGER) and draft.unmixed is None
    # Or else the program may hang in the middle of it.
    is_fresh = draft.rest < _LONG_REST_SECONDS + 1.5 * max(habits.idles, default=math.inf)
    return Hope.AT_REST if seemed_whole and is_fresh else Hope.ALIKE if is_alike else Hope.POSSIBLE


def doubt(draft: Draft, habits: Habits) -> str:
    """Why it does not count, for the log."""
    if not draft.shape.size:
        return "is empty"
    if draft.form is Form.TORN:
        return "is not finished"
    if draft.is_open:
        return "is still open for writing"
    if likeness(draft, habits) is Likeness.SHORT:
        return "holds less than the saves before it"
    return "may not have been written to its end"


def is_at_risk(path: str, size: int, is_numbered: bool, earlier: Sequence[str], has_lost_one: bool) -> bool:
    """Whether the next save may destroy it before that is whole. `has_lost_one` says so of the one before."""
    if not is_numbered or path in earlier:
        return True
    return has_lost_one if earlier else size < _LARGE_BYTES


def _may_be_whole(draft: Draft) -> bool:
    return draft.form is not Form.TORN and not draft.is_open and draft.shape.size > 0
