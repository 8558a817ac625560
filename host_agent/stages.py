"""Which loop owns each stage. Getting this wrong would load one model's weights into another."""

from __future__ import annotations

from collections.abc import Collection
from typing import Callable

from bridge_client.wire import pb
from host_agent.run import Run

MAX_STAGES = 1000


class Stages:
    """Within an attempt a loop is known by its claim, and from one attempt to the next by its identity."""

    def __init__(self, run: Run, write: Callable[..., None]) -> None:
        self._run = run
        self._write = write
        self._claims: dict[str, str] = {}

    def admit(self, request: pb.GetStatusRequest, status: pb.Status, open_loops: Collection[str]) -> bool:
        """Whether the caller may use its stage. If not, `status` says why."""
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
