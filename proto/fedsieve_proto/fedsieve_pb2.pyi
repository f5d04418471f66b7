from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("welcome", "ready", "mismatch", "frozen", "snapshot", "update", "failure", "step", "finish", "job", "remaining", "body")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    MISMATCH_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    REMAINING_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    ready: Ready
    mismatch: Mismatch
    frozen: Frozen
    snapshot: Snapshot
    update: Update
    failure: Failure
    step: Step
    finish: Finish
    job: Job
    remaining: int
    body: bytes
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., mismatch: _Optional[_Union[Mismatch, _Mapping]] = ..., frozen: _Optional[_Union[Frozen, _Mapping]] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ..., update: _Optional[_Union[Update, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., job: _Optional[_Union[Job, _Mapping]] = ..., remaining: _Optional[int] = ..., body: _Optional[bytes] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Ready(_message.Message):
    __slots__ = ("round", "digest", "layout_digest", "frozen_digest", "wants_model")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    FROZEN_DIGEST_FIELD_NUMBER: _ClassVar[int]
    WANTS_MODEL_FIELD_NUMBER: _ClassVar[int]
    round: int
    digest: int
    layout_digest: int
    frozen_digest: int
    wants_model: bool
    def __init__(self, round: _Optional[int] = ..., digest: _Optional[int] = ..., layout_digest: _Optional[int] = ..., frozen_digest: _Optional[int] = ..., wants_model: _Optional[bool] = ...) -> None: ...

class Mismatch(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Frozen(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("round", "digest", "plan")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    round: int
    digest: int
    plan: bytes
    def __init__(self, round: _Optional[int] = ..., digest: _Optional[int] = ..., plan: _Optional[bytes] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("round", "parts", "evaluate", "trial_noise", "plan")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    TRIAL_NOISE_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    round: int
    parts: int
    evaluate: bool
    trial_noise: float
    plan: bytes
    def __init__(self, round: _Optional[int] = ..., parts: _Optional[int] = ..., evaluate: _Optional[bool] = ..., trial_noise: _Optional[float] = ..., plan: _Optional[bytes] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("round", "part_sizes", "metrics", "samples", "returned", "unchanged_size", "noise_cost")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class ReturnedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    PART_SIZES_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    UNCHANGED_SIZE_FIELD_NUMBER: _ClassVar[int]
    NOISE_COST_FIELD_NUMBER: _ClassVar[int]
    round: int
    part_sizes: _containers.RepeatedScalarFieldContainer[int]
    metrics: _containers.ScalarMap[str, float]
    samples: int
    returned: _containers.ScalarMap[str, float]
    unchanged_size: int
    noise_cost: float
    def __init__(self, round: _Optional[int] = ..., part_sizes: _Optional[_Iterable[int]] = ..., metrics: _Optional[_Mapping[str, float]] = ..., samples: _Optional[int] = ..., returned: _Optional[_Mapping[str, float]] = ..., unchanged_size: _Optional[int] = ..., noise_cost: _Optional[float] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("cause", "fatal")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    FATAL_FIELD_NUMBER: _ClassVar[int]
    cause: str
    fatal: bool
    def __init__(self, cause: _Optional[str] = ..., fatal: _Optional[bool] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("round", "buffers_size", "next_plan", "digest", "unchanged_size", "plan")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    BUFFERS_SIZE_FIELD_NUMBER: _ClassVar[int]
    NEXT_PLAN_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    UNCHANGED_SIZE_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    round: int
    buffers_size: int
    next_plan: bytes
    digest: int
    unchanged_size: int
    plan: bytes
    def __init__(self, round: _Optional[int] = ..., buffers_size: _Optional[int] = ..., next_plan: _Optional[bytes] = ..., digest: _Optional[int] = ..., unchanged_size: _Optional[int] = ..., plan: _Optional[bytes] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("error",)
    ERROR_FIELD_NUMBER: _ClassVar[int]
    error: str
    def __init__(self, error: _Optional[str] = ...) -> None: ...
