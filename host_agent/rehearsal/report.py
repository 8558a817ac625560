"""What a rehearsal's ledger shows, and what it leaves open."""

from __future__ import annotations

from typing import NamedTuple

from host_agent import log
from host_agent.commands import history
from host_agent.commands.tables import Row
from host_agent.core import own_saves
from host_agent.core.records import Outcome, OwnSave, seconds
from host_agent.core.run import Attempt, Run
from host_agent.settings import format_duration

_SAME = "whether the weights, the order of the data and the random numbers are those of an undisturbed run"
_COMPARE = f"{_SAME} (--compare does that for a Trainer or a Resumable loop)"
_THE_CLUSTER = "Slurm, other nodes, and a crash"


class Verdict(NamedTuple):
    checked: str
    unchecked: str


COMPARED = Verdict(
    "it saved and resumed, and the compared steps agree with those of an undisturbed run",
    f"later steps; {_THE_CLUSTER}",
)


def of(run: Run, count: int, compares: bool) -> Verdict | None:
    """Of the last `count` attempts. None where the command has not saved and resumed."""
    first, *later = history.attempts(run)[-count:]
    began, *resumed = run.whole_attempts()[-count:]
    if began.outcome is Outcome.NOT_STARTED:
        return None
    if not later:
        if run.last.outcome is Outcome.FINISHED and (run.last.client or run.own_saves):
            log.say("the command finished before it was stopped; lower --stop-after, or train for longer")
        return None
    if isinstance(began.checkpoint, OwnSave):
        return _of_own_saves(run, began.checkpoint, resumed[0])
    if first["checkpoint"] is None:
        log.say("the command was restarted, but recorded no checkpoint; whether it resumed, only its own output shows")
        if first["stopped_by"] is None or began.client:
            return None
        return Verdict("it stopped, and was started again", f"whether it saved and resumed; {_THE_CLUSTER}")
    return _of_a_loop(first, later[0], began, resumed[0], compares)


def _of_a_loop(first: Row, second: Row, began: Attempt, restarted: Attempt, compares: bool) -> Verdict | None:
    took = "" if first["save_seconds"] is None else f" in {format_duration(first['save_seconds'])}"
    log.say(f"saved at step {first['last_step']}{took}: {first['checkpoint']}")
    # The restart may first have loaded fits that had finished.
    of_the_stage = restarted.training.get(began.checkpoint.stage) if began.checkpoint else None
    resumed = of_the_stage.step if of_the_stage else None if compares else second["first_step"]
    unchecked = f"{_COMPARE}; {_THE_CLUSTER}"
    if resumed is None:
        # A start that is compared may be over before it has reported, and the comparison names its steps.
        if not compares:
            log.say("restarted; the command does not report the step at which it resumed")
        return Verdict("it saved, and was started again", f"the step at which it resumed; {unchecked}")
    log.say(f"resumed at step {resumed}, {format_duration(first['lost_seconds'])} after the last step")
    if first["last_step"] is None:
        return Verdict("it saved, and trained again", f"whether it resumed at the step of its save; {unchecked}")
    return Verdict("it saved, and resumed at that step", unchecked) if first["last_step"] == resumed else None


def _of_own_saves(run: Run, saved: OwnSave, restarted: Attempt) -> Verdict | None:
    log.say(f"the program saved {saved.path}, and was started again with that in $REQUEUE_BRIDGE_CHECKPOINT")
    restart = seconds(restarted.start.time) if restarted.start else 0.0
    before = [one for one in run.own_saves if seconds(one.time) < restart]
    after = run.own_saves[len(before) :]
    if after and (sign := own_saves.starts_over(before, after[0])):
        log.say(f"it has started over: {sign}; have it load $REQUEUE_BRIDGE_CHECKPOINT")
        return None
    return Verdict(
        "its saves match --checkpoints, and it was stopped after a whole one and started again"
        + ", and saved anew" * bool(after),
        f"whether it loaded that checkpoint, which only its own output shows; {_SAME}; {_THE_CLUSTER}",
    )
