"""Which of a run's earlier fits a fit is. A wrong answer would credit one fit with another's weights."""

from __future__ import annotations

import operator
from collections import defaultdict
from dataclasses import dataclass, field

from bridge_client._protocol.checkpoints import NAME
from bridge_client._protocol.fingerprints import LIMIT, OTHER_DATA, SHAPES, START, TASK, exact
from host_agent.core.comparison import Comparison
from host_agent.core.differences import FIRM, LINES, ORDER, Difference, Part, Role
from host_agent.core.records import Checkpoint, Fit, Progress
from host_agent.core.state import State

_NAME_THEM = "give each fit its own name with REQUEUE_BRIDGE_STAGE or stage="
_NAMED_DIFFERENCES = 6
_NEAREST = 32
_TRAITS = ("command", "marks", "data", "loops", "variables", "hints")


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
    drifts: list[str] = field(default_factory=list)
    # The checkpoint that the script has asked to go back to.
    rewind: str = ""
    # Those of the known fit that stay in its record.
    hints: dict[str, str] = field(default_factory=dict)


def _listed(changes: list[str]) -> str:
    more = len(changes) - _NAMED_DIFFERENCES
    return "; ".join(changes[:_NAMED_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")


def _told(found: list[Difference]) -> list[str]:
    """The command first. A variable that only holds what that or a setting holds would say the same again."""
    said = {one.change for one in found if one.part is not Part.VARIABLE}
    ordered = sorted(found, key=lambda one: [*Part].index(one.part))
    return [str(one) for one in ordered if one.part is not Part.VARIABLE or one.change not in said]


def _values(fit: Fit) -> dict[str, str]:
    return {name: exact(value) for name, value in {**fit.data, **fit.variables, **fit.loops}.items()}


def _is_ours(checkpoint: Checkpoint) -> bool:
    return bool(NAME.fullmatch(checkpoint.path.rpartition("/")[2]))


def _path(compared: Comparison) -> str:
    assert compared.stage.newest is not None
    return compared.stage.newest.path


class Matcher:
    """A matcher gives one verdict. `said` then has the topics of all remarks so far."""

    def __init__(self, state: State, claim: str, fit: Fit, in_format_2: Fit | None) -> None:
        self._run, self._launch, self._on_change = state.run, state.launch, state.setup.settings.on_change
        self._fit, self._in_format_2 = fit, in_format_2
        # The ranks that torchrun restarts come with the claim that they had.
        self._taken = {stage: other for stage, other in self._launch.claims.by_stage.items() if other != claim}
        self.said = set(self._launch.claims.said)

    def verdict(self) -> Verdict:
        fit, run = self._fit, self._run
        compared = [Comparison(run, self._taken, known, fit, self._in_format_2) for known in self._candidates()]
        alike = [one for one in compared if not any(each.part in FIRM for each in one.unexplained)]
        identical = [one for one in alike if all(each.masked for each in one.differences)]
        if any(one.known.twins or self._taken.get(one.known.stage) in self._launch.loops.open for one in identical):
            remark = (
                "warning: this fit cannot be told from another that runs at the same time, so neither can resume, "
                f"and both train afresh in each attempt; {_NAME_THEM}"
            )
            return Verdict(counts=Progress.NOTHING, twins=True, remarks=[remark])
        closest = min((one for one in alike if one.known.stage not in self._taken), key=self._remoteness, default=None)
        rivalled = closest if closest and any(self._is_a_rival(one, closest) for one in compared) else None
        if closest and not (closest.unexplained or rivalled):
            found = (
                self._taken_up(closest) if closest.stage.newest else Verdict(closest.known.stage, closest.known.family)
            )
        else:
            found = self._changed([one for one in compared if one is not rivalled], rivalled)
            found.remarks += self._of_identical_twins(alike)
        if found.stage is None or not run.newest(found.stage):
            skipped = (one for stage, one in run.fits.items() if run.is_finished(stage) and stage not in self._taken)
            found.repeats_start = any(
                known.kin == fit.kin and known.family != found.family and self._starts_alike(known) for known in skipped
            )
        return found

    def _candidates(self) -> list[Fit]:
        """A search leaves thousands. Of those that are free, and of the others, only the nearest get a close look."""
        fit, run = self._fit, self._run
        known = [
            one
            for one in run.fits.values()
            if one.name == fit.name and (run.newest(one.stage) or (one.kin, one.loops) == (fit.kin, fit.loops))
        ]
        if len(known) <= _NEAREST:
            return known

        def unequal(one: Fit) -> int:
            now = fit if one.command else self._in_format_2 or fit
            parts = [(vars(one)[part], vars(now)[part]) for part in _TRAITS]
            return sum(sum(map(operator.ne, map(old.get, new), new.values())) for old, new in parts)

        ordered = sorted(known, key=unequal)
        free, taken = ([one for one in ordered if (one.stage in self._taken) is side] for side in (False, True))
        nearest = {one.stage for one in (*free[:_NEAREST], *taken[:_NEAREST])}
        return [one for one in known if one.stage in nearest]

    def _starts_alike(self, known: Fit) -> bool:
        return "weights" in known.hints and known.hints["weights"] == self._fit.hints.get("weights")

    def _remoteness(self, one: Comparison) -> tuple[int, ...]:
        """Of versions that are as close, the latest stands for the fit; of twins, the first that is left."""
        is_resized = any(each.role in (Role.LIMIT, Role.SIZE) for each in one.differences)
        in_the_command = sum(each.part is Part.COMMAND for each in one.differences)
        ties = bool(one.unexplained), in_the_command, len(one.differences), not self._starts_alike(one.known)
        return *one.distance, is_resized, *ties, -one.stage.fit_in

    def _is_a_rival(self, other: Comparison, closest: Comparison) -> bool:
        """Whether the fit may as well be that twin, or a third."""
        is_a_twin = other is not closest and other.known.kin == closest.known.kin
        if not (is_a_twin and closest.telling) or other.distance > closest.distance:
            return False
        mine, now = _values(closest.known), _values(self._fit)
        # One that never ran beside it may be an earlier try of the same fit.
        beside = self._run.attempts[closest.stage.fit_in - 1].fits.get(other.known.stage)
        if beside and not other.same_command:
            return False
        theirs = _values(beside or other.known)
        apart = {name for name in mine.keys() & theirs.keys() if mine[name] != theirs[name]}
        differing = apart & {one.name for one in closest.telling}
        if other.known.stage not in self._taken and any(now.get(name) == theirs[name] for name in differing):
            return True
        return beside is not None and bool(differing) and not any(now.get(name) == mine[name] for name in apart)

    def _taken_up(self, same: Comparison) -> Verdict:
        known, reasons = same.known, defaultdict(list)
        if self._follows_a_fit_that_was_redone(same) and known.hints.get("weights") != self._fit.hints.get("weights"):
            return self._edited(same, ["it begins from other weights, as a fit before it was trained again"])
        for one, reason in same.excuses.items():
            reasons[reason].append(one)
        verdict = Verdict(known.stage, known.family)
        if not same.goes_on and "code" in known.hints:
            # It is only loaded, so its weights remain those of the code that trained it.
            verdict.hints["code"] = known.hints["code"]
        if data := _told([one for one in reasons.pop(OTHER_DATA, []) if one.part is not Part.SIZE]):
            verdict.changes.append(OTHER_DATA)
            verdict.remarks.append(f"warning: {OTHER_DATA} since the checkpoint ({_listed(data)}); the fit resumes")
        if excused := "; ".join(f"{_listed(_told(found))} ({reason})" for reason, found in reasons.items()):
            verdict.remarks += self._once(excused, f"this is the fit of {_path(same)}, though {excused}")
        if not (same.had_ended or same.was_taken_up or any(one.part is Part.LOOP for one in same.differences)):
            verdict.drifts = [one.name for one in same.differences if one.part is Part.VARIABLE and not one.masked]
        return self._from_where_it_is_told(same, verdict) if same.start else self._with_its_limits(same, verdict)

    def _with_its_limits(self, same: Comparison, verdict: Verdict) -> Verdict:
        """A loop of one's own goes on from its end only by further rounds. Any other limit has acted within them."""
        newest, limits = same.stage.newest, [one for one in same.differences if one.role is Role.LIMIT]
        if not (newest and newest.note.startswith(LIMIT) and same.goes_on):
            return verdict
        limits = [one for one in limits if not (one.masked or same.drifts(one))]
        if not limits or (not newest.stopped_early and any(newest.note == LIMIT + one.change[0] for one in limits)):
            return verdict
        changes = _told(limits)[:_NAMED_DIFFERENCES]
        earlier = [one for one in same.stage.checkpoints.values() if not (one.final or one.diverged)]
        if newest.final and not (newest.stopped_early and earlier):
            remark = (
                f"this fit cannot go on from its end, so it trains afresh, and {newest.path} stays: {_listed(changes)}"
            )
            return Verdict(family=same.known.family, remarks=[remark])
        if newest.final:
            verdict.rewind = earlier[-1].path
            verdict.remarks.append(f"the script had left its loop by itself, so training goes on from {verdict.rewind}")
        verdict.changes += changes
        return verdict

    def _follows_a_fit_that_was_redone(self, same: Comparison) -> bool:
        saved = same.stage.newest
        return saved is not None and any(
            before.family != stage and (newest := self._run.newest(stage)) and newest.final and newest.time > saved.time
            for stage, before in self._run.attempts[-1].fits.items()
        )

    def _from_where_it_is_told(self, same: Comparison, verdict: Verdict) -> Verdict:
        """The script has given the trainer a checkpoint. Ours wins, unless that was changed to an earlier one."""
        told, newest = same.wrote(same.start), same.stage.newest
        is_new = same.was_taken_up and any(one.name == START and not one.masked for one in same.differences)
        if not (is_new and self._is_earlier(same, told)):
            remark = (
                f"the script's own checkpoint to begin from is passed over for the run's newest, {_path(same)}; "
                "`bridge-agent resume --from` goes back to an earlier one"
            )
            verdict.remarks += self._once("start", remark) if told is not newest and same.goes_on else []
        elif told is None:
            remark = f"the script now begins from an earlier checkpoint of its own, so it does; {_path(same)} stays"
            return Verdict(family=same.known.family, remarks=[remark])
        else:
            verdict.rewind = told.path
            verdict.remarks.append(f"the script now begins from {told.path}, so training goes back to that")
        return verdict

    def _is_earlier(self, same: Comparison, told: Checkpoint | None) -> bool:
        """A script that resumes by itself passes the newest of its own, and knows nothing of ours."""
        if told is None:
            return bool(self._fit.hints.get("has_newer"))
        if _is_ours(told):
            return told is not same.stage.newest and not told.diverged
        own = (one for one in (*same.stage.checkpoints.values(), *same.stage.abandoned.values()) if not _is_ours(one))
        return any(one.time > told.time and (one.step or 0) > (told.step or 0) for one in own)

    def _changed(self, compared: list[Comparison], rivalled: Comparison | None) -> Verdict:
        """No earlier fit is known to be this one. It is new, or an edit of one that has not come back."""
        taken = {known.family for known in self._run.attempts[-1].fits.values()}
        waiting = [one for one in compared if one.known.family not in taken and one.stage.newest and one.unexplained]
        # Of a fit's versions, the one that ran last stands for it.
        latest = [*{one.known.family: one for one in sorted(waiting, key=lambda one: one.known.time)}.values()]
        if edited := [one for one in latest if self._may_be_an_edit(one)]:
            least = min(len(one.unexplained) for one in edited)
            one, *others = (one for one in edited if len(one.unexplained) == least)
            return self._edited(one, _told(one.unexplained), bool(others))
        if rivalled and rivalled.stage.newest:
            remark = (
                f"warning: this fit is as like another as it is like that of {_path(rivalled)}, so it loads nothing: "
                f"{_listed(_told(rivalled.differences))}. If it is that fit, {_NAME_THEM}"
            )
            return Verdict(counts=Progress.END, remarks=self._once("rival", remark))
        return self._new(latest)

    def _may_be_an_edit(self, one: Comparison) -> bool:
        moved = (
            each.part is Part.LOOP
            or each.name in (TASK, ORDER)
            or (each.name == LINES and not one.source_was_edited)
            or (each.part is Part.COMMAND and not one.was_edited)
            for each in one.unexplained
        )
        is_another_trial = one.known.hints.get("trial") != self._fit.hints.get("trial")
        return not (any(moved) or is_another_trial) and (one.was_taken_up or not one.may_be_skipped)

    def _edited(self, one: Comparison, changes: list[str], several: bool = False) -> Verdict:
        what = f"this fit differs from that of {_path(one)}: {_listed(changes)}"
        if self._on_change == "fail":
            return Verdict(refusal=f"{what}. Undo the change, or choose --on-change fresh or resume")
        if several:
            remark = f"warning: {what}. Several earlier fits are as close, so it loads nothing, and trains afresh"
            return Verdict(counts=Progress.END, remarks=self._once("several", remark))
        if self._on_change == "resume":
            if any(each.name == SHAPES for each in one.unexplained):
                return Verdict(refusal=f"{what}. Those weights do not fit; undo the change, or use --on-change fresh")
            remark = f"warning: {what}. It resumes all the same, as --on-change asks"
            return Verdict(one.known.stage, one.known.family, changes=changes[:_NAMED_DIFFERENCES], remarks=[remark])
        remark = (
            f"warning: {what}. It trains afresh, and that checkpoint stays: "
            "to go on from it, undo the change, or use --on-change resume"
        )
        return Verdict(family=one.known.family, counts=Progress.NOTHING, remarks=[remark])

    def _new(self, waiting: list[Comparison]) -> Verdict:
        if not waiting:
            return Verdict()
        one = min(waiting, key=lambda one: (len(one.unexplained), one.had_ended))
        state, changes = "finished" if one.had_ended else "unfinished", _listed(_told(one.unexplained))
        remark = f"this fit is new, and trains afresh; the {state} one of {_path(one)} differs: {changes}"
        if one.had_ended or one.same_command:
            # A variable that is new in each attempt would have a finished fit trained again until the last requeue.
            is_alike = all(each.part is Part.VARIABLE for each in one.unexplained) and not self._run.last.fits
            return Verdict(counts=Progress.NOTHING if is_alike else Progress.STEPS, remarks=self._once(state, remark))
        # An argument that is new in each attempt would have the run start over until its last requeue.
        advice = "If they are one fit, keep its command the same in each attempt: $REQUEUE_BRIDGE_RUN can name it"
        return Verdict(counts=Progress.END, remarks=self._once("command", f"warning: {remark}. {advice}"))

    def _of_identical_twins(self, alike: list[Comparison]) -> list[str]:
        earlier = (one for one in alike if one.known.stage in self._taken and one.had_ended)
        if not any(all(each.masked or each.name == ORDER for each in one.differences) for one in earlier):
            return []
        remark = (
            "warning: only its order tells this fit from an earlier one. That holds while the script runs all of "
            f"them in each attempt; if it skips those that it has finished, {_NAME_THEM}"
        )
        return self._once("order", remark)

    def _once(self, topic: str, remark: str) -> list[str]:
        """A search would say it for each of its fits."""
        new = topic not in self.said
        self.said.add(topic)
        return [remark] if new else []
