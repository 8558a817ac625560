"""`bridge-agent save`, `stop` and `resume`. Each returns its line for standard output."""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections.abc import Iterator

from host_agent import log
from host_agent.commands import goodput
from host_agent.commands.runs import Life, Runs, Seen
from host_agent.core import policy, records
from host_agent.core.records import Outcome
from host_agent.errors import REFUSED, AgentError
from host_agent.ledger import identity, jsonl, places
from host_agent.scheduler import Refused, SchedulerError, submission
from host_agent.settings import spell

_TICK_SECONDS = 0.2
# Slurm is asked ever more seldom, since it limits each user's rate.
_LEAST_LOOK_SECONDS, _MOST_LOOK_SECONDS = 1.0, 10.0


def save(runs: Runs, wanted: str) -> str:
    seen = runs.one(wanted)
    if seen.life is Life.RUNNING:
        _require_a_listener(seen)
        if seen.job and seen.job.is_suspended:
            raise AgentError(f"Slurm has suspended job {seen.job.target}; try again when it runs", REFUSED)
        name = seen.desk.order_save()
        log.say("waiting for the loop to save at its next safe point")
        try:
            for now in _watched(runs, seen):
                if (answer := now.desk.answer_to(name)) and answer.problem:
                    raise AgentError(f"no save was made: {answer.problem}", REFUSED)
                if answer:
                    return f"saved: {answer.path}"
                if (seen := now).life is not Life.RUNNING:
                    break
        finally:
            seen.desk.withdraw(name)
    checkpoint = seen.run.last_checkpoint()
    if seen.life is Life.QUEUED and checkpoint:
        return f"the run waits in the queue, so it has nothing new to save; its newest checkpoint is {checkpoint.path}"
    how = "waits in the queue" if seen.life is Life.QUEUED else f"has ended ({seen.ending[0]})"
    raise AgentError(f"run {seen.run.id} {how}, so it cannot save; {_newest(seen)}", REFUSED)


def stop(runs: Runs, wanted: str) -> str:
    seen = runs.one(wanted)
    if seen.life is Life.ENDED:
        return f"run {seen.run.id} had already ended ({seen.ending[0]}); {_newest(seen)}"
    if seen.life is Life.RUNNING:
        _require_a_listener(seen)
        log.say("waiting for the loop to save, and for the job to end; Ctrl-C ends only this wait")
    if seen.job and seen.job.is_suspended:
        log.say(
            f"Slurm has suspended the job, so that waits until it runs; `scancel {seen.job.target}` ends it unsaved"
        )
    lost_before = _lost(seen)
    ordered: set[str] = set()
    for now in _watched(runs, seen):
        if (seen := now).life is Life.ENDED:
            break
        # The order first: should the job start before Slurm has cancelled it, its agent ends it.
        for job in {seen.last.job, seen.run.last_job} - ordered:
            seen.desk.order_stop(job)
            ordered.add(job)
        if runs.slurm and seen.job and seen.job.state == "PENDING":
            with contextlib.suppress(SchedulerError):
                runs.slurm.cancel_pending(seen.job.target)
    if seen.last.outcome is Outcome.FINISHED:
        return f"run {seen.run.id} has finished meanwhile; {_newest(seen)}"
    if seen.last.was_resumed or not (seen.last.end and seen.last.end.final):
        _note(seen, records.End(records.time_of(time.time()), **vars(policy.STOPPED), final=True))
    outlook = f"`bridge-agent resume {seen.run.id}` goes on; {_newest(seen)}"
    if (lost := _lost(seen) - lost_before) >= _TICK_SECONDS:
        what = f"it did not save, so {spell(lost)} of training was lost (the job's log says why)"
        raise AgentError(f"run {seen.run.id} is stopped, but {what}; {outlook}", REFUSED)
    return f"run {seen.run.id} is stopped, and {outlook}"


def resume(runs: Runs, wanted: str) -> str:
    place = runs.one(wanted).place
    folder = places.run_folder(*place)
    with open(folder / "resume.lock", "w") as lock:
        # Without locks, the second of two jobs is still turned away when it starts.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        runs.forget_the_queue()
        seen = runs.see(place)
        if seen.life is Life.ENDING:
            seen = next(now for now in _watched(runs, seen) if now.life is not Life.ENDING)
        job = _submit(runs, seen)
    log.say(f"run {place.run_id} goes on; {_newest(seen)}")
    return f"submitted job {job}"


def _submit(runs: Runs, seen: Seen) -> str:
    run, kept = seen.run, seen.desk.submission()
    by_hand = f"submit its script with `REQUEUE_BRIDGE_RUN_ID={run.id} sbatch ...`"
    if seen.life is not Life.ENDED:
        job = seen.job.target if seen.job else run.last_job
        raise AgentError(f"run {run.id} is alive, as job {job}; `bridge-agent status {job}` shows it", REFUSED)
    if seen.last.outcome is Outcome.FINISHED:
        raise AgentError(f"run {run.id} has finished; to train it for longer, raise its limit and {by_hand}", REFUSED)
    if runs.slurm is None or kept is None or kept.problem:
        why = kept.problem if kept else "it was a rehearsal, or its agent did not keep how it was submitted"
        why = why or "there is no sbatch here"
        raise AgentError(f"cannot submit run {run.id} again: {why}. For now, {by_hand}", REFUSED)
    try:
        with contextlib.ExitStack() as on_error:
            where = runs.slurm, places.run_folder(*seen.place), seen.desk.folder / "job.sh"
            on_error.callback(runs.slurm.cancel_pending, job := kept.submit_held(*where))
            if more := submission.amends(kept.record, submission.record(runs.slurm, job)):
                on_error.close()
                on_error.callback(runs.slurm.cancel_pending, job := kept.submit_held(*where, *more))
            submission.require_same(kept.record, submission.record(runs.slurm, job))
            # Before it can start: this is how the job knows that the run is its own.
            _note(seen, records.Successor(records.time_of(time.time()), job))
            identity.announce(seen.place.state_dir, seen.last.start.cluster if seen.last.start else "", job, run.id)
            runs.slurm.release(job)
            on_error.pop_all()
    except Refused as error:
        raise AgentError(f"cannot submit run {run.id} again: {error}. For now, {by_hand}", REFUSED) from None
    except SchedulerError as error:
        raise AgentError(
            f"cannot submit run {run.id} again: {error}; cancel any held job of it, and try again"
        ) from None
    return job


def _lost(seen: Seen) -> float:
    return goodput.of(seen.place.state_dir, seen.run)[goodput.Use.LOST]


def _note(seen: Seen, record: records.Record) -> None:
    jsonl.append(jsonl.attempt_file(places.run_folder(*seen.place), seen.last.number), record)


def _newest(seen: Seen) -> str:
    if (checkpoint := seen.run.last_checkpoint()) is None:
        return "it has no checkpoint"
    step = "" if checkpoint.step is None else f"of step {checkpoint.step}, "
    age = spell(max(0.0, round(time.time() - records.seconds(checkpoint.time))))
    return f"its newest checkpoint, {step}saved {age} ago, is {checkpoint.path}"


def _require_a_listener(seen: Seen) -> None:
    if seen.last.start and not seen.last.start.work_dir and not seen.last.end:
        raise AgentError(
            f"the agent of job {seen.last.job} is of an older release, which takes no orders; "
            f"`scancel --batch --signal=USR1 {seen.last.job}` has it save and come back under the installed one",
            REFUSED,
        )


def _watched(runs: Runs, seen: Seen) -> Iterator[Seen]:
    """For ever, several times a second. A controller that is away ends no wait."""
    began = looked_at = time.monotonic()
    while True:
        yield seen
        time.sleep(_TICK_SECONDS)
        pause = min(max(_LEAST_LOOK_SECONDS, (looked_at - began) / 10), _MOST_LOOK_SECONDS)
        if time.monotonic() >= looked_at + pause:
            runs.forget_the_queue()
            try:
                seen = runs.see(seen.place)
            except SchedulerError as error:
                log.say(f"{error}; still waiting")
            looked_at = time.monotonic()
