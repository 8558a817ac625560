"""Which loop owns each stage. Getting this wrong would load one model's weights into another.

Within an attempt a loop is known by its claim, and from one attempt to the next by its fingerprint. A client that
brings none, as those of earlier releases did, is known by its identity.
"""

from __future__ import annotations

import dataclasses

from bridge_client._protocol.fingerprints import digest, is_an_evaluation, kind_of
from bridge_client._protocol.match import Match
from host_agent.core import records
from host_agent.core.calls import Access, Hello, Poll
from host_agent.core.fits import Matcher, Verdict
from host_agent.core.run import Run
from host_agent.core.state import State, Turn

MAX_STAGES = 1000
MAX_FITS = 100_000
# Leaves room for the number and the kind that are added to it.
_NAME_BYTES = 60


def owns(state: State, stage: str, claim: str) -> bool:
    """A caller without a claim, such as a shell script, may use any stage."""
    return not claim or state.launch.claims.by_stage.get(stage) == claim


def admit(turn: Turn, call: Poll) -> tuple[Access, Match | None]:
    if isinstance(call, Hello) and call.claim and is_an_evaluation(call.stage):
        return _admit_evaluation(turn, call)
    if not (isinstance(call, Hello) and call.fit and call.claim):
        return _admit_loop(turn, call), None
    # The call may be repeated.
    key = (
        call.claim,
        digest(sorted(item for part in vars(call.fit).values() if type(part) is dict for item in part.items())),
    )
    access, match = Access.GRANTED, turn.state.launch.claims.matches.get(key)
    if match is None:
        access, match = _admit_fit(turn, call, dataclasses.replace(call.fit, time=turn.time))
        if match is None:
            return access, None
        turn.change_claims(matches={**turn.state.launch.claims.matches, key: match})
    return access, _with_the_search(turn.state, match)


def _admit_evaluation(turn: Turn, call: Hello) -> tuple[Access, Match]:
    """Its client knows what it is. Of those that nothing tells apart, each has the stage of its place in the launch."""
    taken = turn.state.launch.claims.by_stage
    names = (call.stage + f"-{number}" * (number > 1) for number in range(1, len(taken) + 2))
    stage = next(name for name in names if taken.get(name, call.claim) == call.claim)
    turn.change_claims(by_stage={**taken, stage: call.claim})
    return Access.GRANTED, _with_the_search(turn.state, Match(stage))


def _with_the_search(state: State, match: Match) -> Match:
    run, taken = state.run, state.launch.claims.by_stage
    # One that was cut off must be heard from even without a checkpoint, or the run would count as unfinished.
    waiting = set(run.left_waiting())
    free = (fit for name, fit in run.fits.items() if name not in taken and (run.newest(name) or name in waiting))
    awaited = {fit.kin if fit.command else kind_of(fit.name, fit.marks) for fit in free}
    return match._replace(
        saved_stages=sum(bool(one.checkpoints) for name, one in run.stages.items() if not is_an_evaluation(name)),
        final_bytes=sum(stage.final_size for stage in run.stages.values()),
        awaited=sorted(awaited),
    )


def _admit_fit(turn: Turn, call: Hello, fit: records.Fit) -> tuple[Access, Match | None]:
    run, name, access = turn.state.run, call.stage, Access.GRANTED
    matcher = Matcher(turn.state, call.claim, fit, call.in_format_2)
    verdict = Verdict() if call.has_begun else matcher.verdict()
    turn.change_claims(said=frozenset(matcher.said))
    match = Match(remarks=verdict.remarks, refusal=verdict.refusal, changes=verdict.changes)
    if verdict.refusal:
        return access, match
    stage, taken = verdict.stage, name in turn.state.launch.claims.by_stage or name in run.fits
    # The ledger has checkpoints under this name, but no fingerprint for them.
    if stage is None and run.newest(name) and not (taken or call.has_begun or _is_another_commands_result(run, call)):
        if (as_a_loop := _admit_loop(turn, call)) is Access.IN_DOUBT:
            return as_a_loop, None
        if as_a_loop is not Access.TAKEN:
            access, stage, match = as_a_loop, name, match._replace(unmarked=True)
    if stage is None and len(run.fits) >= MAX_FITS:
        return Access.TAKEN, None
    if stage is None:
        prefix = name.encode()[:_NAME_BYTES].decode(errors="ignore") or "fit"
        # With the kind in it, a number that a lost ledger hands out again does not lead to another fit's folder.
        stage = f"{prefix}-{len(run.fits) + 1}-{fit.kin[:6]}" if taken or run.newest(name) else name
    if stage == name and not match.unmarked:
        # For a loop without a fingerprint that asks for this stage in a later attempt.
        turn.write(records.Claim(turn.time, stage, call.identity))
    turn.change_claims(by_stage={**turn.state.launch.claims.by_stage, stage: call.claim})
    then_draws = _draws_after(run, stage)
    family = stage if verdict.family is None else verdict.family
    fit = dataclasses.replace(fit, stage=stage, family=family, counts=verdict.counts, twins=verdict.twins)
    hints = {**fit.hints, **verdict.hints}
    turn.write(dataclasses.replace(fit, hints=hints, drifts=verdict.drifts, then_draws=then_draws))
    if verdict.rewind:
        turn.write(records.Rewind(turn.time, stage, verdict.rewind))
    run = turn.state.run
    before = next((one.checkpoint for one in reversed(run.attempts[:-1]) if one.checkpoint), None)
    left_behind = len(run.fits) > 1 and (run.is_finished(stage) or not before or before.stage != stage)
    match = match._replace(stage=stage, left_behind=left_behind, repeats_start=verdict.repeats_start)
    return access, match._replace(run_had_finished=run.finished_since(stage), then_draws=then_draws)


def _draws_after(run: Run, name: str) -> str:
    """What comes after a finished fit may resume by itself, and needs new numbers; unless a loop has saved since."""
    if (final := run.newest(name)) is None or not final.final:
        return ""
    later = (one.first_saved for one in run.stages.values() if one.first_saved and one.first_saved[0] > final.time)
    if (first := min(later, default=None)) is None:
        return f"{name} {len(run.attempts)}"
    then = run.attempts[first[1] - 1].fits.get(name)
    return then.then_draws if then else ""


def _is_another_commands_result(run: Run, call: Hello) -> bool:
    """In a run that has finished, another command line extends it."""
    is_another = run.stage(call.stage).owner not in (None, call.identity)
    return is_another and run.is_finished(call.stage) and not run.finished_since(call.stage)


def _admit_loop(turn: Turn, call: Poll) -> Access:
    name, identity, taken = call.stage, call.identity, turn.state.launch.claims.by_stage
    if owns(turn.state, name, call.claim):
        return Access.GRANTED
    stage = turn.state.run.stage(name)
    if name not in taken and len(taken) < MAX_STAGES:
        # Where loops have vied for the stage, coming first proves nothing.
        if stage.checkpoints and stage.rivals and (identity == stage.owner) == (identity in stage.rivals):
            return Access.IN_DOUBT
        if not (stage.checkpoints and identity in stage.rivals):
            turn.change_claims(by_stage={**taken, name: call.claim})
            turn.write(records.Claim(turn.time, name, identity))
            return Access.OTHER_COMMAND if stage.checkpoints and stage.owner not in (None, identity) else Access.GRANTED
    # The same command, run again after the owner has ended, will come second again.
    vies = name in taken and (identity != stage.owner or taken[name] in turn.state.launch.loops.open)
    if vies and identity not in stage.rivals and len(stage.rivals) < MAX_STAGES:
        turn.write(records.Rival(turn.time, name, identity))
    return Access.TAKEN
