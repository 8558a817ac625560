"""Which of a run's earlier fits a fit() is. A wrong answer would credit one fit with another's weights."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from bridge_client._protocol.fingerprints import INHERITED, LOOP, OTHER_DATA, SHAPES, SITE, TASK
from host_agent.core.records import Checkpoint, Fit, Progress
from host_agent.core.state import State

# What tells look-alikes apart, the most telling first.
_HINTS = ("arguments", "command", "lines", "seed", "sizes", "folder", "order")
_NAME_THEM = "give each fit its own name with REQUEUE_BRIDGE_STAGE or stage="
_NAMED_DIFFERENCES = 6


@dataclass
class Verdict:
    # None for a fit that is new.
    stage: str | None = None
    family: str | None = None
    counts: Progress = Progress.STEPS
    twins: bool = False
    repeats_start: bool = False
    changes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    refusal: str = ""


def differences(then: Fit, now: Fit, part: str) -> dict[str, str]:
    """By the name of each entry in `part` that differs, how it does."""
    old, new = getattr(then, part), getattr(now, part)
    optional = {SITE, INHERITED} - (old.keys() & new.keys())
    return {
        name: f"{name} was {old.get(name, 'not set')} and is now {new.get(name, 'not set')}"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name) and name not in optional
    }


def _changes(then: Fit, now: Fit) -> list[str]:
    return [*differences(then, now, "marks").values(), *differences(then, now, "data").values()]


def _listed(changes: list[str]) -> str:
    more = len(changes) - _NAMED_DIFFERENCES
    return "; ".join(changes[:_NAMED_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")


def _differ(then: Fit, now: Fit, *hints: str) -> bool:
    return any(then.hints.get(hint) != now.hints.get(hint) for hint in hints)


def _narrowed(alike: list[Fit], fit: Fit, hint: str) -> list[Fit]:
    """A hint in which the look-alikes all agree may have changed since, and means nothing."""
    telling = len({known.hints.get(hint) for known in alike}) > 1
    return [known for known in alike if not (telling and _differ(known, fit, hint))]


def _same(known: Fit, **more: Any) -> Verdict:
    return Verdict(known.stage, known.family, **more)


class Matcher:
    """A matcher gives one verdict. `said` then has the topics of all remarks so far."""

    def __init__(self, state: State) -> None:
        self._run, self._launch, self._on_change = state.run, state.launch, state.setup.settings.on_change
        self.said = set(self._launch.claims.said)

    def verdict(self, fit: Fit, begun: bool) -> Verdict:
        """`begun` says that the fit can load nothing any more."""
        if begun:
            return Verdict()
        kin = [known for known in self._run.fits.values() if known.kin == fit.kin]
        alike = [known for known in kin if known.data == fit.data and not differences(known, fit, "marks")]
        found = self._among(alike, fit) if alike else self._with_other_data(kin, fit)
        found = found or self._changed(fit)
        if found.stage is None or not self._run.newest(found.stage):
            skipped = [known for known in kin if self._free(known) and self._finished(known)]
            found.repeats_start = any(not _differ(known, fit, "weights") for known in skipped)
        return found

    def _among(self, alike: list[Fit], fit: Fit) -> Verdict:
        left = functools.reduce(lambda left, hint: _narrowed(left, fit, hint), _HINTS, alike)
        twins = [known for known in left if not _differ(known, fit, *_HINTS)]
        if any(known.twins for known in left) or any(
            self._launch.claims.by_stage.get(one.stage) in self._launch.loops.open for one in twins
        ):
            remark = (
                "warning: this fit cannot be told from another that runs at the same time, so neither can resume, "
                f"and both train afresh in each attempt; {_NAME_THEM}"
            )
            return Verdict(counts=Progress.NOTHING, twins=True, remarks=[remark])
        known = next(filter(self._free, _narrowed(left, fit, "weights") or left), None)
        if known is not None and not self._is_another(known, fit) and (alike[1:] or not _differ(known, fit, "order")):
            return self._as_it_was(known, fit) if self._run.newest(known.stage) else _same(known)
        if waiting := [known for known in alike if self._free(known) and self._run.newest(known.stage)]:
            remark = (
                f"warning: this fit looks like that of {self._newest(waiting[-1]).path}, but was started in another "
                f"way, and may be another fit; so it loads nothing. If the run has several, {_NAME_THEM}"
            )
            return Verdict(counts=Progress.END, remarks=self._once("look-alike", remark))
        verdict = self._changed(fit)
        if any(not _differ(known, fit, *_HINTS[:-1]) for known in alike):
            remark = (
                "warning: only its order tells this fit from an earlier one. That holds while the script runs all of "
                f"them in each attempt; if it skips those that it has finished, {_NAME_THEM}"
            )
            verdict.remarks += self._once("order", remark)
        return verdict

    def _as_it_was(self, known: Fit, fit: Fit) -> Verdict:
        """The fingerprint is the same. Some hints, together, still show an edit."""
        saved_at = self._newest(known).time
        redone = any(
            before.family != stage and self._finished(before) and self._newest(before).time > saved_at
            for stage, before in self._run.attempts[-1].fits.items()
        )
        if redone and _differ(known, fit, "weights"):
            return self._edited(known, ["it begins from other weights, as a fit before it was trained again"])
        if not _differ(known, fit, "arguments"):
            return _same(known)
        then, now = (one.hints.get("chosen_seed") for one in (known, fit))
        if then and now and then != now:
            return self._edited(known, [f"the seed on its command line was {then} and is now {now}"])
        remark = (
            "warning: the command's arguments have changed since the checkpoint, though the fit's fingerprint has not; "
            "what they set applies only from here on"
        )
        return _same(known, remarks=self._once("arguments", remark))

    def _is_another(self, known: Fit, fit: Fit) -> bool:
        """A script may skip a finished fit, and come straight to one that looks like it."""
        if not self._finished(known):
            return False
        extended = _differ(known, fit, "limits") or self._newest(known).stopped_early
        if extended and self._run.finished_since(known.stage):
            return False
        # A script that resumes by itself may have a second call for it.
        elsewhere = _differ(known, fit, "lines") and not _differ(known, fit, "ckpt_path")
        renamed = _differ(known, fit, "command") and _differ(known, fit, "weights")
        return elsewhere or renamed or _differ(known, fit, "arguments")

    def _with_other_data(self, kin: list[Fit], fit: Fit) -> Verdict | None:
        if len(kin) != 1 or differences(known := kin[0], fit, "marks") or not self._free(known):
            return None
        # Folds differ by one sample at most.
        grown = fit.samples > known.samples + 1
        if self._finished(known):
            same = grown or (_differ(known, fit, "limits") and self._run.finished_since(known.stage))
        else:
            same = grown or not _differ(known, fit, "arguments")
        if not (same and self._run.newest(known.stage)) or self._is_another(known, fit):
            return None
        changes = _changes(known, fit)
        remark = (
            f"warning: the data has changed since the checkpoint ({_listed(changes)}); the fit resumes all the same. "
            "If the split was drawn anew, it has trained on what it now validates on: give the split a seed"
        )
        return _same(known, changes=[OTHER_DATA], remarks=[remark])

    def _changed(self, fit: Fit) -> Verdict:
        """No earlier fit has this fingerprint: this is a new fit, or an edit of one that has not come back."""
        taken = {known.family for known in self._run.attempts[-1].fits.values()}
        waiting = [
            known
            for known in self._run.fits.values()
            if known.name == fit.name and known.family not in taken and self._run.newest(known.stage)
        ]
        # Of a fit's versions, the one that ran last stands for it.
        latest = {known.family: known for known in sorted(waiting, key=lambda known: known.time)}
        by_distance = defaultdict(list)
        for known in latest.values():
            if self._same_place(known, fit):
                by_distance[len(_changes(known, fit))].append(known)
        if not by_distance:
            return Verdict(remarks=self._not_taken_up([one for one in latest.values() if not self._finished(one)], fit))
        known, *others = by_distance[min(by_distance)]
        return self._edited(known, _changes(known, fit), bool(others), SHAPES in differences(known, fit, "marks"))

    def _edited(self, known: Fit, changes: list[str], several: bool = False, reshaped: bool = False) -> Verdict:
        what = f"this fit differs from that of {self._newest(known).path}: {_listed(changes)}"
        if self._on_change == "fail":
            return Verdict(refusal=f"{what}. Undo the change, or choose --on-change fresh or resume")
        if several:
            remark = f"warning: {what}. Several earlier fits are as close, so it loads nothing, and trains afresh"
            return Verdict(counts=Progress.END, remarks=self._once("several", remark))
        if self._on_change == "resume":
            if reshaped:
                return Verdict(refusal=f"{what}. Those weights do not fit; undo the change, or use --on-change fresh")
            remark = f"warning: {what}. It resumes all the same, as --on-change asks"
            return _same(known, changes=changes[:_NAMED_DIFFERENCES], remarks=[remark])
        remark = (
            f"warning: {what}. It trains afresh, and that checkpoint stays: "
            "to go on from it, undo the change, or use --on-change resume"
        )
        return Verdict(family=known.family, counts=Progress.NOTHING, remarks=[remark])

    def _same_place(self, known: Fit, fit: Fit) -> bool:
        moved = {LOOP, TASK} & differences(known, fit, "marks").keys() or _differ(known, fit, "trial")
        return not moved and (self._run.finished_since(known.stage) or not self._is_another(known, fit))

    def _not_taken_up(self, unfinished: list[Fit], fit: Fit) -> list[str]:
        if not unfinished:
            return []
        known = min(unfinished, key=lambda known: len(_changes(known, fit)))
        path, changes = self._newest(known).path, _listed(_changes(known, fit))
        return self._once("new", f"this fit is new, and trains afresh; the unfinished one of {path} differs: {changes}")

    def _free(self, known: Fit) -> bool:
        return known.stage not in self._launch.claims.by_stage

    def _finished(self, known: Fit) -> bool:
        return self._run.is_finished(known.stage)

    def _newest(self, known: Fit) -> Checkpoint:
        newest = self._run.newest(known.stage)
        assert newest is not None
        return newest

    def _once(self, topic: str, remark: str) -> list[str]:
        """A search would say it for each of its fits."""
        new = topic not in self.said
        self.said.add(topic)
        return [remark] if new else []
