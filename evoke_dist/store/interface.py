"""The interface that an engine uses to reach the store pool. Importing it needs neither gRPC nor LMDB."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from evoke_dist.blocks.format import Buffer
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport.interface import Deliver


class SessionLog(Protocol):
    """A handle for writing one session's log. It stops working when another writer opens the same log."""

    has_removed_text: bool  # whether an entry with `removes_text` still awaits a `replace` that erases

    @property
    def has_unlogged_keys(self) -> bool:
        """Whether keys have been noted since the last entry."""

    def read(self) -> Iterator[tuple[str, bytes]]:
        """Yields the request id and the payload of each entry, oldest first."""

    def note_keys(self, keys: Iterable[bytes]) -> None:
        """Records that these blocks were computed or reused for the session. The next entry makes that durable."""

    def unused_keys(self) -> set[bytes]:
        """The keys that were noted or referred to, but are not referred to now."""

    def append(
        self,
        request_id: str,
        payload: bytes,
        references: Mapping[int, bytes],
        kv_bytes: int = 0,
        removes_text: bool = False,
        expires_at: float = 0.0,
    ) -> None:
        """Returns once the entry is durable. After any error except StoreFullError, the caller must reopen the log."""

    def replace(self, payloads: Iterable[bytes], erases: bool = False) -> None:
        """Atomically replaces all entries, and keeps their references. After an error, the log must be reopened.

        With `erases`, the new entries leave out the unused keys, and it begins an erasure as `delete` does.
        """

    def delete(self) -> None:
        """Begins an erasure. Unless `erase` confirms that soon, the router erases every block that no log refers to."""

    def erase(self, keys: Collection[bytes], confirms: bool = True) -> set[bytes]:
        """Erases those of these unused blocks that no other log refers to, and returns their keys. It never raises.

        If every store took part, and with `confirms`, it confirms the erasures that this handle has begun.
        """

    def is_current(self) -> bool:
        """Whether every replica confirms that no other writer has opened the log."""


class Storage(Protocol):
    """Stores KV blocks and session logs. Blocks are a cache: losing one costs only a recompute."""

    def put(self, blocks: Sequence[Buffer]) -> None:
        """Raises StoreError if no store took one of the blocks."""

    def has(self, keys: Sequence[BlockKey]) -> set[BlockKey]: ...

    def get(self, keys: Sequence[BlockKey], deliver: Deliver) -> None:
        """Calls `deliver` at most once for each block, possibly from other threads, and never after returning."""

    def moved_bytes(self) -> dict[str, int]:
        """Returns the bytes transferred, by transport name. After a fallback to gRPC, the name includes the reason."""

    def charge(self, tenant: str, more_bytes: int, quota_bytes: int) -> int:
        """Returns what counts toward the tenant's quota so far: its logs, and each session's KV in full, once.

        The figure may be a few seconds old, unless `more_bytes` would bring it near the quota.
        """

    def open_log(self, tenant: str, name: str) -> SessionLog:
        """Creates the log, or takes it over from its previous writer."""

    def erase_log(self, tenant: str, name: str) -> None:
        """Deletes the log without reading it, so this also works on a damaged log."""

    def has_expired(self, tenant: str, name: str) -> bool:
        """Whether the `expires_at` of the log's last entry has passed."""

    def peek_log(self, tenant: str, name: str) -> Iterator[bytes]:
        """Yields the payload of each entry, without taking the log over."""
