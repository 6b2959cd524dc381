"""The copies of session logs that one store keeps. They have their own LMDB file, and are never evicted."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
import xxhash

from evoke_client.errors import DamagedError, DiskError, FencedError, StoreError, StoreFullError, UnavailableError
from evoke_client.units import format_bytes
from evoke_dist.store.disk.database import LMDB_ERRORS, Database
from evoke_dist.store.disk.pages import PageReader
from evoke_dist.store.logs.keys import LogKeys
from evoke_dist.store.placement import log_id
from evoke_dist.transport import store_pb2 as pb

TABLES = HEADERS, ENTRIES = "headers", "entries"
_CHECKSUM_BYTES = _SEQUENCE_BYTES = 8
_FREED = pb.LogName()  # its header has the highest seal of all freed headers, which holds for every log without one


class LocalLogs:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.database = Database(folder, limit_bytes, *TABLES)
        self._lock = self.database.write_lock
        self._roster_version = 0  # installs from older rosters are refused
        self._tenant_bytes = Counter[str]()
        self._live = defaultdict[str, dict[bytes, pb.LogHeader]](dict)  # of the logs with entries, by tenant and id
        self._unerased: dict[bytes, pb.LogHeader] = {}  # by id
        self._written: list[pb.LogHeader] = []  # by the open write transaction
        self._changed: dict[bytes, pb.LogHeader] | None = None  # by id, once someone has asked
        self._index(self.headers())

    @property
    def used_bytes(self) -> int:
        with self._reading() as transaction:
            return self._used_bytes(transaction)

    def header(self, log: pb.LogName) -> pb.LogHeader:
        with self._reading() as transaction:
            return self._header(transaction, log)

    def headers(self) -> list[pb.LogHeader]:
        """Returns the headers that are not damaged."""
        return [header for _, header in self._all_headers() if header is not None]

    def live_headers(self, tenant: str) -> list[pb.LogHeader]:
        return list(self._live.get(tenant, {}).copy().values())

    def unerased_headers(self) -> list[pb.LogHeader]:
        """Of the logs that have removed text, or whose erasure is not confirmed."""
        return list(self._unerased.copy().values())

    def expired_headers(self, now: float) -> list[pb.LogHeader]:
        live = (header for tenant in list(self._live) for header in self.live_headers(tenant))
        return [header for header in live if 0 < header.expires_at <= now]

    def take_changed_headers(self) -> list[pb.LogHeader]:
        """Returns the headers that were written since the last call. The first call returns all."""
        with self._lock:
            changed = self._changed
            self._changed = {}
        return self.headers() if changed is None else list(changed.values())

    def refuse_rosters_before(self, version: int) -> None:
        """A writer with an older roster could put a log where no later group looks for it."""
        if version > self._roster_version:
            with self._lock:
                self._roster_version = max(self._roster_version, version)

    def tenant_bytes(self, tenant: str) -> int:
        """Returns this store's share of a tenant's usage. The shares of all stores add up to one copy."""
        return self._tenant_bytes[tenant]

    def check_file(self) -> bool:
        """Returns whether the LMDB file's structure is intact. If it is not, the database is marked as broken."""
        database = self.database
        try:
            with self._reading(), database.path.open("rb") as file:  # the transaction keeps pages from being reused
                with self._lock:
                    reader = PageReader(file, TABLES, thorough=True)
                if reader.check():
                    database.broken = True
        except OSError as error:
            raise DiskError(f"cannot read {database.path}: {error.strerror}") from None
        except DamagedError:
            if not database.broken:
                raise
        return not database.broken

    def verify(self) -> tuple[int, list[pb.LogHeader]]:
        """Reads every log. Returns the number of logs, and the headers of the damaged ones."""
        listed = [(id, header) for id, header in self._all_headers() if header is None or header.length]
        listed += [(id, None) for id in self._orphaned_ids()]
        return len(listed), [header or pb.LogHeader(id=id) for id, header in listed if not self._is_intact(header)]

    def entries(self, log: pb.LogName) -> list[pb.LogEntry]:
        return self.read_from(log, 0)[1]

    def read_from(self, log: pb.LogName, start: int) -> tuple[pb.LogHeader, list[pb.LogEntry]]:
        """Reads them in one transaction, because a compaction may replace all entries at any time."""
        with self._reading() as transaction:
            header = self._header(transaction, log)
            return header, [self._entry(transaction, log, at) for at in range(start, header.length)]

    def references(self, log: pb.LogName) -> list[bytes]:
        return list(LogKeys(self.entries(log)).referenced())

    def seal(self, log: pb.LogName, epoch: int) -> pb.LogHeader:
        with self._writing() as transaction:
            header = self._header(transaction, log)
            _check_epoch(header, epoch - 1)  # the new epoch must be higher, so two writers never share one
            header.sealed_epoch = epoch
            self._put_header(transaction, header)
            return header

    def install(
        self, new: pb.LogHeader, kept_entries: int, entries: Iterable[pb.LogEntry], roster_version: int = 0
    ) -> None:
        entries = list(entries)  # receive them before locking, so that a slow sender delays no other session
        with self._writing() as transaction:
            if 0 < roster_version < self._roster_version:
                raise UnavailableError(f"the stores have changed, and the writer of {new.log.name!r} has not heard yet")
            try:
                old = self._header(transaction, new.log)
            except DamagedError:
                old = pb.LogHeader(log=new.log)
            _check_epoch(old, new.epoch)
            new.log.tenant = new.log.tenant or old.log.tenant  # a tombstone that moves by its id has none
            if kept_entries > old.length or new.length != kept_entries + len(entries):
                raise StoreError(f"cannot install the log of session {new.log.name!r}: some entries are missing")
            self._truncate(transaction, log_id(new.log), kept_entries, old.length)
            new.unerased_epochs.extend({*old.unerased_epochs} - {*new.unerased_epochs})
            if kept_entries:
                new.log_bytes, new.kv_bytes = old.log_bytes, old.kv_bytes
                new.has_removed_text = old.has_removed_text
                new.expires_at = old.expires_at
                if kept_entries < old.length:
                    kept = [self._entry(transaction, new.log, sequence) for sequence in range(kept_entries)]
                    new.log_bytes, new.kv_bytes = sum(len(entry.payload) for entry in kept), kept[-1].kv_bytes
                    new.has_removed_text = any(entry.removes_text for entry in kept)
                    new.expires_at = kept[-1].expires_at
            for sequence, entry in enumerate(entries, kept_entries):
                self._put_entry(transaction, new, sequence, entry)
            new.sealed_epoch = new.epoch
            self._put_header(transaction, new)

    def append(self, log: pb.LogName, entry: pb.LogEntry) -> None:
        with self._writing() as transaction:
            header = self._header(transaction, log)
            _check_epoch(header, entry.epoch)
            if entry.sequence == header.length - 1 and self._entry(transaction, log, entry.sequence) == entry:
                return
            if (entry.epoch, entry.sequence) != (header.epoch, header.length) or header.deleted:
                raise FencedError(f"the log of session {log.name!r} has changed: cannot append entry {entry.sequence}")
            self._put_entry(transaction, header, entry.sequence, entry)
            header.length += 1
            self._put_header(transaction, header)

    def drop(self, log: pb.LogName, epoch: int) -> None:
        """Deletes a copy older than `epoch`, but keeps its seal. Raises FencedError if a later writer has sealed it."""
        with self._writing() as transaction:
            old = self._header(transaction, log)
            _check_epoch(old, epoch)
            if old.epoch < epoch:
                self._truncate(transaction, log_id(log), 0, old.length)
                left = pb.LogHeader(log=old.log, sealed_epoch=epoch, unerased_epochs=old.unerased_epochs)
                self._put_header(transaction, left)

    def confirm_erased(self, log: pb.LogName, epochs: Iterable[int]) -> None:
        with self._writing() as transaction:
            header = self._header(transaction, log)
            left = {*header.unerased_epochs}.difference(epochs)
            if len(left) < len(header.unerased_epochs):
                header.unerased_epochs[:] = left
                self._put_header(transaction, header)

    def record_missed_erasures(self, membership_version: int) -> None:
        """Has the pool look for erased data everywhere, as it does when an erasure was not finished."""
        with self._writing() as transaction:
            header = self._freed_header(transaction)
            header.unerased_epochs.append(membership_version)
            self._put_header(transaction, header)

    def free(self, listed: Iterable[pb.LogHeader]) -> None:
        """Deletes the headers that have no entries, and are still as they were listed."""
        listed = [each for each in listed if each.id != log_id(_FREED) and not (each.length or each.unerased_epochs)]
        with self._writing() as transaction:
            freed = self._freed_header(transaction)
            for header in listed:
                if _decode_header(header.id, transaction.get(header.id, b"", db=self._headers)) == header:
                    freed.sealed_epoch = max(freed.sealed_epoch, header.sealed_epoch)
                    transaction.delete(header.id, db=self._headers)
            self._put_header(transaction, freed)

    def drop_damaged(self, ids: Iterable[bytes]) -> None:
        """Deletes each of these logs whose header is damaged, with its entries."""
        with self._writing() as transaction:
            for id in ids:
                if _decode_header(id, transaction.get(id, b"", db=self._headers)) is None:
                    transaction.delete(id, db=self._headers)
                    self._truncate(transaction, id, 0)
                    self._unerased.pop(id, None)
                    self._written += (
                        pb.LogHeader(log=logs[id].log, id=id) for logs in self._live.values() if id in logs
                    )

    def close(self) -> None:
        self.database.close()

    @property
    def _headers(self) -> Any:
        return self.database.tables[HEADERS]

    @property
    def _entries(self) -> Any:
        return self.database.tables[ENTRIES]

    @contextmanager
    def _reading(self) -> Iterator[Any]:
        try:
            with self.database.reading() as transaction:
                yield transaction
        except LMDB_ERRORS as error:
            raise DamagedError(f"cannot read the session logs: {error}") from None

    @contextmanager
    def _writing(self) -> Iterator[Any]:
        try:
            with self._lock:
                self._written.clear()
                with self.database.writing() as transaction:
                    yield transaction
                self._index(self._written)
        except lmdb.MapFullError:
            raise self._full_error() from None
        except LMDB_ERRORS as error:
            raise DiskError(f"cannot write a session log: the disk is full or failing ({error})") from None

    def _index(self, headers: Iterable[pb.LogHeader]) -> None:
        for header in headers:
            if self._changed is not None:
                self._changed[header.id] = header
            if old := (live := self._live[header.log.tenant]).get(header.id):
                self._tenant_bytes.subtract(_quota_share(old))
            if header.length:
                live[header.id] = header
                self._tenant_bytes.update(_quota_share(header))
            else:
                live.pop(header.id, None)
            if header.has_removed_text or header.unerased_epochs:
                self._unerased[header.id] = header
            else:
                self._unerased.pop(header.id, None)

    def _all_headers(self) -> list[tuple[bytes, pb.LogHeader | None]]:
        with self._reading() as transaction:
            return [(id, _decode_header(id, value)) for id, value in transaction.cursor(self._headers)]

    def _orphaned_ids(self) -> list[bytes]:
        """Returns the ids of logs that have entries but no header. This happens when a header's key is damaged."""
        with self._reading() as transaction:
            known = set(transaction.cursor(self._headers).iternext(values=False))
            keys = transaction.cursor(self._entries).iternext(values=False)
            orphans = [key for key in keys if key[:-_SEQUENCE_BYTES] not in known]
            values = {key: transaction.get(key, b"", db=self._entries) for key in orphans}
            return sorted({key[:-_SEQUENCE_BYTES] for key in orphans if verify_checksum(key, values[key]) is not None})

    def _is_intact(self, header: pb.LogHeader | None) -> bool:
        try:
            return header is not None and self.entries(header.log) is not None
        except DamagedError:
            return False

    def _header(self, transaction: Any, log: pb.LogName) -> pb.LogHeader:
        value = transaction.get(id := log_id(log), db=self._headers)
        if value is None and not _seek(transaction.cursor(self._entries), id, 0):
            return pb.LogHeader(log=log, sealed_epoch=self._freed_header(transaction).sealed_epoch)
        if (body := verify_checksum(id, value or b"")) is None:
            raise DamagedError(f"the log of session {log.name!r} has a damaged header")
        if not (header := pb.LogHeader.FromString(body)).log.name:
            header.log.CopyFrom(log)
        return header

    def _freed_header(self, transaction: Any) -> pb.LogHeader:
        id = log_id(_FREED)
        return _decode_header(id, transaction.get(id, b"", db=self._headers)) or pb.LogHeader(log=_FREED)

    def _entry(self, transaction: Any, log: pb.LogName, sequence: int) -> pb.LogEntry:
        key = _entry_key(log_id(log), sequence)
        body = verify_checksum(key, transaction.get(key, b"", db=self._entries))
        if body is None:
            raise DamagedError(f"the log of session {log.name!r} is damaged at entry {sequence}")
        return pb.LogEntry.FromString(body)

    def _truncate(self, transaction: Any, id: bytes, length: int, old_length: int = 0) -> None:
        cursor = transaction.cursor(self._entries)
        missing = old_length - length
        while _seek(cursor, id, length):
            cursor.delete()
            missing -= 1
        if missing > 0:
            self._delete_misfiled(transaction)

    def _delete_misfiled(self, transaction: Any) -> None:
        """An entry whose key is damaged belongs to no log, and would keep its text for ever."""
        known = set(transaction.cursor(self._headers).iternext(values=False))
        keys = transaction.cursor(self._entries).iternext(values=False)
        for key in [key for key in keys if key[:-_SEQUENCE_BYTES] not in known]:
            if verify_checksum(key, transaction.get(key, b"", db=self._entries)) is None:
                transaction.delete(key, db=self._entries)

    def _put_header(self, transaction: Any, header: pb.LogHeader) -> None:
        id, kept = log_id(header.log), pb.LogHeader.FromString(header.SerializeToString())
        kept.id = kept.log.id = b""
        if not header.length:
            kept.log.name = ""
        transaction.put(id, _with_checksum(id, kept.SerializeToString()), db=self._headers)
        kept.id = id
        self._written.append(kept)

    def _put_entry(self, transaction: Any, header: pb.LogHeader, sequence: int, entry: pb.LogEntry) -> None:
        value = _with_checksum(key := _entry_key(log_id(header.log), sequence), entry.SerializeToString())
        if self._used_bytes(transaction) + len(value) > self.limit_bytes:
            raise self._full_error()
        transaction.put(key, value, db=self._entries)
        header.log_bytes, header.kv_bytes = header.log_bytes + len(entry.payload), entry.kv_bytes
        header.has_removed_text |= entry.removes_text
        header.expires_at = entry.expires_at

    def _used_bytes(self, transaction: Any) -> int:
        pages = transaction.stat(self._entries)
        return int(pages["psize"] * (pages["branch_pages"] + pages["leaf_pages"] + pages["overflow_pages"]))

    def _full_error(self) -> StoreFullError:
        return StoreFullError(
            f"the {format_bytes(self.limit_bytes)} for session logs is used up: delete a session, or raise log_bytes"
        )


def _check_epoch(header: pb.LogHeader, epoch: int) -> None:
    if epoch < header.sealed_epoch:
        raise FencedError(f"session {header.log.name!r} has been taken over by another writer")


def _entry_key(id: bytes, sequence: int) -> bytes:
    return id + sequence.to_bytes(_SEQUENCE_BYTES, "big")


def _seek(cursor: Any, id: bytes, sequence: int) -> bool:
    """Moves the cursor to this entry of the log, or to a later one. Returns False if there is none."""
    return bool(cursor.set_range(_entry_key(id, sequence)) and cursor.key().startswith(id))


def _quota_share(header: pb.LogHeader) -> dict[str, int]:
    """Returns what this copy counts against its tenant's quota. Job logs (`TENANT/...`) count for that tenant."""
    return {header.log.tenant.partition("/")[0]: (header.log_bytes + header.kv_bytes) // max(len(header.replicas), 1)}


def _decode_header(id: bytes, value: bytes) -> pb.LogHeader | None:
    if (body := verify_checksum(id, value)) is None:
        return None
    (header := pb.LogHeader.FromString(body)).id = id
    return header


def _with_checksum(key: bytes, body: bytes) -> bytes:
    """Prepends a checksum. It also covers the key, so a value that ends up under another key fails the check."""
    return xxhash.xxh3_64_digest(body, xxhash.xxh3_64_intdigest(key)) + body


def verify_checksum(key: bytes, value: bytes) -> bytes | None:
    """Returns the value without its checksum, or None if the checksum does not match."""
    body = value[_CHECKSUM_BYTES:]
    return body if xxhash.xxh3_64_digest(body, xxhash.xxh3_64_intdigest(key)) == value[:_CHECKSUM_BYTES] else None
