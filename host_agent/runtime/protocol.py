"""The agent's end of the protocol checks each request, turns it into events, and turns the reply into a message."""

from __future__ import annotations

import hmac
from collections.abc import Sequence
from typing import Any, Union

from bridge_client._protocol.codes import CallFailed, Code
from bridge_client._protocol.environment import MAX_STAGE_BYTES
from bridge_client._protocol.fingerprints import kind_of
from bridge_client._protocol.version import OTHER_RELEASE, REVISION
from bridge_client.v1 import bridge_pb2 as pb
from host_agent.core import calls, records
from host_agent.core.calls import Access
from host_agent.core.job import Cause
from host_agent.core.records import Outcome

Request = Union[pb.GetStatusRequest, pb.RecordCheckpointRequest, pb.RequestRequeueRequest]
MAX_CALLS = 256
MAX_RECORDS_PER_SECOND = 100
_MAX_TEXT_BYTES = {
    "path": 4096,
    "best": 4096,
    "note": 4096,
    "fingerprint": 128,
    "claim": 64,
    "once": 64,
    "identity": 64,
    "stage": MAX_STAGE_BYTES,
    "next_batch": 64,
    "save_error": 4096,
}
_MAX_SECONDS = 7 * 86400
_REFUSALS = {
    Outcome.CANCELLED: pb.REFUSAL_CANCELLED,
    Outcome.STOPPED: pb.REFUSAL_CANCELLED,
    Outcome.TERMINATED: pb.REFUSAL_TERMINATED,
    Outcome.FAILED: pb.REFUSAL_TERMINATED,
    Outcome.CAPPED: pb.REFUSAL_TOO_MANY_REQUEUES,
    Outcome.STALLED: pb.REFUSAL_NO_PROGRESS,
    Outcome.NOT_CONTINUED: pb.REFUSAL_CANNOT_CONTINUE,
}
_CHECKPOINT_FIELDS = [field.name for field in pb.Checkpoint.DESCRIPTOR.fields]
_FINGERPRINT_MAPS = [field.name for field in pb.Fingerprint.DESCRIPTOR.fields if field.message_type]


def check(request: Request, token: str, job_ids: Sequence[str]) -> None:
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


def events(request: Request) -> list[calls.Call]:
    """The machine takes them in this order, and the caller gets the last reply. It also sets the records' times."""
    if isinstance(request, pb.GetStatusRequest) and request.once:
        begins, has_succeeded = (request.activity == one for one in (pb.ACTIVITY_STARTING, pb.ACTIVITY_DONE))
        return [calls.Once(request.stage, request.once, begins, has_succeeded)]
    if isinstance(request, pb.GetStatusRequest):
        return _status_events(request)
    checkpoint = records.Checkpoint("", request.stage, **{"path": "", **_set_fields(request.checkpoint)})
    saved: list[calls.Call] = [calls.Saved(checkpoint)] if checkpoint.path else []
    if isinstance(request, pb.RecordCheckpointRequest):
        return saved
    return [*saved, calls.RequeueRequest(request.stage, request.claim, checkpoint.step)]


def response(reply: calls.Reply, written: bool) -> Any:
    """`written` says that the call's records have reached the disk."""
    if isinstance(reply, calls.OnceReply):
        return pb.Status(is_done=reply.is_done)
    if isinstance(reply, calls.Recorded):
        return pb.RecordCheckpointResponse(written=written, goes_back=reply.goes_back)
    if isinstance(reply, calls.RequeueReply):
        refusal = _REFUSALS[reply.refusal] if reply.refusal else None
        return pb.RequestRequeueResponse(accepted=not refusal, refusal=refusal, message=reply.message, written=written)
    return pb.Status(
        run_id=reply.run_id,
        attempt=reply.attempt,
        job_id=reply.job_id,
        stop_due=reply.cause is not None,
        stop_reason=reply.cause.value if reply.cause else "",
        cancelled=reply.cause is Cause.CANCELLED,
        task_terminated=reply.cause is Cause.TASK_TERMINATED,
        undecided=reply.undecided,
        seconds_left=reply.seconds_left,
        stage_taken=reply.access is Access.TAKEN,
        stage_in_doubt=reply.access is Access.IN_DOUBT,
        other_command=reply.access is Access.OTHER_COMMAND,
        match=reply.match._asdict() if reply.match else None,
        save_in=reply.save_in,
        checkpoints=list(map(_sent, reply.checkpoints)),
        abandoned=list(map(_sent, reply.abandoned)),
    )


def _sent(checkpoint: records.Checkpoint) -> dict[str, Any]:
    return {name: getattr(checkpoint, name) for name in _CHECKPOINT_FIELDS}


def _fit(name: str, told: pb.Fingerprint) -> records.Fit:
    parts = {part: dict(getattr(told, part)) for part in _FINGERPRINT_MAPS}
    return records.Fit("", name, kin=kind_of(name, told.marks), samples=told.samples, **parts)  # type: ignore[arg-type]


def _status_events(request: pb.GetStatusRequest) -> list[calls.Call]:
    stage, claim, given = request.stage, request.claim, _set_fields(request)
    signals = [calls.SignalSeen(request.signal_seen, request.signal_is_warning)] if request.signal_seen else []
    steps, waits = (given.get("first_step"), given.get("last_step")), tuple(request.waits)
    facts: list[calls.Call] = [calls.Stats(stage, claim, *steps, waits, given.get("save_seconds"), request.best)]
    facts += [calls.BatchDigest(stage, claim, request.next_batch)] if request.next_batch else []
    facts += [calls.SaveFailed(stage, request.save_error)] if request.save_error else []
    poll = stage, claim, request.identity, request.list_checkpoints, request.can_save, request.save_taken
    if request.activity == pb.ACTIVITY_STARTING:
        fit, old = (_fit(stage, given[name]) if name in given else None for name in ("fit", "fit_in_format_2"))
        # A loop's facts count only once it has its stage.
        return [*signals, calls.Hello(*poll, fit, request.fit.begun, old), *facts]
    if request.activity == pb.ACTIVITY_TRAINING:
        return [*signals, *facts, calls.Heartbeat(*poll, has_looped=bool(waits))]
    kind = {pb.ACTIVITY_SAVING: calls.Saving, pb.ACTIVITY_DONE: calls.Goodbye}.get(request.activity, calls.Poll)
    return [*signals, *facts, kind(*poll)]


def _set_fields(message: Any) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def _problem(message: Any) -> str | None:
    if isinstance(message, pb.RecordCheckpointRequest) and not message.checkpoint.path:
        return "the checkpoint has no path; give one"
    waits = [("a wait", seconds) for seconds in getattr(message, "waits", ())]
    for name, value in [*_set_fields(message).items(), *waits]:
        if name == "checkpoint" and (problem := _problem(value)):
            return problem
        if isinstance(value, str) and (len(value.encode()) > _MAX_TEXT_BYTES[name] or "\0" in value):
            return f"{name} may have {_MAX_TEXT_BYTES[name]} bytes at most, and no NUL; change it"
        if isinstance(value, float) and not 0 <= value <= _MAX_SECONDS:
            return f"{name} is {value}; give seconds from 0 to {_MAX_SECONDS}"
        if isinstance(value, int) and value < 0:
            return f"{name} is {value}; give 0 or more"
    return None
