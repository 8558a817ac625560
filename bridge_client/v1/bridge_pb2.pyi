from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Activity(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTIVITY_UNSPECIFIED: _ClassVar[Activity]
    ACTIVITY_STARTING: _ClassVar[Activity]
    ACTIVITY_TRAINING: _ClassVar[Activity]
    ACTIVITY_SAVING: _ClassVar[Activity]
    ACTIVITY_DONE: _ClassVar[Activity]

class Refusal(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REFUSAL_UNSPECIFIED: _ClassVar[Refusal]
    REFUSAL_CANCELLED: _ClassVar[Refusal]
    REFUSAL_TERMINATED: _ClassVar[Refusal]
    REFUSAL_TOO_MANY_REQUEUES: _ClassVar[Refusal]
    REFUSAL_NO_PROGRESS: _ClassVar[Refusal]
    REFUSAL_CANNOT_CONTINUE: _ClassVar[Refusal]
ACTIVITY_UNSPECIFIED: Activity
ACTIVITY_STARTING: Activity
ACTIVITY_TRAINING: Activity
ACTIVITY_SAVING: Activity
ACTIVITY_DONE: Activity
REFUSAL_UNSPECIFIED: Refusal
REFUSAL_CANCELLED: Refusal
REFUSAL_TERMINATED: Refusal
REFUSAL_TOO_MANY_REQUEUES: Refusal
REFUSAL_NO_PROGRESS: Refusal
REFUSAL_CANNOT_CONTINUE: Refusal

class Caller(_message.Message):
    __slots__ = ("token", "job_id", "revision")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    token: str
    job_id: str
    revision: int
    def __init__(self, token: _Optional[str] = ..., job_id: _Optional[str] = ..., revision: _Optional[int] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("path", "step", "final", "save_seconds", "fingerprint", "note", "next_batch", "size", "stopped_early", "diverged", "stall_seconds", "older_step")
    PATH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    SAVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    NEXT_BATCH_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    STOPPED_EARLY_FIELD_NUMBER: _ClassVar[int]
    DIVERGED_FIELD_NUMBER: _ClassVar[int]
    STALL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OLDER_STEP_FIELD_NUMBER: _ClassVar[int]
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
    def __init__(self, path: _Optional[str] = ..., step: _Optional[int] = ..., final: bool = ..., save_seconds: _Optional[float] = ..., fingerprint: _Optional[str] = ..., note: _Optional[str] = ..., next_batch: _Optional[str] = ..., size: _Optional[int] = ..., stopped_early: bool = ..., diverged: bool = ..., stall_seconds: _Optional[float] = ..., older_step: _Optional[int] = ...) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("marks", "data", "hints", "begun", "samples", "command", "loops", "variables", "sizes")
    class MarksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class DataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class HintsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class CommandEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LoopsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class VariablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MARKS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    HINTS_FIELD_NUMBER: _ClassVar[int]
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    LOOPS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    marks: _containers.ScalarMap[str, str]
    data: _containers.ScalarMap[str, str]
    hints: _containers.ScalarMap[str, str]
    begun: bool
    samples: int
    command: _containers.ScalarMap[str, str]
    loops: _containers.ScalarMap[str, str]
    variables: _containers.ScalarMap[str, str]
    sizes: _containers.ScalarMap[str, str]
    def __init__(self, marks: _Optional[_Mapping[str, str]] = ..., data: _Optional[_Mapping[str, str]] = ..., hints: _Optional[_Mapping[str, str]] = ..., begun: bool = ..., samples: _Optional[int] = ..., command: _Optional[_Mapping[str, str]] = ..., loops: _Optional[_Mapping[str, str]] = ..., variables: _Optional[_Mapping[str, str]] = ..., sizes: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Match(_message.Message):
    __slots__ = ("stage", "remarks", "refusal", "changes", "unmarked", "run_had_finished", "left_behind", "repeats_start", "saved_stages", "final_bytes", "awaited", "then_draws")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    REMARKS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    UNMARKED_FIELD_NUMBER: _ClassVar[int]
    RUN_HAD_FINISHED_FIELD_NUMBER: _ClassVar[int]
    LEFT_BEHIND_FIELD_NUMBER: _ClassVar[int]
    REPEATS_START_FIELD_NUMBER: _ClassVar[int]
    SAVED_STAGES_FIELD_NUMBER: _ClassVar[int]
    FINAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    THEN_DRAWS_FIELD_NUMBER: _ClassVar[int]
    stage: str
    remarks: _containers.RepeatedScalarFieldContainer[str]
    refusal: str
    changes: _containers.RepeatedScalarFieldContainer[str]
    unmarked: bool
    run_had_finished: bool
    left_behind: bool
    repeats_start: bool
    saved_stages: int
    final_bytes: int
    awaited: _containers.RepeatedScalarFieldContainer[str]
    then_draws: str
    def __init__(self, stage: _Optional[str] = ..., remarks: _Optional[_Iterable[str]] = ..., refusal: _Optional[str] = ..., changes: _Optional[_Iterable[str]] = ..., unmarked: bool = ..., run_had_finished: bool = ..., left_behind: bool = ..., repeats_start: bool = ..., saved_stages: _Optional[int] = ..., final_bytes: _Optional[int] = ..., awaited: _Optional[_Iterable[str]] = ..., then_draws: _Optional[str] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ("caller", "stage", "activity", "signal_seen", "signal_is_warning", "claim", "first_step", "save_seconds", "list_checkpoints", "identity", "fit", "next_batch", "waits", "can_save", "save_taken", "last_step", "best", "fit_in_format_2", "save_error", "once")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_SEEN_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_IS_WARNING_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    SAVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LIST_CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    FIT_FIELD_NUMBER: _ClassVar[int]
    NEXT_BATCH_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    CAN_SAVE_FIELD_NUMBER: _ClassVar[int]
    SAVE_TAKEN_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    BEST_FIELD_NUMBER: _ClassVar[int]
    FIT_IN_FORMAT_2_FIELD_NUMBER: _ClassVar[int]
    SAVE_ERROR_FIELD_NUMBER: _ClassVar[int]
    ONCE_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    stage: str
    activity: Activity
    signal_seen: int
    signal_is_warning: bool
    claim: str
    first_step: int
    save_seconds: float
    list_checkpoints: bool
    identity: str
    fit: Fingerprint
    next_batch: str
    waits: _containers.RepeatedScalarFieldContainer[float]
    can_save: bool
    save_taken: bool
    last_step: int
    best: str
    fit_in_format_2: Fingerprint
    save_error: str
    once: str
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., stage: _Optional[str] = ..., activity: _Optional[_Union[Activity, str]] = ..., signal_seen: _Optional[int] = ..., signal_is_warning: bool = ..., claim: _Optional[str] = ..., first_step: _Optional[int] = ..., save_seconds: _Optional[float] = ..., list_checkpoints: bool = ..., identity: _Optional[str] = ..., fit: _Optional[_Union[Fingerprint, _Mapping]] = ..., next_batch: _Optional[str] = ..., waits: _Optional[_Iterable[float]] = ..., can_save: bool = ..., save_taken: bool = ..., last_step: _Optional[int] = ..., best: _Optional[str] = ..., fit_in_format_2: _Optional[_Union[Fingerprint, _Mapping]] = ..., save_error: _Optional[str] = ..., once: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("run_id", "attempt", "job_id", "stop_due", "stop_reason", "cancelled", "undecided", "seconds_left", "checkpoints", "stage_taken", "stage_in_doubt", "other_command", "match", "save_in", "task_terminated", "abandoned", "is_done")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    STOP_DUE_FIELD_NUMBER: _ClassVar[int]
    STOP_REASON_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    UNDECIDED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    STAGE_TAKEN_FIELD_NUMBER: _ClassVar[int]
    STAGE_IN_DOUBT_FIELD_NUMBER: _ClassVar[int]
    OTHER_COMMAND_FIELD_NUMBER: _ClassVar[int]
    MATCH_FIELD_NUMBER: _ClassVar[int]
    SAVE_IN_FIELD_NUMBER: _ClassVar[int]
    TASK_TERMINATED_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_FIELD_NUMBER: _ClassVar[int]
    IS_DONE_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    attempt: int
    job_id: str
    stop_due: bool
    stop_reason: str
    cancelled: bool
    undecided: bool
    seconds_left: float
    checkpoints: _containers.RepeatedCompositeFieldContainer[Checkpoint]
    stage_taken: bool
    stage_in_doubt: bool
    other_command: bool
    match: Match
    save_in: float
    task_terminated: bool
    abandoned: _containers.RepeatedCompositeFieldContainer[Checkpoint]
    is_done: bool
    def __init__(self, run_id: _Optional[str] = ..., attempt: _Optional[int] = ..., job_id: _Optional[str] = ..., stop_due: bool = ..., stop_reason: _Optional[str] = ..., cancelled: bool = ..., undecided: bool = ..., seconds_left: _Optional[float] = ..., checkpoints: _Optional[_Iterable[_Union[Checkpoint, _Mapping]]] = ..., stage_taken: bool = ..., stage_in_doubt: bool = ..., other_command: bool = ..., match: _Optional[_Union[Match, _Mapping]] = ..., save_in: _Optional[float] = ..., task_terminated: bool = ..., abandoned: _Optional[_Iterable[_Union[Checkpoint, _Mapping]]] = ..., is_done: bool = ...) -> None: ...

class RecordCheckpointRequest(_message.Message):
    __slots__ = ("caller", "stage", "checkpoint")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    stage: str
    checkpoint: Checkpoint
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., stage: _Optional[str] = ..., checkpoint: _Optional[_Union[Checkpoint, _Mapping]] = ...) -> None: ...

class RecordCheckpointResponse(_message.Message):
    __slots__ = ("written", "goes_back")
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    GOES_BACK_FIELD_NUMBER: _ClassVar[int]
    written: bool
    goes_back: bool
    def __init__(self, written: bool = ..., goes_back: bool = ...) -> None: ...

class RequestRequeueRequest(_message.Message):
    __slots__ = ("caller", "stage", "checkpoint", "claim")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    stage: str
    checkpoint: Checkpoint
    claim: str
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., stage: _Optional[str] = ..., checkpoint: _Optional[_Union[Checkpoint, _Mapping]] = ..., claim: _Optional[str] = ...) -> None: ...

class RequestRequeueResponse(_message.Message):
    __slots__ = ("accepted", "refusal", "message", "written")
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    accepted: bool
    refusal: Refusal
    message: str
    written: bool
    def __init__(self, accepted: bool = ..., refusal: _Optional[_Union[Refusal, str]] = ..., message: _Optional[str] = ..., written: bool = ...) -> None: ...
