"""The store pool as an engine sees it. Importing this needs neither gRPC nor LMDB."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from evoke_dist.blocks.format import Buffer
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport.interface import Deliver


class SessionLog(Protocol):
    """The right to write one session's log, until another writer opens it."""

    def read(self) -> Iterator[tuple[str, bytes]]:
        """Each entry's request id and payload."""

    def append(self, request_id: str, payload: bytes, references: Mapping[int, bytes], kv_bytes: int = 0) -> None:
        """Durable on return. After any error but StoreFullError, the log must be opened again."""

    def delete(self) -> None: ...


class Storage(Protocol):
    """Blocks are a cache: a store that fails to take or give one costs a recompute, never an error."""

    def put(self, blocks: Sequence[Buffer]) -> None: ...

    def has(self, keys: Sequence[BlockKey]) -> set[BlockKey]: ...

    def get(self, keys: Sequence[BlockKey], deliver: Deliver) -> None:
        """Delivers each block at most once, perhaps from other threads, and none after returning."""

    def moved_bytes(self) -> dict[str, int]:
        """By transport. Where gRPC stands in for UCX, its name gives the reason."""

    def stored_bytes(self, tenant: str) -> int:
        """What the tenant's logs and their KV take, as one copy."""

    def open_log(self, tenant: str, name: str) -> SessionLog:
        """Creates the log or takes it over."""

    def erase_log(self, tenant: str, name: str) -> None:
        """Even a damaged one."""

    def peek_log(self, tenant: str, name: str) -> Iterator[bytes]:
        """Its entries' payloads, without taking it over."""
