from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Agreement(_message.Message):
    __slots__ = ["delivered", "dropped", "format", "founders", "kind", "plan", "pooled", "study", "survey", "validate", "warnings"]
    class DeliveredEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class DroppedEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class FoundersEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Summary
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Summary, _Mapping]] = ...) -> None: ...
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    FOUNDERS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    STUDY_FIELD_NUMBER: _ClassVar[int]
    SURVEY_FIELD_NUMBER: _ClassVar[int]
    VALIDATE_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    delivered: _containers.ScalarMap[str, int]
    dropped: _containers.ScalarMap[str, str]
    format: int
    founders: _containers.MessageMap[str, Summary]
    kind: str
    plan: Plan
    pooled: Summary
    study: Study
    survey: Survey
    validate: Validate
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, format: _Optional[int] = ..., kind: _Optional[str] = ..., study: _Optional[_Union[Study, _Mapping]] = ..., survey: _Optional[_Union[Survey, _Mapping]] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., founders: _Optional[_Mapping[str, Summary]] = ..., dropped: _Optional[_Mapping[str, str]] = ..., delivered: _Optional[_Mapping[str, int]] = ..., pooled: _Optional[_Union[Summary, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., validate: _Optional[_Union[Validate, _Mapping]] = ...) -> None: ...

class Ancestor(_message.Message):
    __slots__ = ["sites", "study", "weights"]
    SITES_FIELD_NUMBER: _ClassVar[int]
    STUDY_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    sites: _containers.RepeatedScalarFieldContainer[str]
    study: str
    weights: str
    def __init__(self, study: _Optional[str] = ..., weights: _Optional[str] = ..., sites: _Optional[_Iterable[str]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ["census_keys", "figures", "goodbye", "hello", "layout", "number", "ready", "refusal", "reply", "rows", "sealed", "seeds", "summary", "training_sums"]
    CENSUS_KEYS_FIELD_NUMBER: _ClassVar[int]
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    TRAINING_SUMS_FIELD_NUMBER: _ClassVar[int]
    census_keys: _containers.RepeatedScalarFieldContainer[bytes]
    figures: Figures
    goodbye: Goodbye
    hello: Hello
    layout: Layout
    number: int
    ready: Ready
    refusal: Refusal
    reply: Reply
    rows: int
    sealed: _containers.RepeatedScalarFieldContainer[bytes]
    seeds: Seeds
    summary: Summary
    training_sums: TrainingSums
    def __init__(self, number: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., figures: _Optional[_Union[Figures, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., seeds: _Optional[_Union[Seeds, _Mapping]] = ..., training_sums: _Optional[_Union[TrainingSums, _Mapping]] = ..., sealed: _Optional[_Iterable[bytes]] = ..., census_keys: _Optional[_Iterable[bytes]] = ..., rows: _Optional[int] = ...) -> None: ...

class Ask(_message.Message):
    __slots__ = ["kept_round", "kept_states", "method", "phase", "rate", "round", "scalars", "state"]
    class ScalarsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Scalar
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Scalar, _Mapping]] = ...) -> None: ...
    KEPT_ROUND_FIELD_NUMBER: _ClassVar[int]
    KEPT_STATES_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    kept_round: int
    kept_states: _containers.RepeatedScalarFieldContainer[int]
    method: str
    phase: str
    rate: float
    round: int
    scalars: _containers.MessageMap[str, Scalar]
    state: int
    def __init__(self, method: _Optional[str] = ..., round: _Optional[int] = ..., phase: _Optional[str] = ..., scalars: _Optional[_Mapping[str, Scalar]] = ..., state: _Optional[int] = ..., kept_states: _Optional[_Iterable[int]] = ..., kept_round: _Optional[int] = ..., rate: _Optional[float] = ...) -> None: ...

class Bin(_message.Message):
    __slots__ = ["deviation", "mean", "rows"]
    DEVIATION_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    deviation: float
    mean: float
    rows: int
    def __init__(self, rows: _Optional[int] = ..., mean: _Optional[float] = ..., deviation: _Optional[float] = ...) -> None: ...

class Cells(_message.Message):
    __slots__ = ["places", "values"]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, places: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ["bins", "categories", "kind", "missing", "moments", "name", "present", "tally", "timed", "unfit", "unit"]
    class CategoriesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BINS_FIELD_NUMBER: _ClassVar[int]
    CATEGORIES_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    MOMENTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    TALLY_FIELD_NUMBER: _ClassVar[int]
    TIMED_FIELD_NUMBER: _ClassVar[int]
    UNFIT_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    bins: _containers.RepeatedCompositeFieldContainer[Bin]
    categories: _containers.ScalarMap[str, int]
    kind: str
    missing: int
    moments: _containers.RepeatedScalarFieldContainer[float]
    name: str
    present: int
    tally: Tally
    timed: int
    unfit: str
    unit: str
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., present: _Optional[int] = ..., missing: _Optional[int] = ..., unfit: _Optional[str] = ..., moments: _Optional[_Iterable[float]] = ..., categories: _Optional[_Mapping[str, int]] = ..., bins: _Optional[_Iterable[_Union[Bin, _Mapping]]] = ..., timed: _Optional[int] = ..., tally: _Optional[_Union[Tally, _Mapping]] = ..., unit: _Optional[str] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ["intercept", "slope", "threshold"]
    INTERCEPT_FIELD_NUMBER: _ClassVar[int]
    SLOPE_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    intercept: float
    slope: float
    threshold: float
    def __init__(self, slope: _Optional[float] = ..., intercept: _Optional[float] = ..., threshold: _Optional[float] = ...) -> None: ...

class Evaluate(_message.Message):
    __slots__ = ["again", "round"]
    AGAIN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    again: bool
    round: int
    def __init__(self, round: _Optional[int] = ..., again: bool = ...) -> None: ...

class Feature(_message.Message):
    __slots__ = ["blank", "cycles", "flag_missing", "highs", "kind", "knee", "knots", "level", "limit", "lows", "mean", "name", "notation", "scale", "shares", "spellings", "spikes", "step", "unit", "values", "words_are_missing"]
    BLANK_FIELD_NUMBER: _ClassVar[int]
    CYCLES_FIELD_NUMBER: _ClassVar[int]
    FLAG_MISSING_FIELD_NUMBER: _ClassVar[int]
    HIGHS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    KNEE_FIELD_NUMBER: _ClassVar[int]
    KNOTS_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    LOWS_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NOTATION_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    SPELLINGS_FIELD_NUMBER: _ClassVar[int]
    SPIKES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WORDS_ARE_MISSING_FIELD_NUMBER: _ClassVar[int]
    blank: str
    cycles: _containers.RepeatedScalarFieldContainer[int]
    flag_missing: bool
    highs: _containers.RepeatedScalarFieldContainer[float]
    kind: str
    knee: float
    knots: int
    level: bool
    limit: float
    lows: _containers.RepeatedScalarFieldContainer[float]
    mean: float
    name: str
    notation: str
    scale: float
    shares: _containers.RepeatedScalarFieldContainer[float]
    spellings: _containers.RepeatedScalarFieldContainer[str]
    spikes: _containers.RepeatedScalarFieldContainer[float]
    step: float
    unit: str
    values: _containers.RepeatedScalarFieldContainer[str]
    words_are_missing: bool
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., flag_missing: bool = ..., mean: _Optional[float] = ..., scale: _Optional[float] = ..., words_are_missing: bool = ..., values: _Optional[_Iterable[str]] = ..., limit: _Optional[float] = ..., knee: _Optional[float] = ..., level: bool = ..., cycles: _Optional[_Iterable[int]] = ..., spikes: _Optional[_Iterable[float]] = ..., unit: _Optional[str] = ..., shares: _Optional[_Iterable[float]] = ..., spellings: _Optional[_Iterable[str]] = ..., lows: _Optional[_Iterable[float]] = ..., highs: _Optional[_Iterable[float]] = ..., step: _Optional[float] = ..., notation: _Optional[str] = ..., blank: _Optional[str] = ..., knots: _Optional[int] = ...) -> None: ...

class Figures(_message.Message):
    __slots__ = ["collapsed", "exact", "metrics", "rows", "sums"]
    class ExactEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class SumsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Cells
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Cells, _Mapping]] = ...) -> None: ...
    COLLAPSED_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    collapsed: bool
    exact: _containers.ScalarMap[str, float]
    metrics: _containers.RepeatedCompositeFieldContainer[Metric]
    rows: Label
    sums: _containers.MessageMap[str, Cells]
    def __init__(self, metrics: _Optional[_Iterable[_Union[Metric, _Mapping]]] = ..., collapsed: bool = ..., rows: _Optional[_Union[Label, _Mapping]] = ..., sums: _Optional[_Mapping[str, Cells]] = ..., exact: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ["decisions", "estimated", "own", "round", "shortfall", "uncounted"]
    class DecisionsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Decision
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Decision, _Mapping]] = ...) -> None: ...
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_FIELD_NUMBER: _ClassVar[int]
    OWN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SHORTFALL_FIELD_NUMBER: _ClassVar[int]
    UNCOUNTED_FIELD_NUMBER: _ClassVar[int]
    decisions: _containers.MessageMap[int, Decision]
    estimated: bool
    own: OwnModel
    round: int
    shortfall: str
    uncounted: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, round: _Optional[int] = ..., shortfall: _Optional[str] = ..., decisions: _Optional[_Mapping[int, Decision]] = ..., uncounted: _Optional[_Iterable[str]] = ..., estimated: bool = ..., own: _Optional[_Union[OwnModel, _Mapping]] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ["message_bytes", "piece", "tensors", "version"]
    MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    message_bytes: int
    piece: bytes
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    version: int
    def __init__(self, piece: _Optional[bytes] = ..., version: _Optional[int] = ..., message_bytes: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Hello(_message.Message):
    __slots__ = ["connection_key", "key", "kind", "pooled_with", "release", "shares_figures"]
    CONNECTION_KEY_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    POOLED_WITH_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIGURES_FIELD_NUMBER: _ClassVar[int]
    connection_key: bytes
    key: bytes
    kind: str
    pooled_with: _containers.RepeatedScalarFieldContainer[str]
    release: str
    shares_figures: bool
    def __init__(self, kind: _Optional[str] = ..., release: _Optional[str] = ..., key: _Optional[bytes] = ..., connection_key: _Optional[bytes] = ..., shares_figures: bool = ..., pooled_with: _Optional[_Iterable[str]] = ...) -> None: ...

class Instruction(_message.Message):
    __slots__ = ["ask", "evaluate", "finish", "known", "number", "own_model", "plan", "pool", "release", "roster", "sites", "state", "study", "sum", "survey", "training_sums", "unmask", "validate"]
    ASK_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    OWN_MODEL_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STUDY_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    SURVEY_FIELD_NUMBER: _ClassVar[int]
    TRAINING_SUMS_FIELD_NUMBER: _ClassVar[int]
    UNMASK_FIELD_NUMBER: _ClassVar[int]
    VALIDATE_FIELD_NUMBER: _ClassVar[int]
    ask: Ask
    evaluate: Evaluate
    finish: Finish
    known: _containers.RepeatedCompositeFieldContainer[Feature]
    number: int
    own_model: OwnModel
    plan: Plan
    pool: Pool
    release: str
    roster: _containers.RepeatedCompositeFieldContainer[Member]
    sites: int
    state: int
    study: Study
    sum: Sum
    survey: Survey
    training_sums: TrainingSums
    unmask: Unmask
    validate: Validate
    def __init__(self, number: _Optional[int] = ..., release: _Optional[str] = ..., study: _Optional[_Union[Study, _Mapping]] = ..., survey: _Optional[_Union[Survey, _Mapping]] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., ask: _Optional[_Union[Ask, _Mapping]] = ..., evaluate: _Optional[_Union[Evaluate, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., pool: _Optional[_Union[Pool, _Mapping]] = ..., unmask: _Optional[_Union[Unmask, _Mapping]] = ..., training_sums: _Optional[_Union[TrainingSums, _Mapping]] = ..., own_model: _Optional[_Union[OwnModel, _Mapping]] = ..., validate: _Optional[_Union[Validate, _Mapping]] = ..., sites: _Optional[int] = ..., known: _Optional[_Iterable[_Union[Feature, _Mapping]]] = ..., state: _Optional[int] = ..., sum: _Optional[_Union[Sum, _Mapping]] = ..., roster: _Optional[_Iterable[_Union[Member, _Mapping]]] = ...) -> None: ...

class Label(_message.Message):
    __slots__ = ["name", "test", "train", "validation"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TEST_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_FIELD_NUMBER: _ClassVar[int]
    name: str
    test: int
    train: int
    validation: int
    def __init__(self, name: _Optional[str] = ..., train: _Optional[int] = ..., validation: _Optional[int] = ..., test: _Optional[int] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ["has_header", "is_pixels", "names", "shape", "target_shape"]
    HAS_HEADER_FIELD_NUMBER: _ClassVar[int]
    IS_PIXELS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TARGET_SHAPE_FIELD_NUMBER: _ClassVar[int]
    has_header: bool
    is_pixels: bool
    names: _containers.RepeatedScalarFieldContainer[str]
    shape: _containers.RepeatedScalarFieldContainer[int]
    target_shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, names: _Optional[_Iterable[str]] = ..., has_header: bool = ..., shape: _Optional[_Iterable[int]] = ..., is_pixels: bool = ..., target_shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ["key", "name", "rows", "shares_figures"]
    KEY_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIGURES_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    name: str
    rows: int
    shares_figures: bool
    def __init__(self, name: _Optional[str] = ..., key: _Optional[bytes] = ..., rows: _Optional[int] = ..., shares_figures: bool = ...) -> None: ...

class Metric(_message.Message):
    __slots__ = ["name", "value"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: float
    def __init__(self, name: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...

class Moments(_message.Message):
    __slots__ = ["deviation", "mean"]
    DEVIATION_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    deviation: float
    mean: float
    def __init__(self, mean: _Optional[float] = ..., deviation: _Optional[float] = ...) -> None: ...

class OwnModel(_message.Message):
    __slots__ = ["is_final", "rate", "round", "steps"]
    IS_FINAL_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    is_final: bool
    rate: float
    round: int
    steps: int
    def __init__(self, round: _Optional[int] = ..., is_final: bool = ..., steps: _Optional[int] = ..., rate: _Optional[float] = ...) -> None: ...

class Pem(_message.Message):
    __slots__ = ["text"]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class Pending(_message.Message):
    __slots__ = ["answers", "sum"]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    sum: Sum
    def __init__(self, sum: _Optional[_Union[Sum, _Mapping]] = ..., answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ["classes", "features", "image", "label", "labels", "mean_shares", "pooled", "pooled_sites", "shape", "sites", "sizes", "subgroups", "targets"]
    class SubgroupsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    MEAN_SHARES_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    POOLED_SITES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    SUBGROUPS_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    classes: _containers.RepeatedCompositeFieldContainer[Label]
    features: _containers.RepeatedCompositeFieldContainer[Feature]
    image: str
    label: str
    labels: _containers.RepeatedScalarFieldContainer[str]
    mean_shares: _containers.RepeatedScalarFieldContainer[float]
    pooled: Summary
    pooled_sites: _containers.RepeatedScalarFieldContainer[str]
    shape: _containers.RepeatedScalarFieldContainer[int]
    sites: _containers.RepeatedScalarFieldContainer[str]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    subgroups: _containers.ScalarMap[str, int]
    targets: _containers.RepeatedCompositeFieldContainer[Moments]
    def __init__(self, sites: _Optional[_Iterable[str]] = ..., classes: _Optional[_Iterable[_Union[Label, _Mapping]]] = ..., features: _Optional[_Iterable[_Union[Feature, _Mapping]]] = ..., label: _Optional[str] = ..., mean_shares: _Optional[_Iterable[float]] = ..., labels: _Optional[_Iterable[str]] = ..., image: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., sizes: _Optional[_Iterable[int]] = ..., subgroups: _Optional[_Mapping[str, int]] = ..., pooled: _Optional[_Union[Summary, _Mapping]] = ..., pooled_sites: _Optional[_Iterable[str]] = ..., targets: _Optional[_Iterable[_Union[Moments, _Mapping]]] = ...) -> None: ...

class Pool(_message.Message):
    __slots__ = ["census", "holders", "key", "step"]
    class Step(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    class HoldersEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    CENSUS_FIELD_NUMBER: _ClassVar[int]
    HOLDERS: Pool.Step
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    KEY: Pool.Step
    KEY_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SUMMARY: Pool.Step
    census: str
    holders: _containers.ScalarMap[str, int]
    key: bytes
    step: Pool.Step
    def __init__(self, step: _Optional[_Union[Pool.Step, str]] = ..., census: _Optional[str] = ..., key: _Optional[bytes] = ..., holders: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ["model"]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ["reason"]
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ["forgot", "gradients", "remembers", "reports", "state"]
    class ReportsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    FORGOT_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    REMEMBERS_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    forgot: bool
    gradients: int
    remembers: bool
    reports: _containers.ScalarMap[str, float]
    state: int
    def __init__(self, reports: _Optional[_Mapping[str, float]] = ..., gradients: _Optional[int] = ..., remembers: bool = ..., forgot: bool = ..., state: _Optional[int] = ...) -> None: ...

class Scalar(_message.Message):
    __slots__ = ["real", "whole"]
    REAL_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    real: float
    whole: int
    def __init__(self, whole: _Optional[int] = ..., real: _Optional[float] = ...) -> None: ...

class Seeds(_message.Message):
    __slots__ = ["parts"]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, parts: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Slicing(_message.Message):
    __slots__ = ["column", "cuts", "names", "unit"]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    CUTS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    column: str
    cuts: _containers.RepeatedScalarFieldContainer[float]
    names: _containers.RepeatedScalarFieldContainer[str]
    unit: str
    def __init__(self, column: _Optional[str] = ..., cuts: _Optional[_Iterable[float]] = ..., unit: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ["lineage", "sha256"]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    lineage: _containers.RepeatedCompositeFieldContainer[Ancestor]
    sha256: str
    def __init__(self, sha256: _Optional[str] = ..., lineage: _Optional[_Iterable[_Union[Ancestor, _Mapping]]] = ...) -> None: ...

class Study(_message.Message):
    __slots__ = ["given", "id", "settings", "start", "validation"]
    class SettingsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    GIVEN_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_FIELD_NUMBER: _ClassVar[int]
    given: _containers.RepeatedScalarFieldContainer[str]
    id: str
    settings: _containers.ScalarMap[str, str]
    start: Start
    validation: Validation
    def __init__(self, settings: _Optional[_Mapping[str, str]] = ..., given: _Optional[_Iterable[str]] = ..., id: _Optional[str] = ..., start: _Optional[_Union[Start, _Mapping]] = ..., validation: _Optional[_Union[Validation, _Mapping]] = ...) -> None: ...

class Sum(_message.Message):
    __slots__ = ["agreement", "attempt", "cells", "connection_keys", "exponents", "key_numbers", "members", "question", "request", "roster", "round", "sizes", "states", "weights"]
    AGREEMENT_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CELLS_FIELD_NUMBER: _ClassVar[int]
    CONNECTION_KEYS_FIELD_NUMBER: _ClassVar[int]
    EXPONENTS_FIELD_NUMBER: _ClassVar[int]
    KEY_NUMBERS_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    agreement: str
    attempt: int
    cells: int
    connection_keys: _containers.RepeatedScalarFieldContainer[bytes]
    exponents: _containers.RepeatedScalarFieldContainer[int]
    key_numbers: int
    members: _containers.RepeatedScalarFieldContainer[str]
    question: str
    request: str
    roster: bytes
    round: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    states: _containers.RepeatedScalarFieldContainer[int]
    weights: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, question: _Optional[str] = ..., request: _Optional[str] = ..., roster: _Optional[bytes] = ..., attempt: _Optional[int] = ..., members: _Optional[_Iterable[str]] = ..., connection_keys: _Optional[_Iterable[bytes]] = ..., weights: _Optional[_Iterable[int]] = ..., exponents: _Optional[_Iterable[int]] = ..., cells: _Optional[int] = ..., key_numbers: _Optional[int] = ..., agreement: _Optional[str] = ..., round: _Optional[int] = ..., states: _Optional[_Iterable[int]] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ["columns", "group_sketch", "labels", "negatives", "positives", "shape", "subgroups"]
    class SubgroupsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    GROUP_SKETCH_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    NEGATIVES_FIELD_NUMBER: _ClassVar[int]
    POSITIVES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SUBGROUPS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    group_sketch: _containers.RepeatedScalarFieldContainer[float]
    labels: _containers.RepeatedCompositeFieldContainer[Label]
    negatives: _containers.RepeatedCompositeFieldContainer[Label]
    positives: _containers.RepeatedCompositeFieldContainer[Label]
    shape: _containers.RepeatedScalarFieldContainer[int]
    subgroups: _containers.ScalarMap[str, int]
    def __init__(self, labels: _Optional[_Iterable[_Union[Label, _Mapping]]] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., negatives: _Optional[_Iterable[_Union[Label, _Mapping]]] = ..., positives: _Optional[_Iterable[_Union[Label, _Mapping]]] = ..., shape: _Optional[_Iterable[int]] = ..., subgroups: _Optional[_Mapping[str, int]] = ..., group_sketch: _Optional[_Iterable[float]] = ...) -> None: ...

class Survey(_message.Message):
    __slots__ = ["elsewhere", "layout"]
    ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    elsewhere: _containers.RepeatedScalarFieldContainer[str]
    layout: Layout
    def __init__(self, layout: _Optional[_Union[Layout, _Mapping]] = ..., elsewhere: _Optional[_Iterable[str]] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ["deviation", "sums", "words"]
    class WordsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    DEVIATION_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    deviation: float
    sums: _containers.RepeatedScalarFieldContainer[float]
    words: _containers.ScalarMap[str, float]
    def __init__(self, sums: _Optional[_Iterable[float]] = ..., words: _Optional[_Mapping[str, float]] = ..., deviation: _Optional[float] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ["dtype", "name", "shape"]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class TrainingSums(_message.Message):
    __slots__ = ["round"]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    round: int
    def __init__(self, round: _Optional[int] = ...) -> None: ...

class Unmask(_message.Message):
    __slots__ = ["sealed", "sum"]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    sealed: _containers.RepeatedScalarFieldContainer[bytes]
    sum: Sum
    def __init__(self, sum: _Optional[_Union[Sum, _Mapping]] = ..., sealed: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Validate(_message.Message):
    __slots__ = ["slicings"]
    SLICINGS_FIELD_NUMBER: _ClassVar[int]
    slicings: _containers.RepeatedCompositeFieldContainer[Slicing]
    def __init__(self, slicings: _Optional[_Iterable[_Union[Slicing, _Mapping]]] = ...) -> None: ...

class Validation(_message.Message):
    __slots__ = ["by", "counts_learnt_rows", "model_settings", "time_column", "training_shares"]
    class ModelSettingsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    BY_FIELD_NUMBER: _ClassVar[int]
    COUNTS_LEARNT_ROWS_FIELD_NUMBER: _ClassVar[int]
    MODEL_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    TIME_COLUMN_FIELD_NUMBER: _ClassVar[int]
    TRAINING_SHARES_FIELD_NUMBER: _ClassVar[int]
    by: _containers.RepeatedCompositeFieldContainer[Slicing]
    counts_learnt_rows: bool
    model_settings: _containers.ScalarMap[str, str]
    time_column: str
    training_shares: str
    def __init__(self, model_settings: _Optional[_Mapping[str, str]] = ..., by: _Optional[_Iterable[_Union[Slicing, _Mapping]]] = ..., time_column: _Optional[str] = ..., counts_learnt_rows: bool = ..., training_shares: _Optional[str] = ...) -> None: ...
