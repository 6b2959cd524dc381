"""Replicates a session's log over a few stores of its group, with one writer at a time.

An entry is acknowledged once every replica has synced it, so any one replica has all acknowledged entries. Each writer
has a higher epoch than the last. Sealing a store with that epoch makes it reject the previous writer. A takeover seals
all but fewer than `log_copies` stores of the group, so it meets a replica, and any takeover that runs at the same time.
"""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeVar

from evoke_client.errors import DamagedError, DiskError, EvokeError, FencedError, StoreFullError, UnavailableError
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.store import interim
from evoke_dist.store.erasure import erase_blocks
from evoke_dist.store.link import BULK_SECONDS, CONTROL_SECONDS, QUICK_SECONDS, Link
from evoke_dist.store.logs.keys import LogKeys, split_keys
from evoke_dist.store.members import CallResults, Members, Roster
from evoke_dist.store.objects import bucket, segments
from evoke_dist.store.objects.segments import Segment
from evoke_dist.store.placement import log_id
from evoke_dist.transport import store_pb2 as pb

_SLOWEST_BYTES_PER_SECOND = 2 << 20
_EPOCH_BITS = 32  # the membership's version stands above them, so a copy on a store that was given up on never wins

T = TypeVar("T")


def newer_shipped_chain(roster: Roster, id: bytes, epoch: int) -> list[Segment]:
    """Returns the shipped log, if it is newer than the pool's copy of this epoch. Only a recovering pool asks."""
    if not roster.is_recovering:
        return []
    listed = segments.listing(bucket.shared(roster.object_store, bucket.QUICK_SECONDS), id)
    chain = segments.chain_of(listed.get(id, []))
    return chain if chain and chain[-1].epoch > epoch else []


def _require_stores(roster: Roster, log: pb.LogName) -> None:
    id = log_id(log)
    if interim.is_ahead(id, roster.version, {*roster.addresses, *roster.absent}):
        raise UnavailableError(f"the stores have changed, and the writer of {log.name!r} has not heard yet")
    if not roster.hides_log(id, roster.addresses):
        return
    group = roster.group(id)
    message = (
        f"cannot open {log.name!r} safely: {len(roster.absent.intersection(group))} of its {len(group)} stores are "
        f"absent, and may have a session of that name. {roster.advice}"
    )
    if not roster.new_name_suffix or log.name.endswith(roster.new_name_suffix):
        raise UnavailableError(message)
    error = interim.NeedsSuffixError(message)
    error.suffix = roster.new_name_suffix
    raise error


class ReplicatedLog:
    has_removed_text: bool

    def __init__(self, members: Members, log: pb.LogName, replicas: int | None = None, erase: bool = False) -> None:
        """Takes the log over: seals its group, finds its newest copy, and copies that to a full set of replicas.

        With `erase`, it deletes the log without reading it, so that a damaged log can be deleted too. Its blocks
        are not known then, so the erasure stays unconfirmed.
        """
        self._members, self._log, self._erase = members, log, erase
        self.id = log_id(log)
        self._require_ownership()
        whole_roster = members.roster
        _require_stores(whole_roster, log)
        self._roster = whole_roster.of_log(self.id)
        roster, self._group = self._roster, self._roster.group(self.id)
        links = {link.store_id: link for link in members.links_to(self._group)}
        headers, damaged = self._fetch_headers(links)
        shipped = newer_shipped_chain(roster, self.id, max(header.epoch for header in headers.values()))
        seals = [header.sealed_epoch for header in headers.values()] + [segment.epoch for segment in shipped]
        self.epoch = 1 + max(roster.version << _EPOCH_BITS, *seals)
        wanted = replicas or min(roster.replicas, len(roster.addresses) + len(roster.absent))
        answering = [links[id] for id in roster.writable(self._group) if id in headers.keys() | damaged]
        if len(candidates := [link for link in answering if link.responsive]) < wanted:
            raise UnavailableError(f"{log.name!r} needs {wanted} stores for its log, but {len(candidates)} answer")
        self._replicas = candidates[:wanted]
        sealed = self._seal_group([links[id] for id in headers.keys() - damaged], len(damaged) if erase else 0)
        copies = {id: header for id, header in sealed.items() if header.epoch}
        newest = max((header.epoch for header in copies.values()), default=0)
        if newest != max(header.epoch for header in headers.values()):
            raise FencedError(f"session {log.name!r} is being taken over by another writer")
        self._log = next((header.log for header in copies.values() if header.log.name), log)
        self._created_version = min((header.created_version for header in copies.values()), default=roster.version)
        holders = [links[id] for id, header in copies.items() if header.epoch == newest]
        self._entries: list[pb.LogEntry] | None
        self._entries, complete = self._longest_copy([] if erase or shipped else holders)
        if shipped:
            self._created_version = 0  # a lost store may return with a copy
            if not erase:
                self._log, self._entries = segments.read_chain(bucket.shared(roster.object_store), shipped)
        self._length = len(self._entries)
        self._track(self._entries)
        self._unlogged: set[bytes] = set()  # the noted keys that no entry has yet
        self._unerased_epochs: list[int] = []  # this writer's
        is_deleted = erase or (not log.name and not self._length and any(each.deleted for each in copies.values()))
        self._install(self.epoch, self._length, self._entries, complete, roster.version, is_deleted, erase)
        # The former replicas drop their copies only now, when the new replicas have every entry.
        replica_ids = {link.store_id for link in self._replicas}
        self._stale_stores = copies.keys() - replica_ids  # those that may have an older copy
        for error in self._drop_stale_copies():
            if isinstance(error, FencedError):  # a competing writer with another roster may have chosen other replicas
                raise error
        self._stale_stores |= {*self._group} - sealed.keys() - replica_ids

    @property
    def has_unlogged_keys(self) -> bool:
        return bool(self._unlogged)

    def read(self) -> Iterator[tuple[str, bytes]]:
        entries, self._entries = self._entries, None
        for entry in self._replicas[0].stream("ReadLog", self._log) if entries is None else entries:
            yield entry.request_id, entry.payload

    def note_keys(self, keys: Iterable[bytes]) -> None:
        self._unlogged |= set(keys) - self._keys.known

    def referenced_among(self, keys: set[BlockKey]) -> set[BlockKey]:
        """Any thread may call it."""
        known = keys & self._keys.known
        return known and known & self._keys.referenced()

    def unused_keys(self) -> set[bytes]:
        return (self._keys.known | self._unlogged) - self._keys.referenced()

    def append(
        self,
        request_id: str,
        payload: bytes,
        references: Mapping[int, bytes],
        kv_bytes: int = 0,
        removes_text: bool = False,
        expires_at: float = 0.0,
    ) -> None:
        self._require_ownership()
        self._entries = None
        entry = pb.LogEntry(request_id=request_id, payload=payload, references=references, kv_bytes=kv_bytes)
        entry.epoch, entry.sequence = self.epoch, self._length
        entry.removes_text = removes_text
        entry.expires_at = expires_at
        entry.stray_keys = b"".join(self._unlogged.difference(split_keys(b"".join(references.values()))))
        request = pb.Append(log=self._log, entry=entry)
        seconds = CONTROL_SECONDS + len(payload) / _SLOWEST_BYTES_PER_SECOND
        answers = self._members.ask(self._replicas, lambda link: link.call("AppendLog", request, seconds))
        if answers.results and any(isinstance(error, StoreFullError) for error in answers.errors.values()):
            self._install(self.epoch, self._length, [], {link.store_id for link in self._replicas})  # rolls it back
        self._require_all(answers)
        self._length += 1
        self._keys.apply(entry)
        self._unlogged.clear()
        self._kv_bytes = kv_bytes
        self._expires_at = expires_at
        self.has_removed_text |= removes_text

    def replace(self, payloads: Iterable[bytes], erases: bool = False) -> None:
        entries = [pb.LogEntry(payload=payload) for payload in payloads]
        last = entries[-1]
        last.references.update(self._keys.references)
        last.kv_bytes = self._kv_bytes
        last.expires_at = self._expires_at
        if not erases:
            last.stray_keys = b"".join(self.unused_keys())
            last.removes_text = self.has_removed_text
        self._rewrite(entries, erases=erases)
        self.has_removed_text = last.removes_text

    def fill(self, entries: list[pb.LogEntry]) -> bool:
        """Writes all the entries of an empty log at once. Returns False if the log is not empty."""
        if self._length:
            return False
        self._rewrite(entries)
        self._track(entries)
        return True

    def delete(self) -> None:
        self._rewrite([], deleted=True, erases=True)
        self._keys.references.clear()

    def erase(self, keys: Collection[bytes], confirms: bool = True) -> set[bytes]:
        erased = erase_blocks(self._members, self._log, list(keys))
        if erased.is_complete and confirms:
            self._keys.known.difference_update(keys)
            self._unlogged.difference_update(keys)
            if self._unerased_epochs:
                self._confirm_erased()
        return erased.keys

    def is_current(self) -> bool:
        if not all(link.responsive for link in self._replicas):
            return False
        answers = self._members.ask(self._replicas, lambda link: link.call("GetLogHeader", self._log, QUICK_SECONDS))
        return not answers.errors and all(
            each.epoch == each.sealed_epoch == self.epoch for each in answers.results.values()
        )

    def _require_ownership(self) -> None:
        if refusal := self._members.roster.refusal:
            raise UnavailableError(refusal)

    def _track(self, entries: list[pb.LogEntry]) -> None:
        self._keys = LogKeys(entries)
        self._kv_bytes = entries[-1].kv_bytes if entries else 0
        self._expires_at = entries[-1].expires_at if entries else 0.0
        self.has_removed_text = any(entry.removes_text for entry in entries)

    def _drop_stale_copies(self) -> list[EvokeError]:
        links = [link for link in self._members.links_to(self._stale_stores) if link.responsive]
        answers = self._members.ask(links, lambda link: link.call("DropLog", self._seal(self.epoch)))
        self._stale_stores -= answers.results.keys()
        return list(answers.errors.values())

    def _confirm_erased(self) -> None:
        """Unless it succeeds, the replicas go on listing the erasure, and the router finishes it."""
        self._drop_stale_copies()
        if not self._stale_stores:
            done = pb.LogHeader(log=self._log, unerased_epochs=self._unerased_epochs)
            self._members.ask(self._replicas, lambda link: link.call("ConfirmErased", done))
            self._unerased_epochs = []

    def _rewrite(self, entries: list[pb.LogEntry], deleted: bool = False, erases: bool = False) -> None:
        """It takes a new epoch, because two copies of one epoch must differ only in length."""
        self._require_ownership()
        seal = self._seal(self.epoch + 1)  # this fails if another writer has taken the log over
        self._require_all(self._members.ask(self._replicas, lambda link: link.call("SealLog", seal)))
        for sequence, entry in enumerate(entries):
            entry.epoch, entry.sequence = seal.epoch, sequence
        self._install(seal.epoch, len(entries), entries, set(), deleted=deleted, erases=erases)
        if erases:
            self._unerased_epochs.append(seal.epoch)
        self.epoch, self._length, self._entries = seal.epoch, len(entries), None

    def _seal(self, epoch: int) -> pb.Seal:
        return pb.Seal(log=self._log, epoch=epoch, roster_version=self._roster.version)

    def _fetch_headers(self, links: dict[str, Link]) -> tuple[dict[str, pb.LogHeader], set[str]]:
        """Returns the header that each store of the group has, and the ids of the stores whose header is damaged.

        A store with a damaged header counts as unreachable, but can still receive a copy. Stores that failed recently,
        or are slow, are waited for only if the others are not enough to be sure of the newest copy.
        """
        roster, headers, damaged = self._roster, dict[str, pb.LogHeader](), dict[str, EvokeError]()
        for seconds in (QUICK_SECONDS, CONTROL_SECONDS):
            unknown = [link for id, link in links.items() if id not in headers.keys() | damaged.keys()]
            asked = [link for link in unknown if link.responsive or seconds == CONTROL_SECONDS]
            ask = functools.partial(Link.call, method="GetLogHeader", request=self._log, timeout_seconds=seconds)
            answers = self._members.ask(asked, ask)
            headers |= answers.results
            damaged |= {id: error for id, error in answers.errors.items() if isinstance(error, DamagedError)}
            unreachable = len(self._group) - len(headers)
            usable = (headers.keys() | damaged.keys()) & {*roster.writable(self._group)}
            if headers and unreachable < roster.log_copies and len(usable) >= min(roster.replicas, len(roster.serving)):
                return headers, set(damaged)
        if self._erase and damaged and unreachable == len(damaged):
            return headers or {id: pb.LogHeader() for id in damaged}, set(damaged)
        if len(damaged) >= roster.log_copies:
            raise damaged.popitem()[1]
        raise UnavailableError(
            f"cannot open {self._log.name!r} safely: {unreachable} of {len(self._group)} stores do not answer"
        )

    def _seal_group(self, links: list[Link], excused: int) -> dict[str, pb.LogHeader]:
        """Returns the sealed headers. A store that is not to be a replica may fail, if enough others do not."""
        answers = self._members.ask(links, lambda link: link.call("SealLog", self._seal(self.epoch)))
        if (
            len(self._group) - len(answers.results) - excused >= self._roster.log_copies
            or any(link.store_id in answers.errors for link in self._replicas)
            or any(isinstance(error, FencedError) for error in answers.errors.values())
        ):
            self._require_all(answers)
        return answers.results

    def _longest_copy(self, holders: list[Link]) -> tuple[list[pb.LogEntry], set[str]]:
        """Returns the entries of the longest copy, and the ids of the stores that have all of them undamaged."""
        copies = self._members.ask(holders, lambda link: list(link.stream("ReadLog", self._log)))
        if holders and not copies.results:
            # Report damage only if every copy is damaged: an unreachable store may answer on a retry.
            raise min(copies.errors.values(), key=lambda error: isinstance(error, DamagedError))
        longest = max(copies.results.values(), key=len, default=[])
        return longest, {id for id, entries in copies.results.items() if len(entries) == len(longest)}

    def _install(
        self,
        epoch: int,
        length: int,
        entries: list[pb.LogEntry],
        complete: set[str],
        roster_version: int = 0,
        deleted: bool = False,
        erases: bool = False,
    ) -> None:
        """The replicas in `complete` keep their own first `length` entries. Only a takeover needs a current roster."""
        header = pb.LogHeader(log=self._log, epoch=epoch, length=length, deleted=deleted)
        header.created_version = self._created_version
        if erases:
            header.unerased_epochs.append(epoch)
        header.replicas.extend(link.store_id for link in self._replicas)

        def install(link: Link) -> None:
            kept = length if link.store_id in complete else 0
            parts = [pb.LogPart(header=header, kept_entries=kept, roster_version=roster_version)]
            parts += [pb.LogPart(entry=entry) for entry in entries[kept:]]
            link.call("InstallLog", iter(parts), BULK_SECONDS)

        self._require_all(self._members.ask(self._replicas, install))

    def _require_all(self, answers: CallResults[T]) -> dict[str, T]:
        """Raises if any call failed. The error is a retryable UnavailableError if a retry can avoid the bad replica."""
        if len(answers.errors) < self._members.roster.of_log(self.id).log_copies:
            for error in answers.errors.values():
                if isinstance(error, DamagedError) or (isinstance(error, DiskError) and self._has_spare_store()):
                    raise UnavailableError(str(error))
        return answers.all()

    def _has_spare_store(self) -> bool:
        """Whether enough stores can take the log. Recently failed ones are probed with a seal, a harmless write."""
        group = (roster := self._members.roster).group(log_id(self._log))
        writable, seal = self._members.links_to(roster.writable(group)), self._seal(self.epoch + 1)
        if sum(link.responsive for link in writable) < len(self._replicas):
            self._members.ask({*writable} - {*self._replicas}, lambda link: link.call("SealLog", seal))
        return sum(link.responsive for link in writable) >= len(self._replicas)
