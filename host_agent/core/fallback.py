"""When a stage goes on from another checkpoint than its newest: that has diverged, or no launch gets going from it."""

from __future__ import annotations

import math

from host_agent.core import alerts, records
from host_agent.core.records import Checkpoint, Failure, Fault
from host_agent.core.run import Run
from host_agent.core.state import Turn
from host_agent.settings import format_duration

# The third try at one step is the last, so that one is from the checkpoint before.
FAILED_STARTS = 2
_DIVERGED = "its weights are no longer finite"


def diverged(turn: Turn, name: str) -> None:
    """The first checkpoint since a sound one has been recorded as diverged."""
    state, run = turn.state, turn.state.run
    is_own, recovers = _is_the_scripts_own(run, name), state.setup.settings.recover
    if not is_own:
        outlook = "going back" if recovers else "training goes on; the next attempt goes back, and --recover would now"
    elif run.stage(name).diverged_at is None:
        outlook = "training goes on, as it would alone"
    else:
        outlook = "that has happened at this place before, so it is the script's own, and training goes on"
    turn.say(f"warning: {run.trouble()}; {outlook}")
    alerts.send(turn, alerts.Kind.DIVERGED, f"{run.trouble()}; {outlook}")
    if is_own or not recovers or state.cause:
        return
    step, sound = run.stage(name).step, run.stage(name).sound
    _go_back(turn, name)
    lost = turn.now - max(state.launch.began_at, sound.taken_at if sound else 0.0)
    turn.say(f"that loses up to {format_duration(lost)} of training; a shorter --save-every would notice it sooner")
    turn.change_saves(unsaved_since=math.inf)
    turn.change_launch(failure=Failure("", Fault.EXCEPTION, _DIVERGED, step=step))


def loop_begins(turn: Turn, name: str) -> None:
    run, stage = turn.state.run, turn.state.run.stage(name)
    if stage.newest and stage.newest.diverged:
        # A user who has taken the run up again may have mended the script.
        is_new_try = stage.sound is not None and stage.saved_in <= launches_before_restart(run)
        if is_new_try or not _is_the_scripts_own(run, name):
            whither = stage.sound.path if stage.sound else "the start"
            turn.say(f"the weights in {stage.newest.path} are not finite, so training goes back to {whither}")
            _go_back(turn, name)
    elif stage.newest and (tried := offered(run, name)[0]) is not stage.newest:
        turn.say(f"warning: no launch gets past its first step from {stage.newest.path}; trying {tried.path}")


def offered(run: Run, name: str) -> list[Checkpoint]:
    """Newest first. One that launches fail from is only passed over: the fault may prove to be the script's."""
    stage = run.stage(name)
    known = [*stage.checkpoints.values()][::-1]
    if not known[1:] or known[0].final:
        return known
    since = max(stage.saved_in - 1, launches_before_restart(run))
    failed = [
        failure
        for number, launch in enumerate(run.attempts[since:-1], since + 1)
        for failure in launch.failures
        if name in launch.fits and failure.stage == name and failure.fault is not Fault.EXIT
        if (number > stage.saved_in if failure.step is None else failure.step == known[0].step)
    ]
    return known[len(failed) >= FAILED_STARTS :]


def launches_before_restart(run: Run) -> int:
    return len(run.attempts) - len(run.since_restart())


def _is_the_scripts_own(run: Run, name: str) -> bool:
    """Whether going back would only lead to the same again. It did before, between that checkpoint and this."""
    stage, fit = run.stage(name), run.fits.get(name)
    if (sound := stage.sound) is None:
        # Many trials of a search may diverge before they have saved, and each would cost a launch.
        return bool(fit and "trial" in fit.hints) or any(one.diverged_at is not None for one in run.stages.values())
    return stage.diverged_at is not None and (sound.step is None or sound.step < stage.diverged_at)


def _go_back(turn: Turn, name: str) -> None:
    stage = turn.state.run.stage(name)
    known, sound = [*stage.checkpoints.values()], stage.sound
    first = known[known.index(sound) + 1 if sound else 0]
    turn.write(records.Rewind(turn.time, name, sound.path if sound else "", first.step or 0))
