"""When a resume loads batches only to drop them: where the short cut has failed, and the attempt can afford it."""

from __future__ import annotations

import math
from collections.abc import Iterable

from bridge_client._protocol import environment
from bridge_client._protocol.fingerprints import OTHER_DATA
from bridge_client._ranks.group import Group
from bridge_client._session.resume import OUT_OF_TURN, RESIZED, Resume
from bridge_client._state.loaders import Tracked
from bridge_client._state.parts import LOADERS
from bridge_client._state.passes import Position, is_replayable

# Among a checkpoint's facts.
IN_VAIN = "replay_was_in_vain"
# Of the attempt.
_SHARE = 0.1
_OF_THE_EPOCH = "this epoch's earlier batches"


class Missed(BaseException):
    """The first batch is not the one that came after the save. The loaders go back again, and it is fetched again."""

    def __init__(self, replays: bool) -> None:
        self.replays = replays


class Replay:
    """All ranks come to the same answers."""

    def __init__(self, group: Group, is_forced: bool) -> None:
        # The attempt's, if it has a limit.
        self.seconds_left: float | None = None
        # Data that is truly random would cost each attempt a replay.
        self.was_in_vain = False
        self._group, self._is_forced = group, is_forced
        self._tries = 0

    @property
    def has_run(self) -> bool:
        return self._tries == 1

    def comes_first(self, loader: Tracked) -> bool:
        """The user knows of something in the workers that the first batch may not show."""
        return self._is_forced and loader.has_workers and not loader.stateful

    def of_all_passes(self, resume: Resume, positions: Iterable[Position]) -> bool:
        """An iterator that runs on cannot be rewound after a try, so this is decided before any."""
        self.was_in_vain = resume.facts.get(IN_VAIN, False) and not self._is_forced
        needed = (one["history_seconds"] + one["seconds"] for one in positions if is_replayable(one))
        why = "a loader holds an iterator that runs on from epoch to epoch"
        self._tries = int(self._affords(resume, list(needed), why, "the batches of all epochs so far"))
        return self.has_run

    def after(self, resume: Resume, found: str, loaders: list[Tracked], is_unproven: bool) -> None:
        """Raises `Missed` for another try. `found` is the digest of the first batch."""
        expected = resume.checkpoint.next_batch
        is_checked = bool(found and expected) and not expected.startswith(OUT_OF_TURN)
        if found and found == expected.removeprefix(OUT_OF_TURN):
            self.was_in_vain = False
            needed = [one.replay_seconds or 0 for one in loaders if one.is_in_doubt and not self._tries]
            if self._affords(resume, needed, "a worker's state was too costly to keep", _OF_THE_EPOCH):
                self._tries = 1
                raise Missed(replays=True)
        elif self._tries == 0:
            # A stateful loader's own way is the surer one, unless a check tells otherwise.
            doubted = [one for one in loaders if bool(expected or self._is_forced) or not one.stateful]
            doubted = [one for one in doubted if is_checked or (is_unproven and (one.stateful or one.has_workers))]
            why = f"the first batch {'was not the one that came after the save' if is_checked else 'cannot be checked'}"
            needed = [one.replay_seconds for one in doubted if one.replay_seconds is not None]
            if self._affords(resume, needed, why, _OF_THE_EPOCH):
                self._tries = 1
                raise Missed(replays=True)
        elif self.has_run:
            self.was_in_vain = is_checked
            if expected and self._group.any(any(one.stateful for one in loaders)):
                self._tries = 2
                raise Missed(replays=False)

    def could_mend(self, resume: Resume, found: str, loaders: list[Tracked]) -> bool:
        """Whether a first batch that will not be trained on differs, and no replay has been tried."""
        differs = not self._tries and resume.checkpoint.next_batch.removeprefix(OUT_OF_TURN) not in ("", found)
        return differs and not self.was_in_vain and self._group.any(any(x.replay_seconds is not None for x in loaders))

    def _affords(self, resume: Resume, needed: list[float], why: str, what: str) -> bool:
        is_futile = self.was_in_vain or resume.is_lost_for(RESIZED) or resume.is_lost_for(OTHER_DATA)

        def longest(ranks: list[float | None]) -> float | None:
            return None if -1 in ranks else max((one for one in ranks if one is not None), default=None)

        seconds = self._group.collect(-1 if is_futile else sum(needed) if needed else None, longest)
        if seconds is None:
            return False
        if not self._is_forced and self.seconds_left is not None and seconds > _SHARE * self.seconds_left:
            cost = f"would take {seconds:.0f}s, over a tenth of this attempt"
            resume.report(LOADERS, f"{why}, and loading {what} {cost} ({environment.REPLAY}=on does so all the same)")
            return False
        self._group.say(f"{why}, so {what} are loaded and dropped, which takes about {math.ceil(seconds)}s")
        return True
