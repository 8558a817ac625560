"""What the agent accepts from a caller: who may call, what they may say, and how often."""

from __future__ import annotations

import hmac
from collections.abc import Sequence
from typing import Any

from bridge_client._protocol.codes import CallFailed, Code
from bridge_client._protocol.environment import MAX_STAGE_BYTES
from bridge_client._protocol.version import OTHER_RELEASE, REVISION
from bridge_client.v1 import bridge_pb2 as pb

MAX_CALLS = 256
MAX_RECORDS_PER_SECOND = 100
_MAX_TEXT_BYTES = {
    "path": 4096,
    "best": 4096,
    "note": 4096,
    "fingerprint": 128,
    "claim": 64,
    "identity": 64,
    "stage": MAX_STAGE_BYTES,
    "next_batch": 64,
}
_MAX_SECONDS = 7 * 86400


def check(request: Any, token: str, job_ids: Sequence[str]) -> None:
    """Raises `CallFailed`."""
    if not hmac.compare_digest(request.caller.token.encode(), token.encode()):
        raise CallFailed(Code.PERMISSION_DENIED, "wrong token; the caller is not part of this attempt")
    if request.caller.job_id not in ("", *job_ids):
        raise CallFailed(
            Code.PERMISSION_DENIED,
            "the caller runs in another job, which only inherited these variables; give it its own agent",
        )
    # Only loops have claims, and their protection also rests on files whose layout may differ between releases.
    if getattr(request, "claim", "") and request.caller.revision != REVISION:
        raise CallFailed(Code.PERMISSION_DENIED, OTHER_RELEASE)
    if problem := _problem(request):
        raise CallFailed(Code.INVALID_ARGUMENT, problem)


def _problem(message: Any) -> str | None:
    if isinstance(message, pb.RecordCheckpointRequest) and not message.checkpoint.path:
        return "the checkpoint has no path; give one"
    waits = [("a wait", seconds) for seconds in getattr(message, "waits", ())]
    for name, value in [*((field.name, value) for field, value in message.ListFields()), *waits]:
        if name == "checkpoint" and (problem := _problem(value)):
            return problem
        if isinstance(value, str) and (len(value.encode()) > _MAX_TEXT_BYTES[name] or "\0" in value):
            return f"{name} may have {_MAX_TEXT_BYTES[name]} bytes at most, and no NUL; change it"
        if isinstance(value, float) and not 0 <= value <= _MAX_SECONDS:
            return f"{name} is {value}; give seconds from 0 to {_MAX_SECONDS}"
        if isinstance(value, int) and value < 0:
            return f"{name} is {value}; give 0 or more"
    return None
