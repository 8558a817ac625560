"""The messages of `bridge.proto`, which explains them. A test holds the two against each other."""

import enum

from bridge_client._transport.encoding import Message


class Caller(Message):
    token: str
    job_id: str
    revision: int


class Checkpoint(Message):
    path: str
    step: int
    final: bool
    save_seconds: float
    fingerprint: str
    note: str
    next_batch: str
    size: int
    stopped_early: bool
    diverged: bool
    stall_seconds: float
    older_step: int


class Fingerprint(Message):
    marks: dict[str, str]
    data: dict[str, str]
    hints: dict[str, str]
    begun: bool
    samples: int
    command: dict[str, str]
    loops: dict[str, str]
    variables: dict[str, str]
    sizes: dict[str, str]


class Match(Message):
    stage: str
    remarks: list[str]
    refusal: str
    changes: list[str]
    unmarked: bool
    run_had_finished: bool
    left_behind: bool
    repeats_start: bool
    saved_stages: int
    final_bytes: int
    awaited: list[str]
    then_draws: str


class Activity(enum.IntEnum):
    ACTIVITY_UNSPECIFIED = 0
    ACTIVITY_STARTING = 1
    ACTIVITY_TRAINING = 2
    ACTIVITY_SAVING = 3
    ACTIVITY_DONE = 4


class GetStatusRequest(Message):
    caller: Caller
    stage: str
    activity: Activity
    signal_seen: int
    signal_is_warning: bool
    claim: str
    first_step: int
    _reserved_8: None
    save_seconds: float
    list_checkpoints: bool
    identity: str
    fit: Fingerprint
    next_batch: str
    waits: list[float]
    can_save: bool
    save_taken: bool
    last_step: int
    best: str
    fit_in_format_2: Fingerprint
    save_error: str
    once: str


class Status(Message):
    run_id: str
    attempt: int
    job_id: str
    stop_due: bool
    stop_reason: str
    cancelled: bool
    undecided: bool
    seconds_left: float
    checkpoints: list[Checkpoint]
    stage_taken: bool
    stage_in_doubt: bool
    other_command: bool
    match: Match
    save_in: float
    task_terminated: bool
    abandoned: list[Checkpoint]
    is_done: bool


class RecordCheckpointRequest(Message):
    caller: Caller
    stage: str
    checkpoint: Checkpoint


class RecordCheckpointResponse(Message):
    written: bool
    goes_back: bool


class RequestRequeueRequest(Message):
    caller: Caller
    stage: str
    checkpoint: Checkpoint
    claim: str


class Refusal(enum.IntEnum):
    REFUSAL_UNSPECIFIED = 0
    REFUSAL_CANCELLED = 1
    REFUSAL_TERMINATED = 2
    REFUSAL_TOO_MANY_REQUEUES = 3
    REFUSAL_NO_PROGRESS = 4
    REFUSAL_CANNOT_CONTINUE = 5


class RequestRequeueResponse(Message):
    accepted: bool
    refusal: Refusal
    message: str
    written: bool
