"""Which loop owns each stage. Getting this wrong would load one model's weights into another."""

from __future__ import annotations

from collections.abc import Collection
from typing import Callable

from bridge_client.claims import digest, kind_of
from bridge_client.wire import pb
from host_agent import fits
from host_agent.ledger import Record
from host_agent.run import Run

MAX_STAGES = 1000
MAX_FITS = 100_000
# Leaves room for what `_new_stage` adds.
_NAME_BYTES = 60


class Stages:
    """Within an attempt a loop is known by its claim, and from one attempt to the next by its identity.

    A fit() brings marks, and is known by those.
    """

    def __init__(self, run: Run, write: Callable[..., None], on_change: str) -> None:
        self._run = run
        self._write = write
        self._claims: dict[str, str] = {}
        self._judge = fits.Judge(run, self._claims, on_change)
        self._matches: dict[tuple[str, str], pb.Match] = {}
        self._last_before = run.last_checkpoint()

    def admit(self, request: pb.GetStatusRequest, status: pb.Status, open_loops: Collection[str]) -> bool:
        """Whether the caller may use its stage. If not, `status` says why."""
        if not (request.HasField("fit") and request.claim):
            return self._admit_loop(request, status, open_loops)
        fit = {"name": request.stage, **{name: dict(getattr(request.fit, name)) for name in ("marks", "data", "hints")}}
        # The call may be repeated, and so may the fit, by the ranks that torchrun restarts.
        key = request.claim, digest(sorted(request.fit.marks.items()), sorted(request.fit.data.items()))
        if key not in self._matches:
            if (match := self._admit_fit(fit, request, status, open_loops)) is None:
                return False
            self._matches[key] = match
        status.match.CopyFrom(self._matches[key])
        status.match.saved_stages = self._run.saved_stages()
        status.match.final_bytes = sum(self._run.final_sizes.values())
        waiting = (known for stage, known in self._run.fits.items() if stage not in self._claims)
        status.match.awaited.extend({known["kin"] for known in waiting if self._run.newest(known["stage"])})
        return not status.match.refusal

    def _admit_fit(
        self, fit: Record, request: pb.GetStatusRequest, status: pb.Status, open_loops: Collection[str]
    ) -> pb.Match | None:
        run, name = self._run, request.stage
        fit.update(kin=kind_of(name, fit["marks"]), samples=request.fit.samples)
        verdict = self._judge.verdict(fit, open_loops, request.fit.begun)
        match = pb.Match(remarks=verdict.remarks, refusal=verdict.refusal, changes=verdict.changes)
        if verdict.refusal:
            return match
        stage = verdict.stage
        if stage is None and run.newest(name) and name not in run.fits and name not in self._claims:
            match.unmarked = not request.fit.begun and self._admit_loop(request, status, open_loops)
            if status.stage_in_doubt:
                return None
            status.stage_taken, stage = False, name if match.unmarked else None
        if stage is None and len(run.fits) >= MAX_FITS:
            status.stage_taken = True
            return None
        match.stage = stage = self._new_stage(fit) if stage is None else stage
        if stage == name and not match.unmarked:
            # For a loop without marks that asks for this stage in a later attempt.
            self._write("claim", stage=stage, identity=request.identity)
        self._claims[stage] = request.claim
        family = stage if verdict.family is None else verdict.family
        self._write("fit", stage=stage, family=family, counts=verdict.counts, twins=verdict.twins, **fit)
        newest = run.newest(stage)
        match.run_had_finished, match.repeats_start = run.finished_since(stage), verdict.repeats_start
        match.left_behind = len(run.fits) > 1 and bool(newest.get("final") or newest is not self._last_before)
        return match

    def _new_stage(self, fit: Record) -> str:
        name: str = fit["name"]
        if not (name in self._claims or name in self._run.fits or self._run.newest(name)):
            return name
        prefix = name.encode()[:_NAME_BYTES].decode(errors="ignore") or "fit"
        # With the kind in it, a number that a lost ledger hands out again does not lead to another fit's folder.
        return f"{prefix}-{len(self._run.fits) + 1}-{fit['kin'][:6]}"

    def _admit_loop(self, request: pb.GetStatusRequest, status: pb.Status, open_loops: Collection[str]) -> bool:
        stage, claim, identity = request.stage, request.claim, request.identity
        if not claim or self._claims.get(stage) == claim:
            return True
        owner, rivals = self._run.owners.get(stage), self._run.rivals.get(stage, set())
        if stage not in self._claims and len(self._claims) < MAX_STAGES:
            saved = bool(self._run.newest(stage))
            # Where loops have vied for the stage, coming first proves nothing.
            if saved and rivals and (identity == owner) == (identity in rivals):
                status.stage_in_doubt = True
                return False
            if not (saved and identity in rivals):
                self._claims[stage] = claim
                status.other_command = saved and owner not in (None, identity)
                self._write("claim", stage=stage, identity=identity)
                return True
        # The same command, run again after the owner has finished, will come second again.
        vies = stage in self._claims and (identity != owner or self._claims[stage] in open_loops)
        if vies and identity not in rivals and len(rivals) < MAX_STAGES:
            self._write("rival", stage=stage, identity=identity)
        status.stage_taken = True
        return False
