"""A fit whose newest checkpoint is its result: whether it goes on, and whether that result has come back."""

from __future__ import annotations

import torch

from bridge_client._protocol.errors import BridgeError
from bridge_client._session.adapter import FitAdapter
from bridge_client._session.resume import Resume
from bridge_client._state import digests
from bridge_client._state.parts import WEIGHTS


def goes_on(adapter: FitAdapter, resume: Resume, run_had_finished: bool) -> bool:
    """Within one submission a fit stays finished, whatever ended it: later fits build on it."""
    facts, limits = resume.facts, adapter.limits()
    if adapter.is_at_limit(resume.checkpoint.step or 0, facts) or facts.get("converged", adapter.has_converged()):
        return False
    is_asked_again = run_had_finished or (adapter.continues_by_itself() and not facts.get("continued", True))
    return facts.get("limits", limits) != limits or (is_asked_again and bool(facts.get("stopped_early", True)))


def require_its_weights(adapter: FitAdapter, resume: Resume) -> None:
    """No line in the log could make up for a script that goes on with other weights."""
    if (saved := resume.saved(WEIGHTS)) is None or adapter.is_sharded():
        return
    trained = (one for one in adapter.model.parameters() if one.requires_grad and not torch.nn.parameter.is_lazy(one))
    if not {*map(digests.sample, trained)} <= {*saved, ""}:
        raise BridgeError(
            f"this fit had finished, but the weights that were loaded from {resume.checkpoint.path} are not those that "
            "it ended with; have the script's own code for saving and loading keep all that was trained, or start a "
            "new run"
        )
