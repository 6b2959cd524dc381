"""One store's copies of session logs. They have their own space, and are never evicted."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
import xxhash

from evoke_dist.blocks.keys import KEY_BYTES
from evoke_dist.errors import FencedError, StoreError, StoreFullError
from evoke_dist.machine import format_bytes
from evoke_dist.store.database import open_database
from evoke_dist.store.placement import log_id
from evoke_dist.transport import store_pb2 as pb

_CHECKSUM_BYTES = 8


class Logs:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._environment, self._headers, self._entries = open_database(folder, limit_bytes, "headers", "entries")
        self._lock = threading.Lock()

    @property
    def used_bytes(self) -> int:
        with self._environment.begin() as transaction:
            return self._used_bytes(transaction)

    def header(self, log: pb.LogName) -> pb.LogHeader:
        with self._environment.begin() as transaction:
            return self._header(transaction, log)

    def headers(self) -> list[pb.LogHeader]:
        with self._environment.begin(self._headers) as transaction:
            bodies = [_checked(value) for _, value in transaction.cursor()]
        return [pb.LogHeader.FromString(body) for body in bodies if body is not None]

    def entries(self, log: pb.LogName) -> Iterator[pb.LogEntry]:
        for sequence in range(self.header(log).length):
            with self._environment.begin() as transaction:  # a long reader would make the file grow
                entry = self._entry(transaction, log, sequence)
            yield entry

    def references(self, log: pb.LogName) -> list[bytes]:
        latest: dict[int, bytes] = {}
        for entry in self.entries(log):
            latest.update(entry.references)
        return [keys[at : at + KEY_BYTES] for keys in latest.values() for at in range(0, len(keys), KEY_BYTES)]

    def seal(self, log: pb.LogName, epoch: int) -> pb.LogHeader:
        with self._writing() as transaction:
            header = self._header(transaction, log)
            _check_epoch(header, epoch - 1)  # two writers never share an epoch
            header.sealed_epoch = epoch
            self._put_header(transaction, header)
            return header

    def install(self, new: pb.LogHeader, kept_entries: int, entries: Iterable[pb.LogEntry]) -> None:
        entries = list(entries)  # a slow sender must not hold up other sessions
        with self._writing() as transaction:
            old = self._header(transaction, new.log)
            _check_epoch(old, new.epoch)
            if kept_entries > old.length or new.length != kept_entries + len(entries):
                raise StoreError(f"the copy of session {new.log.name!r} is not whole")
            self._truncate(transaction, old, kept_entries)
            for sequence, entry in enumerate(entries, kept_entries):
                self._put_entry(transaction, new.log, sequence, entry)
            new.sealed_epoch = new.epoch
            self._put_header(transaction, new)

    def append(self, log: pb.LogName, entry: pb.LogEntry) -> None:
        with self._writing() as transaction:
            header = self._header(transaction, log)
            _check_epoch(header, entry.epoch)
            if entry.sequence == header.length - 1 and self._entry(transaction, log, entry.sequence) == entry:
                return
            if (entry.epoch, entry.sequence) != (header.epoch, header.length) or header.deleted:
                raise FencedError(f"session {log.name!r} has moved on: entry {entry.sequence} does not follow its log")
            self._put_entry(transaction, log, entry.sequence, entry)
            header.length += 1
            self._put_header(transaction, header)

    def drop(self, log: pb.LogName, epoch: int) -> None:
        """Forgets a copy older than `epoch`, but not the seal."""
        with self._writing() as transaction:
            old = self._header(transaction, log)
            if old.epoch < epoch:
                self._truncate(transaction, old, 0)
                self._put_header(transaction, pb.LogHeader(log=log, sealed_epoch=max(epoch, old.sealed_epoch)))

    def close(self) -> None:
        self._environment.close()

    @contextmanager
    def _writing(self) -> Iterator[Any]:
        try:
            with self._lock, self._environment.begin(write=True) as transaction:
                yield transaction
        except lmdb.MapFullError:
            raise self._full() from None
        except lmdb.Error as error:
            raise StoreError(f"cannot write the session log: {error}") from None

    def _header(self, transaction: Any, log: pb.LogName) -> pb.LogHeader:
        value = transaction.get(log_id(log), db=self._headers)
        if value is None:
            return pb.LogHeader(log=log)
        if (body := _checked(value)) is None:
            raise StoreError(f"the log of session {log.name!r} has a damaged header")
        return pb.LogHeader.FromString(body)

    def _entry(self, transaction: Any, log: pb.LogName, sequence: int) -> pb.LogEntry:
        body = _checked(transaction.get(_entry_key(log, sequence), b"", db=self._entries))
        if body is None:
            raise StoreError(f"the log of session {log.name!r} is damaged at entry {sequence}")
        return pb.LogEntry.FromString(body)

    def _truncate(self, transaction: Any, header: pb.LogHeader, length: int) -> None:
        for sequence in range(length, header.length):
            transaction.delete(_entry_key(header.log, sequence), db=self._entries)

    def _put_header(self, transaction: Any, header: pb.LogHeader) -> None:
        transaction.put(log_id(header.log), _with_checksum(header.SerializeToString()), db=self._headers)

    def _put_entry(self, transaction: Any, log: pb.LogName, sequence: int, entry: pb.LogEntry) -> None:
        value = _with_checksum(entry.SerializeToString())
        if self._used_bytes(transaction) + len(value) > self.limit_bytes:
            raise self._full()
        transaction.put(_entry_key(log, sequence), value, db=self._entries)

    def _used_bytes(self, transaction: Any) -> int:
        pages = transaction.stat(self._entries)
        return int(pages["psize"] * (pages["branch_pages"] + pages["leaf_pages"] + pages["overflow_pages"]))

    def _full(self) -> StoreFullError:
        return StoreFullError(
            f"the {format_bytes(self.limit_bytes)} for session logs is used up: delete a session, or raise log_bytes"
        )


def _check_epoch(header: pb.LogHeader, epoch: int) -> None:
    if epoch < header.sealed_epoch:
        raise FencedError(f"session {header.log.name!r} has been taken over by another writer")


def _entry_key(log: pb.LogName, sequence: int) -> bytes:
    return log_id(log) + sequence.to_bytes(8, "big")


def _with_checksum(body: bytes) -> bytes:
    return xxhash.xxh3_64_digest(body) + body


def _checked(value: bytes) -> bytes | None:
    body = value[_CHECKSUM_BYTES:]
    return body if xxhash.xxh3_64_digest(body) == value[:_CHECKSUM_BYTES] else None
