from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SessionName(_message.Message):
    __slots__ = ("tenant", "name", "turn", "request_id")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    name: str
    turn: int
    request_id: str
    def __init__(self, tenant: _Optional[str] = ..., name: _Optional[str] = ..., turn: _Optional[int] = ..., request_id: _Optional[str] = ...) -> None: ...

class ClusterRequest(_message.Message):
    __slots__ = ("brief",)
    BRIEF_FIELD_NUMBER: _ClassVar[int]
    brief: bool
    def __init__(self, brief: _Optional[bool] = ...) -> None: ...

class Cluster(_message.Message):
    __slots__ = ("nodes", "tiers", "replicas", "missing_block_replicas", "missing_log_replicas", "counters", "hit_rates", "saved_seconds", "tenants", "router_counters", "errors", "object_store")
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class HitRatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class RouterCountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NODES_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    MISSING_BLOCK_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    MISSING_LOG_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    HIT_RATES_FIELD_NUMBER: _ClassVar[int]
    SAVED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    ROUTER_COUNTERS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    OBJECT_STORE_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    tiers: _containers.RepeatedCompositeFieldContainer[TierUse]
    replicas: int
    missing_block_replicas: int
    missing_log_replicas: int
    counters: _containers.ScalarMap[str, float]
    hit_rates: _containers.ScalarMap[str, float]
    saved_seconds: float
    tenants: _containers.RepeatedCompositeFieldContainer[Tenant]
    router_counters: _containers.ScalarMap[str, float]
    errors: _containers.RepeatedScalarFieldContainer[str]
    object_store: ObjectStore
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., tiers: _Optional[_Iterable[_Union[TierUse, _Mapping]]] = ..., replicas: _Optional[int] = ..., missing_block_replicas: _Optional[int] = ..., missing_log_replicas: _Optional[int] = ..., counters: _Optional[_Mapping[str, float]] = ..., hit_rates: _Optional[_Mapping[str, float]] = ..., saved_seconds: _Optional[float] = ..., tenants: _Optional[_Iterable[_Union[Tenant, _Mapping]]] = ..., router_counters: _Optional[_Mapping[str, float]] = ..., errors: _Optional[_Iterable[str]] = ..., object_store: _Optional[_Union[ObjectStore, _Mapping]] = ...) -> None: ...

class ObjectStore(_message.Message):
    __slots__ = ("url", "log_lag_seconds", "block_lag_seconds", "used_bytes", "limit_bytes", "missing_logs")
    URL_FIELD_NUMBER: _ClassVar[int]
    LOG_LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MISSING_LOGS_FIELD_NUMBER: _ClassVar[int]
    url: str
    log_lag_seconds: float
    block_lag_seconds: float
    used_bytes: int
    limit_bytes: int
    missing_logs: int
    def __init__(self, url: _Optional[str] = ..., log_lag_seconds: _Optional[float] = ..., block_lag_seconds: _Optional[float] = ..., used_bytes: _Optional[int] = ..., limit_bytes: _Optional[int] = ..., missing_logs: _Optional[int] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("id", "host", "state", "store", "engines", "errors")
    ID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    id: str
    host: str
    state: str
    store: Store
    engines: _containers.RepeatedCompositeFieldContainer[Engine]
    errors: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[str] = ..., host: _Optional[str] = ..., state: _Optional[str] = ..., store: _Optional[_Union[Store, _Mapping]] = ..., engines: _Optional[_Iterable[_Union[Engine, _Mapping]]] = ..., errors: _Optional[_Iterable[str]] = ...) -> None: ...

class Store(_message.Message):
    __slots__ = ("id", "address", "answers", "tiers", "damaged_blocks")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    id: str
    address: str
    answers: bool
    tiers: _containers.RepeatedCompositeFieldContainer[TierUse]
    damaged_blocks: int
    def __init__(self, id: _Optional[str] = ..., address: _Optional[str] = ..., answers: _Optional[bool] = ..., tiers: _Optional[_Iterable[_Union[TierUse, _Mapping]]] = ..., damaged_blocks: _Optional[int] = ...) -> None: ...

class Engine(_message.Message):
    __slots__ = ("name", "answers", "model", "device", "dtype", "kernels", "hot", "leases", "queued_requests", "resident_bytes", "transports", "counters")
    class TransportsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    HOT_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    QUEUED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    answers: bool
    model: str
    device: str
    dtype: str
    kernels: str
    hot: TierUse
    leases: int
    queued_requests: int
    resident_bytes: int
    transports: _containers.ScalarMap[str, int]
    counters: _containers.ScalarMap[str, float]
    def __init__(self, name: _Optional[str] = ..., answers: _Optional[bool] = ..., model: _Optional[str] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., kernels: _Optional[str] = ..., hot: _Optional[_Union[TierUse, _Mapping]] = ..., leases: _Optional[int] = ..., queued_requests: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., transports: _Optional[_Mapping[str, int]] = ..., counters: _Optional[_Mapping[str, float]] = ...) -> None: ...

class TierUse(_message.Message):
    __slots__ = ("name", "used_bytes", "limit_bytes", "blocks")
    NAME_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    used_bytes: int
    limit_bytes: int
    blocks: int
    def __init__(self, name: _Optional[str] = ..., used_bytes: _Optional[int] = ..., limit_bytes: _Optional[int] = ..., blocks: _Optional[int] = ...) -> None: ...

class Tenant(_message.Message):
    __slots__ = ("name", "stored_bytes", "quota_bytes", "cold_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    COLD_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    stored_bytes: int
    quota_bytes: int
    cold_bytes: int
    def __init__(self, name: _Optional[str] = ..., stored_bytes: _Optional[int] = ..., quota_bytes: _Optional[int] = ..., cold_bytes: _Optional[int] = ...) -> None: ...

class SessionsRequest(_message.Message):
    __slots__ = ("tenant", "page_size", "page_token")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    page_size: int
    page_token: str
    def __init__(self, tenant: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class Sessions(_message.Message):
    __slots__ = ("sessions", "next_page_token", "silent_stores")
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SILENT_STORES_FIELD_NUMBER: _ClassVar[int]
    sessions: _containers.RepeatedCompositeFieldContainer[Session]
    next_page_token: str
    silent_stores: int
    def __init__(self, sessions: _Optional[_Iterable[_Union[Session, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., silent_stores: _Optional[int] = ...) -> None: ...

class Session(_message.Message):
    __slots__ = ("name", "tenant", "context_tokens", "hot_tokens", "budget", "policy", "codec", "turns", "blocks", "stored_bytes", "engine", "error", "tier_tokens", "parts", "first_words", "user", "last_use", "parent")
    class TierTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HOT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    CODEC_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TIER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    FIRST_WORDS_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    LAST_USE_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    name: str
    tenant: str
    context_tokens: int
    hot_tokens: int
    budget: int
    policy: str
    codec: str
    turns: int
    blocks: int
    stored_bytes: int
    engine: str
    error: str
    tier_tokens: _containers.ScalarMap[str, int]
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    first_words: str
    user: str
    last_use: float
    parent: str
    def __init__(self, name: _Optional[str] = ..., tenant: _Optional[str] = ..., context_tokens: _Optional[int] = ..., hot_tokens: _Optional[int] = ..., budget: _Optional[int] = ..., policy: _Optional[str] = ..., codec: _Optional[str] = ..., turns: _Optional[int] = ..., blocks: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., engine: _Optional[str] = ..., error: _Optional[str] = ..., tier_tokens: _Optional[_Mapping[str, int]] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., first_words: _Optional[str] = ..., user: _Optional[str] = ..., last_use: _Optional[float] = ..., parent: _Optional[str] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("source", "pinned", "tokens", "runs")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    source: str
    pinned: bool
    tokens: int
    runs: _containers.RepeatedCompositeFieldContainer[Run]
    def __init__(self, source: _Optional[str] = ..., pinned: _Optional[bool] = ..., tokens: _Optional[int] = ..., runs: _Optional[_Iterable[_Union[Run, _Mapping]]] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("tier", "blocks", "tokens")
    TIER_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tier: str
    blocks: int
    tokens: int
    def __init__(self, tier: _Optional[str] = ..., blocks: _Optional[int] = ..., tokens: _Optional[int] = ...) -> None: ...

class BlocksRequest(_message.Message):
    __slots__ = ("session", "page_size", "page_token")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    session: SessionName
    page_size: int
    page_token: str
    def __init__(self, session: _Optional[_Union[SessionName, _Mapping]] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class Blocks(_message.Message):
    __slots__ = ("blocks", "next_page_token")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    next_page_token: str
    def __init__(self, blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class BlockRequest(_message.Message):
    __slots__ = ("key", "session")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    key: str
    session: SessionName
    def __init__(self, key: _Optional[str] = ..., session: _Optional[_Union[SessionName, _Mapping]] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("key", "id", "session", "source", "role", "tokens", "text", "tier", "replicas", "codec", "pinned", "priority", "score_parts", "uses", "last_turn")
    class ScorePartsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    CODEC_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    SCORE_PARTS_FIELD_NUMBER: _ClassVar[int]
    USES_FIELD_NUMBER: _ClassVar[int]
    LAST_TURN_FIELD_NUMBER: _ClassVar[int]
    key: str
    id: int
    session: str
    source: str
    role: str
    tokens: int
    text: str
    tier: str
    replicas: _containers.RepeatedCompositeFieldContainer[Replica]
    codec: str
    pinned: bool
    priority: float
    score_parts: _containers.ScalarMap[str, float]
    uses: int
    last_turn: int
    def __init__(self, key: _Optional[str] = ..., id: _Optional[int] = ..., session: _Optional[str] = ..., source: _Optional[str] = ..., role: _Optional[str] = ..., tokens: _Optional[int] = ..., text: _Optional[str] = ..., tier: _Optional[str] = ..., replicas: _Optional[_Iterable[_Union[Replica, _Mapping]]] = ..., codec: _Optional[str] = ..., pinned: _Optional[bool] = ..., priority: _Optional[float] = ..., score_parts: _Optional[_Mapping[str, float]] = ..., uses: _Optional[int] = ..., last_turn: _Optional[int] = ...) -> None: ...

class Replica(_message.Message):
    __slots__ = ("store", "address", "tier", "size_bytes")
    STORE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    store: str
    address: str
    tier: str
    size_bytes: int
    def __init__(self, store: _Optional[str] = ..., address: _Optional[str] = ..., tier: _Optional[str] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Explanation(_message.Message):
    __slots__ = ("request_id", "time", "question", "answer", "remembered", "stats", "seconds", "recalled", "passed_over", "evicted", "evicted_blocks", "turn", "prompt")
    class StatsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class SecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    REMEMBERED_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECALLED_FIELD_NUMBER: _ClassVar[int]
    PASSED_OVER_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    time: float
    question: str
    answer: str
    remembered: bool
    stats: _containers.ScalarMap[str, float]
    seconds: _containers.ScalarMap[str, float]
    recalled: _containers.RepeatedCompositeFieldContainer[Mention]
    passed_over: _containers.RepeatedCompositeFieldContainer[Mention]
    evicted: _containers.RepeatedCompositeFieldContainer[Mention]
    evicted_blocks: int
    turn: int
    prompt: str
    def __init__(self, request_id: _Optional[str] = ..., time: _Optional[float] = ..., question: _Optional[str] = ..., answer: _Optional[str] = ..., remembered: _Optional[bool] = ..., stats: _Optional[_Mapping[str, float]] = ..., seconds: _Optional[_Mapping[str, float]] = ..., recalled: _Optional[_Iterable[_Union[Mention, _Mapping]]] = ..., passed_over: _Optional[_Iterable[_Union[Mention, _Mapping]]] = ..., evicted: _Optional[_Iterable[_Union[Mention, _Mapping]]] = ..., evicted_blocks: _Optional[int] = ..., turn: _Optional[int] = ..., prompt: _Optional[str] = ...) -> None: ...

class Mention(_message.Message):
    __slots__ = ("key", "source", "text", "reason", "tier", "score", "meaning", "words", "terms")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    MEANING_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    key: str
    source: str
    text: str
    reason: str
    tier: str
    score: float
    meaning: float
    words: float
    terms: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, key: _Optional[str] = ..., source: _Optional[str] = ..., text: _Optional[str] = ..., reason: _Optional[str] = ..., tier: _Optional[str] = ..., score: _Optional[float] = ..., meaning: _Optional[float] = ..., words: _Optional[float] = ..., terms: _Optional[_Iterable[str]] = ...) -> None: ...

class EventsRequest(_message.Message):
    __slots__ = ("session", "last", "follow")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    session: SessionName
    last: int
    follow: bool
    def __init__(self, session: _Optional[_Union[SessionName, _Mapping]] = ..., last: _Optional[int] = ..., follow: _Optional[bool] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("time", "level", "kind", "message", "process", "request_id", "tenant", "session")
    TIME_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    time: float
    level: str
    kind: str
    message: str
    process: str
    request_id: str
    tenant: str
    session: str
    def __init__(self, time: _Optional[float] = ..., level: _Optional[str] = ..., kind: _Optional[str] = ..., message: _Optional[str] = ..., process: _Optional[str] = ..., request_id: _Optional[str] = ..., tenant: _Optional[str] = ..., session: _Optional[str] = ...) -> None: ...

class Verification(_message.Message):
    __slots__ = ("blocks", "logs", "damage", "unchecked_stores", "repaired")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    UNCHECKED_STORES_FIELD_NUMBER: _ClassVar[int]
    REPAIRED_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    logs: int
    damage: _containers.RepeatedCompositeFieldContainer[Damage]
    unchecked_stores: _containers.RepeatedScalarFieldContainer[str]
    repaired: int
    def __init__(self, blocks: _Optional[int] = ..., logs: _Optional[int] = ..., damage: _Optional[_Iterable[_Union[Damage, _Mapping]]] = ..., unchecked_stores: _Optional[_Iterable[str]] = ..., repaired: _Optional[int] = ...) -> None: ...

class Damage(_message.Message):
    __slots__ = ("store", "kind", "what")
    STORE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    WHAT_FIELD_NUMBER: _ClassVar[int]
    store: str
    kind: str
    what: str
    def __init__(self, store: _Optional[str] = ..., kind: _Optional[str] = ..., what: _Optional[str] = ...) -> None: ...

class Target(_message.Message):
    __slots__ = ("session", "source", "to_cold")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TO_COLD_FIELD_NUMBER: _ClassVar[int]
    session: SessionName
    source: str
    to_cold: bool
    def __init__(self, session: _Optional[_Union[SessionName, _Mapping]] = ..., source: _Optional[str] = ..., to_cold: _Optional[bool] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ("blocks",)
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class UserName(_message.Message):
    __slots__ = ("tenant", "name")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    name: str
    def __init__(self, tenant: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class TenantName(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class Erased(_message.Message):
    __slots__ = ("sessions", "jobs", "blocks", "is_pending")
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    IS_PENDING_FIELD_NUMBER: _ClassVar[int]
    sessions: int
    jobs: int
    blocks: int
    is_pending: bool
    def __init__(self, sessions: _Optional[int] = ..., jobs: _Optional[int] = ..., blocks: _Optional[int] = ..., is_pending: _Optional[bool] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("data", "session")
    DATA_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    session: SessionName
    def __init__(self, data: _Optional[bytes] = ..., session: _Optional[_Union[SessionName, _Mapping]] = ...) -> None: ...

class Restored(_message.Message):
    __slots__ = ("sessions", "jobs", "skipped")
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    sessions: int
    jobs: int
    skipped: int
    def __init__(self, sessions: _Optional[int] = ..., jobs: _Optional[int] = ..., skipped: _Optional[int] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("node", "undo")
    NODE_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    node: str
    undo: bool
    def __init__(self, node: _Optional[str] = ..., undo: _Optional[bool] = ...) -> None: ...

class DrainProgress(_message.Message):
    __slots__ = ("blocks", "logs", "requests")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    logs: int
    requests: int
    def __init__(self, blocks: _Optional[int] = ..., logs: _Optional[int] = ..., requests: _Optional[int] = ...) -> None: ...
