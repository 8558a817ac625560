"""`bridge-agent save`, `stop` and `resume`. Each returns its line for standard output."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import time
from collections.abc import Iterator

from host_agent import log
from host_agent.commands import checkpoints, goodput
from host_agent.commands.runs import Life, Runs, RunView
from host_agent.core import policy, records
from host_agent.core.records import Outcome
from host_agent.errors import REFUSED, AgentError
from host_agent.ledger import identity, jsonl, places
from host_agent.scheduler import Refused, SchedulerError, submission
from host_agent.settings import format_duration

_TICK_SECONDS = 0.2
# Slurm is asked ever more seldom, since it limits each user's rate.
_LEAST_LOOK_SECONDS, _MOST_LOOK_SECONDS = 1.0, 10.0


def save(runs: Runs, wanted: str) -> str:
    view = runs.one(wanted)
    if view.life is Life.RUNNING:
        if view.job and view.job.is_suspended:
            raise AgentError(f"Slurm has suspended job {view.job.target}; try again when it runs", REFUSED)
        name = view.control_files.send_save()
        log.say(f"waiting for {_own_save(view) or 'the loop to save at its next safe point'}")
        try:
            for now in _watched(runs, view):
                if (answer := now.control_files.answer_to(name)) and answer.problem:
                    raise AgentError(f"no save was made: {answer.problem}", REFUSED)
                if answer:
                    return f"saved: {answer.path}"
                if (view := now).life is not Life.RUNNING:
                    break
        finally:
            view.control_files.withdraw(name)
    checkpoint = view.run.last_checkpoint()
    if view.life is Life.QUEUED and checkpoint:
        path = view.path_of(checkpoint)
        return f"the run waits in the queue, so it has nothing new to save; its newest checkpoint is {path}"
    how = "waits in the queue" if view.life is Life.QUEUED else f"has ended ({view.outcome[0]})"
    raise AgentError(f"run {view.run.id} {how}, so it cannot save; {_newest(view)}", REFUSED)


def stop(runs: Runs, wanted: str) -> str:
    view = runs.one(wanted)
    if view.life is Life.ENDED:
        return f"run {view.run.id} had already ended ({view.outcome[0]}); {_newest(view)}"
    if view.life is Life.RUNNING:
        log.say(
            f"waiting for {_own_save(view) or 'the loop to save'}, and for the job to end; Ctrl-C ends only this wait"
        )
    if view.job and view.job.is_suspended:
        log.say(
            f"Slurm has suspended the job, so that waits until it runs; `scancel {view.job.target}` ends it unsaved"
        )
    lost_before = _lost(view)
    told: set[str] = set()
    for now in _watched(runs, view):
        if (view := now).life is Life.ENDED:
            break
        # The command first: should the job start before Slurm has cancelled it, its agent ends it.
        for job in {view.last.job, view.run.last_job} - told:
            view.control_files.send_stop(job)
            told.add(job)
        if runs.slurm and view.job and view.job.state == "PENDING":
            with contextlib.suppress(SchedulerError):
                runs.slurm.cancel_pending(view.job.target)
    if view.last.outcome is Outcome.FINISHED:
        return f"run {view.run.id} has finished meanwhile; {_newest(view)}"
    if view.last.was_resumed or not (view.last.end and view.last.end.final):
        _note(view, records.End(records.time_of(time.time()), **vars(policy.STOPPED), final=True))
    outlook = f"`bridge-agent resume {view.run.id}` goes on; {_newest(view)}"
    if (lost := _lost(view) - lost_before) >= _TICK_SECONDS:
        what = f"it did not save, so {format_duration(lost)} of training was lost (the job's log says why)"
        raise AgentError(f"run {view.run.id} is stopped, but {what}; {outlook}", REFUSED)
    return f"run {view.run.id} is stopped, and {outlook}"


def resume(runs: Runs, wanted: str, start: str | None) -> str:
    """`start` names the checkpoint to go back to."""
    place = runs.one(wanted).place
    folder = places.run_folder(*place)
    with open(folder / "resume.lock", "w") as lock:
        # Without locks, the second of two jobs is still turned away when it starts.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        runs.forget_the_queue()
        view = runs.view(place)
        if view.life is Life.ENDING:
            view = next(now for now in _watched(runs, view) if now.life is not Life.ENDING)
        if view.life is not Life.ENDED:
            job = view.job.target if view.job else view.run.last_job
            remedy = f"`bridge-agent stop {job}` ends it first" if start else f"`bridge-agent status {job}` shows it"
            raise AgentError(f"run {place.run_id} is alive, as job {job}; {remedy}", REFUSED)
        if start is not None:
            view = _gone_back(view, start)
        elif view.last.outcome is Outcome.FINISHED and not view.run.trouble():
            raise AgentError(
                f"run {place.run_id} has finished; to train it for longer, raise its limit and {_by_hand(view)}",
                REFUSED,
            )
        job = _submit(runs, view)
    log.say(f"run {place.run_id} goes on; {_newest(view)}")
    return f"submitted job {job}"


def _gone_back(view: RunView, start: str) -> RunView:
    """That holds also where the run must then be submitted by hand."""
    key, chosen = checkpoints.chosen(view.place.state_dir, view.run, start)
    _note(view, records.Rewind(records.time_of(time.time()), chosen.stage, key))
    log.say(f"stage {chosen.stage or 'main'} of run {view.run.id} goes back to {chosen.path}")
    return dataclasses.replace(view, run=jsonl.load(*view.place))


def _by_hand(view: RunView) -> str:
    return f"submit its script with `REQUEUE_BRIDGE_RUN_ID={view.run.id} sbatch ...`"


def _submit(runs: Runs, view: RunView) -> str:
    run, kept, by_hand = view.run, view.control_files.submission(), _by_hand(view)
    if runs.slurm is None or kept is None or kept.problem:
        why = (
            kept.problem
            if kept
            else "it was a rehearsal, it has finished, or its agent did not keep how it was submitted"
        )
        why = why or "there is no sbatch here"
        raise AgentError(f"cannot submit run {run.id} again: {why}. For now, {by_hand}", REFUSED)
    try:
        with contextlib.ExitStack() as on_error:
            where = runs.slurm, places.run_folder(*view.place), view.control_files.folder / "job.sh"
            on_error.callback(runs.slurm.cancel_pending, job := kept.submit_held(*where))
            if more := submission.amends(kept.record, submission.record(runs.slurm, job)):
                on_error.close()
                on_error.callback(runs.slurm.cancel_pending, job := kept.submit_held(*where, *more))
            submission.require_same(kept.record, submission.record(runs.slurm, job))
            # Before it can start: this is how the job knows that the run is its own.
            _note(view, records.Successor(records.time_of(time.time()), job))
            identity.announce(view.place.state_dir, view.last.start.cluster if view.last.start else "", job, run.id)
            runs.slurm.release(job)
            on_error.pop_all()
    except Refused as error:
        raise AgentError(f"cannot submit run {run.id} again: {error}. For now, {by_hand}", REFUSED) from None
    except SchedulerError as error:
        raise AgentError(
            f"cannot submit run {run.id} again: {error}; cancel any held job of it, and try again"
        ) from None
    return job


def _own_save(view: RunView) -> str:
    if not isinstance(last := view.run.last_checkpoint(), records.OwnSave):
        return ""
    return "the program's next save" + f" (they are {format_duration(last.interval or 0)} apart)" * bool(last.interval)


def _lost(view: RunView) -> float:
    return goodput.of(view.place.state_dir, view.run)[goodput.Use.LOST]


def _note(view: RunView, record: records.Record) -> None:
    jsonl.append(jsonl.attempt_file(places.run_folder(*view.place), view.last.number), record)


def _newest(view: RunView) -> str:
    if (checkpoint := view.run.last_checkpoint()) is None:
        return "it has no checkpoint"
    step = "" if checkpoint.step is None else f"of step {checkpoint.step}, "
    age = format_duration(max(0.0, round(time.time() - checkpoint.taken_at)))
    return f"its newest checkpoint, {step}saved {age} ago, is {view.path_of(checkpoint)}"


def _watched(runs: Runs, view: RunView) -> Iterator[RunView]:
    """For ever, several times a second. A controller that is away ends no wait."""
    began = looked_at = time.monotonic()
    while True:
        yield view
        time.sleep(_TICK_SECONDS)
        pause = min(max(_LEAST_LOOK_SECONDS, (looked_at - began) / 10), _MOST_LOOK_SECONDS)
        if time.monotonic() >= looked_at + pause:
            runs.forget_the_queue()
            try:
                view = runs.view(view.place)
            except SchedulerError as error:
                log.say(f"{error}; still waiting")
            looked_at = time.monotonic()
