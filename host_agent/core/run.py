"""What a run's records add up to. A value: `after` gives a new one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from bridge_client._protocol.fingerprints import AFRESH, LOOP, is_an_evaluation
from host_agent.core import records as r
from host_agent.core.job import Cause, Job, Site
from host_agent.core.records import Checkpoint, Fit, Outcome, Progress

# Of each stage, a client is offered this many checkpoints to fall back on.
_OFFERED = 64
_RECENT_SAVES = 5
# A job that has ended so is not taken up by a requeue, which may be the script's own and not the user's wish.
_CLOSING = (Outcome.FINISHED, Outcome.CANCELLED, Outcome.STOPPED, Outcome.TERMINATED)
# Slurm has put a job back in the queue this long after its end at the latest. A later requeue is the user's.
_CLEANUP_SECONDS = 300.0


class Stage(NamedTuple):
    # By key, oldest first: a path that is written again holds only its newest content.
    checkpoints: Mapping[str, Checkpoint] = {}
    newest: Checkpoint | None = None
    step: int | None = None
    # How many attempts had begun at its newest checkpoint, and the size of its final one.
    saved_in: int = 0
    final_size: int = 0
    # The identity of the loop that owns it, and those of the loops that came too late.
    owner: str | None = None
    rivals: frozenset[str] = frozenset()
    # How many attempts had begun when its loop first trained, and when it last did without coming to an end; or 0.
    begun_in: int = 0
    cut_off_in: int = 0
    best: str = ""
    ran_to_its_end: bool = False
    # When its fit first began, and how many attempts had begun at the fingerprint that stands for it.
    began_at: str = ""
    fit_in: int = 0
    # The time of its first checkpoint, and how many attempts had begun then.
    first_saved: tuple[str, int] | None = None
    # The checkpoints that it has gone back from, and the latest step at which that was for weights that had diverged.
    abandoned: Mapping[str, Checkpoint] = {}
    diverged_at: int | None = None

    @property
    def sound(self) -> Checkpoint | None:
        """The newest whose weights are finite."""
        return next((one for one in reversed([*self.checkpoints.values()]) if not one.diverged), None)

    def after_save(self, saved: Checkpoint, step: int | None, attempts: int) -> Stage:
        """A replay spends most of its time here."""
        offered, abandoned = dict(self.checkpoints), dict(self.abandoned)
        if offered.pop(key := saved.key, None) is None and len(offered) == _OFFERED:
            diverged = [path for path, one in offered.items() if one.diverged]
            is_older = next(iter(offered.values())).step == saved.older_step is not None
            del offered[diverged[0] if diverged else [*offered][is_older]]
        offered[key] = saved
        abandoned.pop(key, None)
        return self._replace(
            checkpoints=offered,
            abandoned=abandoned,
            newest=saved,
            step=step,
            saved_in=attempts,
            first_saved=self.first_saved or (saved.time, attempts),
            final_size=saved.size if saved.final else self.final_size,
        )

    def after_rewind(self, rewind: r.Rewind) -> Stage:
        known = {**self.abandoned, **self.checkpoints}
        target = known.get(rewind.path)
        # What it had gone back from stays so, though it may be older.
        paths = [*self.checkpoints, rewind.path]
        kept = {path: known[path] for path in paths[: paths.index(rewind.path) + 1] if target}
        return self._replace(
            checkpoints=kept,
            abandoned=dict([item for item in known.items() if item[0] not in kept][-_OFFERED:]),
            newest=target,
            step=target.step if target else None,
            ran_to_its_end=False,
            diverged_at=self.diverged_at if rewind.diverged_at is None else rewind.diverged_at,
        )


class Attempt(NamedTuple):
    """One for each launch: to the stages, a launch is like an attempt. `Run.whole_attempts` puts them together."""

    number: int
    start: r.Start | None = None
    client: r.Client | None = None
    # By stage, in order.
    training: Mapping[str, r.Training] = {}
    fits: Mapping[str, Fit] = {}
    checkpoint: Checkpoint | None = None
    slowest_save: float = 0.0
    # How long its latest background save went on beside training.
    write: float = 0.0
    progressed: bool = False
    stop: r.Stop | None = None
    maybe_grace: bool = False
    decision: r.Decision | None = None
    follow_up: str = ""
    end: r.End | None = None
    launch: int = 1
    failures: tuple[r.Failure, ...] = ()
    # Its follow-up was submitted or released after its end, by the run's owner.
    was_resumed: bool = False
    # Why its latest save has failed.
    save_error: str = ""
    # A loop has asked to be continued, which it does once it has saved.
    has_asked: bool = False

    @property
    def job(self) -> str:
        return self.start.job if self.start else ""

    @property
    def outcome(self) -> Outcome | None:
        ending = self.end or self.decision
        return ending.outcome if ending else None

    @property
    def is_held(self) -> bool:
        """A stop has left a job in the queue, and no resume has come since. Slurm may know better."""
        return bool(self.end and self.end.held and not self.was_resumed)

    @property
    def may_hold_its_follow_up(self) -> bool:
        """Its agent died as it handed over, or Slurm fell silent."""
        return bool(self.follow_up) and (not self.end or self.outcome is Outcome.NOT_CONTINUED)


def _does_again(then: Fit, now: Fit, data_tells: bool) -> bool:
    """Whether `now` is an edit of that fit, or the same fold in a loop that now counts in another way."""
    same_call = then.name == now.name and "lines" in then.hints and then.hints["lines"] == now.hints.get("lines")
    same_round = (then.loops, then.marks.get(LOOP)) == (now.loops, now.marks.get(LOOP))
    return then.family == now.family or (same_call and (same_round or (data_tells and then.data == now.data)))


@dataclass(frozen=True)
class Run:
    id: str
    attempts: list[Attempt] = field(default_factory=list)
    stages: dict[str, Stage] = field(default_factory=dict)
    # By stage: the fit that its checkpoints are of.
    fits: dict[str, Fit] = field(default_factory=dict)
    # How long the latest saves took.
    saves: list[float] = field(default_factory=list)
    # The names of the variables that change between attempts while the fit stays the same.
    drifting: set[str] = field(default_factory=set)
    # The keys of the commands of `once` that have succeeded.
    done: set[str] = field(default_factory=set)

    def after(self, entries: Iterable[r.Record | Attempt]) -> Run:
        """An `Attempt` begins one, and records are the latest one's. Copies once, so that a replay stays linear."""
        parts = list(self.attempts), dict(self.stages), dict(self.fits), list(self.saves)
        run = Run(self.id, *parts, {*self.drifting}, {*self.done})
        fits = dict(self.attempts[-1].fits) if self.attempts else {}
        for entry in entries:
            if isinstance(entry, Attempt):
                run.attempts.append(entry)
                fits = {}
            elif isinstance(entry, r.Relaunch):
                run.attempts[-1] = last = run._add(run.attempts[-1], entry)
                run.attempts.append(Attempt(last.number, last.start, launch=last.launch + 1))
                fits = {}
            elif isinstance(entry, Fit):
                fits[entry.stage], run.attempts[-1] = entry, run.attempts[-1]._replace(fits=fits)
                run._add_fit(entry)
            else:
                run.attempts[-1] = run._add(run.attempts[-1], entry)
        return run

    def _add(self, attempt: Attempt, record: r.Record) -> Attempt:
        if isinstance(record, r.OwnSave) and record.is_beside_a_loop:
            self.stages[record.stage] = self.stage(record.stage).after_save(record, None, len(self.attempts))
            return attempt
        if isinstance(record, (Checkpoint, r.Decision)) and record.save_seconds is not None:
            self.saves[:] = [*self.saves, record.save_seconds][-_RECENT_SAVES:]
            if record.save_seconds > attempt.slowest_save:
                attempt = attempt._replace(slowest_save=record.save_seconds)
        if isinstance(record, Checkpoint) and record.stall_seconds is not None:
            attempt = attempt._replace(write=record.background_seconds)
        if isinstance(record, (Checkpoint, r.Request)):
            return self._add_progress(attempt, record)
        if isinstance(record, r.Claim):
            stage, who = self.stage(record.stage), record.identity
            owner, rivals = (
                (stage.owner, stage.rivals | {who}) if type(record) is r.Rival else (who, stage.rivals - {who})
            )
            self.stages[record.stage] = stage._replace(owner=owner, rivals=rivals)
        if isinstance(record, r.Batch) and (newest := self.newest(record.stage)):
            stage, known = self.stage(record.stage), dataclasses.replace(newest, next_batch=record.next_batch)
            self.stages[record.stage] = stage._replace(
                checkpoints={**stage.checkpoints, known.path: known}, newest=known
            )
            return attempt._replace(checkpoint=known) if attempt.checkpoint is newest else attempt
        if isinstance(record, r.Best):
            self.stages[record.stage] = self.stage(record.stage)._replace(best=record.path)
        if isinstance(record, r.Done):
            self.stages[record.stage] = self.stage(record.stage)._replace(
                cut_off_in=0, ran_to_its_end=record.ran_to_its_end
            )
        if isinstance(record, r.Rewind):
            self.stages[record.stage] = self.stage(record.stage).after_rewind(record)
        if isinstance(record, r.Once):
            self.done.add(record.key)
            return attempt._replace(progressed=True)
        if isinstance(record, r.Unsaved):
            return attempt._replace(save_error=record.why)
        if isinstance(record, r.Training):
            stage, now = self.stage(record.stage), len(self.attempts)
            cut_off_in = now if record.end_is_noted else 0
            self.stages[record.stage] = stage._replace(
                begun_in=stage.begun_in or now, cut_off_in=cut_off_in, ran_to_its_end=False
            )
            return attempt._replace(training={**attempt.training, record.stage: record})
        if isinstance(record, r.Stop):
            return attempt._replace(stop=record, maybe_grace=attempt.maybe_grace or record.maybe_grace)
        if isinstance(record, r.Successor):
            return attempt._replace(follow_up=record.follow_up, was_resumed=attempt.end is not None)
        if isinstance(record, r.End):
            return attempt._replace(end=record, was_resumed=False)
        if isinstance(record, r.Failure):
            return attempt._replace(failures=(record,))
        if isinstance(record, r.Decision):
            if record.cut_off is not None:
                self.stages[record.cut_off] = self.stage(record.cut_off)._replace(cut_off_in=len(self.attempts))
            return attempt._replace(decision=record)
        if isinstance(record, (r.Start, r.Client)):
            return attempt._replace(**{type(record).__name__.lower(): record})  # type: ignore[arg-type]
        return attempt

    def _add_fit(self, fit: Fit) -> None:
        stage = self.stage(fit.stage)
        self.drifting.update(fit.drifts)
        self.stages[fit.stage] = stage._replace(began_at=stage.began_at or fit.time)
        # The fingerprint stays that of the checkpoint until this fit has saved, which a finished one never will.
        if stage.newest is None or (stage.newest.final and fit.stage in self.fits):
            self._stands_for_its_stage(fit)

    def _stands_for_its_stage(self, fit: Fit) -> None:
        self.fits[fit.stage] = fit
        self.stages[fit.stage] = self.stage(fit.stage)._replace(fit_in=len(self.attempts))

    def _add_progress(self, attempt: Attempt, record: Checkpoint | r.Request) -> Attempt:
        name, saved = record.stage, record if isinstance(record, Checkpoint) else None
        stage, fit = self.stage(name), attempt.fits.get(name)
        ended = bool(saved and saved.final) and not self.is_finished(name)
        advanced = saved is not None if record.step is None else record.step > (stage.step or 0)
        if isinstance(record, r.OwnSave):
            advanced = not any(map(record.repeats, self.own_saves))
        # Work that starts over in every attempt would otherwise be requeued to the cap.
        counts = fit.counts if fit else Progress.END if saved and saved.note == AFRESH else Progress.STEPS
        progressed = (ended and counts is not Progress.NOTHING) or (advanced and counts is Progress.STEPS)
        step = stage.step if record.step is None else record.step
        if saved is None:
            self.stages[name], attempt = stage._replace(step=step), attempt._replace(has_asked=True)
        else:
            self.stages[name] = stage.after_save(saved, step, len(self.attempts))
            if attempt.save_error:
                attempt = attempt._replace(save_error="")
            if fit:
                self._stands_for_its_stage(fit)
        return attempt._replace(checkpoint=saved or attempt.checkpoint, progressed=attempt.progressed or progressed)

    @property
    def last(self) -> Attempt:
        return self.attempts[-1] if self.attempts else Attempt(0)

    @property
    def next_number(self) -> int:
        return self.last.number + 1

    @property
    def began(self) -> str:
        """The client signs its folders with this, which tells two runs of one name apart."""
        return self.attempts[0].start.time if self.attempts and self.attempts[0].start else ""

    @property
    def last_job(self) -> str:
        """The one that has the run, or will next."""
        return next((one.follow_up or one.job for one in reversed(self.attempts) if one.follow_up or one.job), "")

    @property
    def jobs(self) -> set[str]:
        return {job for attempt in self.attempts for job in (attempt.job, attempt.follow_up) if job}

    @property
    def own_saves(self) -> list[r.OwnSave]:
        """Oldest first."""
        return [one for one in self.stage(r.OWN_STAGE).checkpoints.values() if isinstance(one, r.OwnSave)]

    @property
    def has_steps(self) -> bool:
        return any(stage.step is not None for stage in self.stages.values())

    def whole_attempts(self) -> list[Attempt]:
        whole: list[Attempt] = []
        for one in self.attempts:
            if one.launch > 1:
                before = whole.pop()
                one = one._replace(
                    client=before.client or one.client,
                    training={**before.training, **one.training, **before.training},
                    checkpoint=one.checkpoint or before.checkpoint,
                    progressed=before.progressed or one.progressed,
                    failures=before.failures + one.failures,
                )
            whole.append(one)
        return whole

    def since_restart(self, past_holds: bool = False) -> list[Attempt]:
        """The launches since the user last took the run up."""
        ends = ((at, one.end) for at, one in enumerate(self.attempts[:-1], 1) if one.end and one.end.final)
        return self.attempts[max((at for at, end in ends if not (past_holds and end.held)), default=0) :]

    def stage(self, name: str) -> Stage:
        return self.stages.get(name) or Stage()

    def newest(self, stage: str) -> Checkpoint | None:
        return self.stage(stage).newest

    def is_finished(self, stage: str) -> bool:
        return bool((newest := self.newest(stage)) and newest.final)

    def finished_since(self, stage: str) -> bool:
        """Whether the run has finished since the stage's newest checkpoint."""
        saved_in = self.stage(stage).saved_in
        return bool(saved_in) and any(one.outcome is Outcome.FINISHED for one in self.attempts[saved_in - 1 :])

    def last_checkpoint(self) -> Checkpoint | None:
        """The newest of the stage that saved last. Once an evaluation has finished, the model is what matters."""
        saved = (self.newest(attempt.checkpoint.stage) for attempt in reversed(self.attempts) if attempt.checkpoint)
        last = next(filter(None, saved), None)
        if not (last and last.final and is_an_evaluation(last.stage)):
            return last
        models = (one.newest for name, one in self.stages.items() if one.newest and not is_an_evaluation(name))
        return max(models, key=lambda one: one.time, default=last)

    def trouble(self) -> str:
        """What its owner must know of the saves, if anything."""
        last = self.last_checkpoint()
        if error := self.save_error():
            return f"its saves fail: {error}"
        if last is None or not last.diverged:
            return ""
        sound = self.stage(last.stage).sound
        kept = f"the last sound checkpoint is {sound.path}" if sound else "no checkpoint is sound"
        return f"its weights are not finite{f' at step {last.step}' * (last.step is not None)}; {kept}"

    def save_error(self) -> str:
        """Why the latest save has failed, unless the user has taken the run up since."""
        tried = (one for one in reversed(self.since_restart()) if one.save_error or one.checkpoint)
        return next((one.save_error for one in tried), "")

    def closed_by(self, job: Job, site: Site) -> Attempt | None:
        """The attempt after which this job, which Slurm has started again, has no part in the run."""
        own = next((attempt for attempt in reversed(self.attempts) if attempt.job == job.target), None)
        if own is None or own.follow_up not in ("", job.target) or own is not self.attempts[-1]:
            return own
        if not (own.start and own.end and own.end.final) or own.end.held or own.was_resumed:
            return None
        expected = self.restarts_unasked(job, site) + bool(own.stop and own.stop.reason == Cause.REQUEUED.value)
        at_once = job.queued_at < r.seconds(own.end.time) + _CLEANUP_SECONDS
        unasked = at_once and job.restarts <= own.start.restarts + expected
        return own if unasked or own.outcome in _CLOSING else None

    def restarts_unasked(self, job: Job, site: Site) -> bool:
        """Whether Slurm starts the job once more after the last attempt, as newer versions do after a grace time."""
        own = [one for one in self.since_restart(past_holds=True) if one.job == job.target]
        # A grace time may begin after the agent's last look, and then only the job's record tells. So a user's first
        # `scontrol requeue` soon after a preemption may be taken for Slurm's own restart; a second one works.
        struck = [one for one in own if one.start and r.seconds(one.start.time) <= (job.preempted_at or 0)]
        unseen = struck and not (struck[-1].stop and struck[-1].stop.reason == Cause.REQUEUED.value)
        return bool(unseen or any(one.maybe_grace for one in own)) and job.requeueable and site.restarts_after_grace

    def left_waiting(self) -> list[str]:
        """The stages that an earlier attempt cut off, unless the run has finished since."""
        ends = [at for at, attempt in enumerate(self.attempts, 1) if attempt.outcome is Outcome.FINISHED]
        since = max(ends, default=0)
        cut_off = (name for name, stage in self.stages.items() if since < stage.cut_off_in < len(self.attempts))
        return [name for name in cut_off if not self.is_finished(name)]

    def is_superseded(self, name: str, begun: Iterable[str]) -> bool:
        """Whether later work stands in for a stage that was cut off. Work that merely comes after it does not.

        `begun` are the stages of this launch.
        """
        cut_off_in, fit = self.stage(name).cut_off_in, self.fits.get(name)
        if is_an_evaluation(name):
            # With other weights or data it has another name, and a short one leaves no record.
            others = filter(is_an_evaluation, (*self.stages, *begun))
            return any(not 0 < self.stage(other).begun_in <= cut_off_in for other in others)
        later = [
            other for other, one in self.stages.items() if one.begun_in > cut_off_in and not is_an_evaluation(other)
        ]
        # A search may drop a trial, and a user who has submitted the run again may have changed it.
        is_trial = "trial" in name.lower() or bool(fit and "trial" in fit.hints)
        if is_trial or any(one.end and one.end.final for one in self.attempts[cut_off_in - 1 : -1]):
            return bool(later)
        if fit is None:
            return False
        data_tells = any(other.data != fit.data for other in self.fits.values())
        return any(_does_again(fit, self.fits[other], data_tells) for other in later if other in self.fits)

    def earlier_counts(self) -> tuple[int, int]:
        """Requeues, and stalled attempts in a row, before this attempt. A restart by the user resets both."""
        requeues = stalled = 0
        progressed = False
        for attempt in reversed(self.whole_attempts()[:-1]):
            if attempt.end and attempt.end.final:
                break
            requeues += 1
            progressed |= attempt.progressed
            stalled += not progressed and bool(attempt.decision and attempt.decision.stalled)
        return requeues, stalled
