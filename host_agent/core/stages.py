"""Which loop owns each stage. Getting this wrong would load one model's weights into another.

Within an attempt a loop is known by its claim, and from one attempt to the next by its identity. A fit() brings a
fingerprint, and is known by that.
"""

from __future__ import annotations

import dataclasses

from bridge_client._protocol.fingerprints import digest, kind_of
from bridge_client.v1 import bridge_pb2 as pb
from host_agent.core import records
from host_agent.core.fits import Matcher
from host_agent.core.state import Turn

MAX_STAGES = 1000
MAX_FITS = 100_000
# Leaves room for the number and the kind that are added to it.
_NAME_BYTES = 60


def admit(turn: Turn, request: pb.GetStatusRequest, status: pb.Status) -> bool:
    """Whether the caller may use its stage. If not, `status` says why."""
    if not (request.HasField("fit") and request.claim):
        return _admit_loop(turn, request, status)
    # The call may be repeated, and so may the fit, by the ranks that torchrun restarts.
    key = request.claim, digest(sorted(request.fit.marks.items()), sorted(request.fit.data.items()))
    if key not in turn.state.launch.loops.matches:
        if (match := _admit_fit(turn, request, status)) is None:
            return False
        turn.change_loops(matches={**turn.state.launch.loops.matches, key: match})
    run, loops = turn.state.run, turn.state.launch.loops
    status.match.CopyFrom(loops.matches[key])
    status.match.saved_stages = sum(bool(stage.checkpoints) for stage in run.stages.values())
    status.match.final_bytes = sum(stage.final_size for stage in run.stages.values())
    # One that was cut off must be heard from even without a checkpoint, or the run would count as unfinished.
    waiting = set(run.left_waiting())
    status.match.awaited.extend(
        {
            fit.kin
            for name, fit in run.fits.items()
            if name not in loops.claims and (run.newest(name) or name in waiting)
        }
    )
    return not status.match.refusal


def _admit_fit(turn: Turn, request: pb.GetStatusRequest, status: pb.Status) -> pb.Match | None:
    run, name, given = turn.state.run, request.stage, request.fit
    marks, data, hints = dict(given.marks), dict(given.data), dict(given.hints)
    fit = records.Fit(turn.time, name, marks, data, hints, kind_of(name, marks), given.samples)
    matcher = Matcher(turn.state)
    verdict = matcher.verdict(fit, given.begun)
    turn.change_loops(said=frozenset(matcher.said))
    match = pb.Match(remarks=verdict.remarks, refusal=verdict.refusal, changes=verdict.changes)
    if verdict.refusal:
        return match
    stage, taken = verdict.stage, name in turn.state.launch.loops.claims or name in run.fits
    if stage is None and run.newest(name) and not taken:
        match.unmarked = not given.begun and _admit_loop(turn, request, status)
        if status.stage_in_doubt:
            return None
        status.stage_taken, stage = False, name if match.unmarked else None
    if stage is None and len(run.fits) >= MAX_FITS:
        status.stage_taken = True
        return None
    if stage is None:
        prefix = name.encode()[:_NAME_BYTES].decode(errors="ignore") or "fit"
        # With the kind in it, a number that a lost ledger hands out again does not lead to another fit's folder.
        stage = f"{prefix}-{len(run.fits) + 1}-{fit.kin[:6]}" if taken or run.newest(name) else name
    if stage == name and not match.unmarked:
        # For a loop without a fingerprint that asks for this stage in a later attempt.
        turn.write(records.Claim(turn.time, stage, request.identity))
    turn.change_loops(claims={**turn.state.launch.loops.claims, stage: request.claim})
    family = stage if verdict.family is None else verdict.family
    turn.write(dataclasses.replace(fit, stage=stage, family=family, counts=verdict.counts, twins=verdict.twins))
    run = turn.state.run
    before = next((one.checkpoint for one in reversed(run.attempts[:-1]) if one.checkpoint), None)
    match.stage, match.run_had_finished, match.repeats_start = stage, run.finished_since(stage), verdict.repeats_start
    match.left_behind = len(run.fits) > 1 and (run.is_finished(stage) or not before or before.stage != stage)
    return match


def _admit_loop(turn: Turn, request: pb.GetStatusRequest, status: pb.Status) -> bool:
    name, claim, identity, loops = request.stage, request.claim, request.identity, turn.state.launch.loops
    if not claim or loops.claims.get(name) == claim:
        return True
    stage = turn.state.run.stage(name)
    if name not in loops.claims and len(loops.claims) < MAX_STAGES:
        # Where loops have vied for the stage, coming first proves nothing.
        if stage.checkpoints and stage.rivals and (identity == stage.owner) == (identity in stage.rivals):
            status.stage_in_doubt = True
            return False
        if not (stage.checkpoints and identity in stage.rivals):
            turn.change_loops(claims={**loops.claims, name: claim})
            status.other_command = bool(stage.checkpoints) and stage.owner not in (None, identity)
            turn.write(records.Claim(turn.time, name, identity))
            return True
    # The same command, run again after the owner has ended, will come second again.
    vies = name in loops.claims and (identity != stage.owner or loops.claims[name] in loops.open)
    if vies and identity not in stage.rivals and len(stage.rivals) < MAX_STAGES:
        turn.write(records.Rival(turn.time, name, identity))
    status.stage_taken = True
    return False
