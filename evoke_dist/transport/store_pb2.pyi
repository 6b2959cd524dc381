from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TIER_ABSENT: _ClassVar[Tier]
    TIER_WARM: _ClassVar[Tier]
    TIER_COLD: _ClassVar[Tier]
TIER_ABSENT: Tier
TIER_WARM: Tier
TIER_COLD: Tier

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SpaceSizes(_message.Message):
    __slots__ = ("used_bytes",)
    class UsedBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    used_bytes: _containers.ScalarMap[str, int]
    def __init__(self, used_bytes: _Optional[_Mapping[str, int]] = ...) -> None: ...

class TierUse(_message.Message):
    __slots__ = ("blocks", "used_bytes", "limit_bytes")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    used_bytes: int
    limit_bytes: int
    def __init__(self, blocks: _Optional[int] = ..., used_bytes: _Optional[int] = ..., limit_bytes: _Optional[int] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("store_id", "warm", "cold", "logs", "damaged_blocks", "arena_path", "arena_name", "cold_path")
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    WARM_FIELD_NUMBER: _ClassVar[int]
    COLD_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ARENA_PATH_FIELD_NUMBER: _ClassVar[int]
    ARENA_NAME_FIELD_NUMBER: _ClassVar[int]
    COLD_PATH_FIELD_NUMBER: _ClassVar[int]
    store_id: str
    warm: TierUse
    cold: TierUse
    logs: TierUse
    damaged_blocks: int
    arena_path: str
    arena_name: str
    cold_path: str
    def __init__(self, store_id: _Optional[str] = ..., warm: _Optional[_Union[TierUse, _Mapping]] = ..., cold: _Optional[_Union[TierUse, _Mapping]] = ..., logs: _Optional[_Union[TierUse, _Mapping]] = ..., damaged_blocks: _Optional[int] = ..., arena_path: _Optional[str] = ..., arena_name: _Optional[str] = ..., cold_path: _Optional[str] = ...) -> None: ...

class Keys(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Wanted(_message.Message):
    __slots__ = ("keys", "reads_file")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    READS_FILE_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    reads_file: bool
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., reads_file: _Optional[bool] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("tier", "data")
    TIER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    tier: Tier
    data: bytes
    def __init__(self, tier: _Optional[_Union[Tier, str]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Location(_message.Message):
    __slots__ = ("tier", "offset", "size_bytes", "ticket", "in_file")
    TIER_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    IN_FILE_FIELD_NUMBER: _ClassVar[int]
    tier: Tier
    offset: int
    size_bytes: int
    ticket: bytes
    in_file: bool
    def __init__(self, tier: _Optional[_Union[Tier, str]] = ..., offset: _Optional[int] = ..., size_bytes: _Optional[int] = ..., ticket: _Optional[bytes] = ..., in_file: _Optional[bool] = ...) -> None: ...

class Locations(_message.Message):
    __slots__ = ("locations",)
    LOCATIONS_FIELD_NUMBER: _ClassVar[int]
    locations: _containers.RepeatedCompositeFieldContainer[Location]
    def __init__(self, locations: _Optional[_Iterable[_Union[Location, _Mapping]]] = ...) -> None: ...

class UcxPeer(_message.Message):
    __slots__ = ("address", "settings", "connection")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    CONNECTION_FIELD_NUMBER: _ClassVar[int]
    address: bytes
    settings: str
    connection: str
    def __init__(self, address: _Optional[bytes] = ..., settings: _Optional[str] = ..., connection: _Optional[str] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("connection", "first_tag", "keys", "sizes_bytes")
    CONNECTION_FIELD_NUMBER: _ClassVar[int]
    FIRST_TAG_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SIZES_BYTES_FIELD_NUMBER: _ClassVar[int]
    connection: str
    first_tag: int
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    sizes_bytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, connection: _Optional[str] = ..., first_tag: _Optional[int] = ..., keys: _Optional[_Iterable[bytes]] = ..., sizes_bytes: _Optional[_Iterable[int]] = ...) -> None: ...

class Sweep(_message.Message):
    __slots__ = ("referenced", "grace_seconds", "spaces")
    REFERENCED_FIELD_NUMBER: _ClassVar[int]
    GRACE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SPACES_FIELD_NUMBER: _ClassVar[int]
    referenced: _containers.RepeatedScalarFieldContainer[bytes]
    grace_seconds: float
    spaces: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, referenced: _Optional[_Iterable[bytes]] = ..., grace_seconds: _Optional[float] = ..., spaces: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Erasure(_message.Message):
    __slots__ = ("log", "keys")
    LOG_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    log: LogName
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, log: _Optional[_Union[LogName, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Check(_message.Message):
    __slots__ = ("removes_damaged_blocks", "dropped_headers")
    REMOVES_DAMAGED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_HEADERS_FIELD_NUMBER: _ClassVar[int]
    removes_damaged_blocks: bool
    dropped_headers: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, removes_damaged_blocks: _Optional[bool] = ..., dropped_headers: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Findings(_message.Message):
    __slots__ = ("blocks", "logs", "damaged_blocks", "damaged_logs", "log_file_is_broken")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_LOGS_FIELD_NUMBER: _ClassVar[int]
    LOG_FILE_IS_BROKEN_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    logs: int
    damaged_blocks: _containers.RepeatedScalarFieldContainer[bytes]
    damaged_logs: _containers.RepeatedCompositeFieldContainer[LogHeader]
    log_file_is_broken: bool
    def __init__(self, blocks: _Optional[int] = ..., logs: _Optional[int] = ..., damaged_blocks: _Optional[_Iterable[bytes]] = ..., damaged_logs: _Optional[_Iterable[_Union[LogHeader, _Mapping]]] = ..., log_file_is_broken: _Optional[bool] = ...) -> None: ...

class LogName(_message.Message):
    __slots__ = ("tenant", "name", "id")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    name: str
    id: bytes
    def __init__(self, tenant: _Optional[str] = ..., name: _Optional[str] = ..., id: _Optional[bytes] = ...) -> None: ...

class Listing(_message.Message):
    __slots__ = ("tenant", "roster_version", "unerased", "changed", "expired_by")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ROSTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    UNERASED_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    EXPIRED_BY_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    roster_version: int
    unerased: bool
    changed: bool
    expired_by: float
    def __init__(self, tenant: _Optional[str] = ..., roster_version: _Optional[int] = ..., unerased: _Optional[bool] = ..., changed: _Optional[bool] = ..., expired_by: _Optional[float] = ...) -> None: ...

class LogRange(_message.Message):
    __slots__ = ("id", "start")
    ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    start: int
    def __init__(self, id: _Optional[bytes] = ..., start: _Optional[int] = ...) -> None: ...

class LogHeader(_message.Message):
    __slots__ = ("log", "epoch", "sealed_epoch", "replicas", "length", "deleted", "id", "log_bytes", "kv_bytes", "created_version", "has_removed_text", "unerased_epochs", "expires_at")
    LOG_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SEALED_EPOCH_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LOG_BYTES_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_FIELD_NUMBER: _ClassVar[int]
    CREATED_VERSION_FIELD_NUMBER: _ClassVar[int]
    HAS_REMOVED_TEXT_FIELD_NUMBER: _ClassVar[int]
    UNERASED_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    log: LogName
    epoch: int
    sealed_epoch: int
    replicas: _containers.RepeatedScalarFieldContainer[str]
    length: int
    deleted: bool
    id: bytes
    log_bytes: int
    kv_bytes: int
    created_version: int
    has_removed_text: bool
    unerased_epochs: _containers.RepeatedScalarFieldContainer[int]
    expires_at: float
    def __init__(self, log: _Optional[_Union[LogName, _Mapping]] = ..., epoch: _Optional[int] = ..., sealed_epoch: _Optional[int] = ..., replicas: _Optional[_Iterable[str]] = ..., length: _Optional[int] = ..., deleted: _Optional[bool] = ..., id: _Optional[bytes] = ..., log_bytes: _Optional[int] = ..., kv_bytes: _Optional[int] = ..., created_version: _Optional[int] = ..., has_removed_text: _Optional[bool] = ..., unerased_epochs: _Optional[_Iterable[int]] = ..., expires_at: _Optional[float] = ...) -> None: ...

class LogEntry(_message.Message):
    __slots__ = ("epoch", "sequence", "request_id", "payload", "references", "kv_bytes", "stray_keys", "removes_text", "expires_at")
    class ReferencesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    REFERENCES_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_FIELD_NUMBER: _ClassVar[int]
    STRAY_KEYS_FIELD_NUMBER: _ClassVar[int]
    REMOVES_TEXT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    sequence: int
    request_id: str
    payload: bytes
    references: _containers.ScalarMap[int, bytes]
    kv_bytes: int
    stray_keys: bytes
    removes_text: bool
    expires_at: float
    def __init__(self, epoch: _Optional[int] = ..., sequence: _Optional[int] = ..., request_id: _Optional[str] = ..., payload: _Optional[bytes] = ..., references: _Optional[_Mapping[int, bytes]] = ..., kv_bytes: _Optional[int] = ..., stray_keys: _Optional[bytes] = ..., removes_text: _Optional[bool] = ..., expires_at: _Optional[float] = ...) -> None: ...

class LogEntries(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[LogEntry]
    def __init__(self, entries: _Optional[_Iterable[_Union[LogEntry, _Mapping]]] = ...) -> None: ...

class Seal(_message.Message):
    __slots__ = ("log", "epoch", "roster_version")
    LOG_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ROSTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    log: LogName
    epoch: int
    roster_version: int
    def __init__(self, log: _Optional[_Union[LogName, _Mapping]] = ..., epoch: _Optional[int] = ..., roster_version: _Optional[int] = ...) -> None: ...

class LogPart(_message.Message):
    __slots__ = ("header", "kept_entries", "entry", "roster_version")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    KEPT_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    ROSTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    header: LogHeader
    kept_entries: int
    entry: LogEntry
    roster_version: int
    def __init__(self, header: _Optional[_Union[LogHeader, _Mapping]] = ..., kept_entries: _Optional[int] = ..., entry: _Optional[_Union[LogEntry, _Mapping]] = ..., roster_version: _Optional[int] = ...) -> None: ...

class Append(_message.Message):
    __slots__ = ("log", "entry")
    LOG_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    log: LogName
    entry: LogEntry
    def __init__(self, log: _Optional[_Union[LogName, _Mapping]] = ..., entry: _Optional[_Union[LogEntry, _Mapping]] = ...) -> None: ...
