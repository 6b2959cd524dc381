"""Replicates a session's log over several stores, with one writer at a time.

An entry is acknowledged once every replica has synced it, so any one replica has all acknowledged entries. Each writer
has a higher epoch than the last. Sealing a replica with that epoch makes it reject the previous writer.
"""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from evoke_dist.errors import DamagedError, DiskError, EvokeError, FencedError, StoreFullError, UnavailableError
from evoke_dist.store.link import BULK_SECONDS, CONTROL_SECONDS, Link
from evoke_dist.store.members import CallResults, Members
from evoke_dist.store.placement import log_id
from evoke_dist.transport import store_pb2 as pb

_SLOWEST_BYTES_PER_SECOND = 2 << 20

T = TypeVar("T")


class ReplicatedLog:
    def __init__(self, members: Members, log: pb.LogName, replicas: int | None = None, erase: bool = False) -> None:
        """Takes the log over: finds its newest copies, seals them, and copies the log to a full set of replicas.

        With `erase`, it deletes the log without reading it, so that a damaged log can be deleted too.
        """
        self._members, self._log, self._erase = members, log, erase
        links, headers, damaged = self._fetch_headers()
        self.epoch = 1 + max(header.sealed_epoch for header in headers.values())
        newest = max(header.epoch for header in headers.values())
        wanted = replicas or min(members.roster.replicas, len(members.roster.addresses) + len(members.roster.absent))
        candidates = [link for link in members.ranked(log_id(log)) if link.store_id in headers.keys() | damaged]
        if len(candidates) < wanted:
            raise UnavailableError(f"{log.name!r} needs {wanted} stores for its log, but {len(candidates)} answer")
        self._replicas = candidates[:wanted]
        holders = [links[id] for id, header in headers.items() if header.epoch == newest > 0]

        seal = pb.Seal(log=log, epoch=self.epoch)
        involved = [link for link in dict.fromkeys(holders + self._replicas) if link.store_id not in damaged]
        sealed: dict[str, pb.LogHeader] = self._require_all(
            members.ask(involved, lambda link: link.call("SealLog", seal))
        )
        if max(header.epoch for header in (pb.LogHeader(), *sealed.values())) != newest:
            raise FencedError(f"session {log.name!r} is being taken over by another writer")
        self._entries: list[pb.LogEntry] | None
        self._entries, complete = self._longest_copy([] if erase else holders)
        self._length = len(self._entries)
        self._install(self._entries, complete, deleted=erase)
        # The former replicas drop their copies only now, when the new replicas have every entry.
        former = [links[id] for id, header in headers.items() if header.epoch and links[id] not in self._replicas]
        for error in members.ask(former, lambda link: link.call("DropLog", seal)).errors.values():
            if isinstance(error, FencedError):  # a competing writer with another roster may have chosen other replicas
                raise error

    def read(self) -> Iterator[tuple[str, bytes]]:
        entries, self._entries = self._entries, None
        for entry in self._replicas[0].stream("ReadLog", self._log) if entries is None else entries:
            yield entry.request_id, entry.payload

    def append(self, request_id: str, payload: bytes, references: Mapping[int, bytes], kv_bytes: int = 0) -> None:
        self._entries = None
        entry = pb.LogEntry(request_id=request_id, payload=payload, references=references, kv_bytes=kv_bytes)
        entry.epoch, entry.sequence = self.epoch, self._length
        request = pb.Append(log=self._log, entry=entry)
        seconds = CONTROL_SECONDS + len(payload) / _SLOWEST_BYTES_PER_SECOND
        answers = self._members.ask(self._replicas, lambda link: link.call("AppendLog", request, seconds))
        if answers.results and any(isinstance(error, StoreFullError) for error in answers.errors.values()):
            self._install([], {link.store_id for link in self._replicas})  # rolls the entry back on every replica
        self._require_all(answers)
        self._length += 1

    def fill(self, entries: list[pb.LogEntry]) -> bool:
        """Writes all the entries of an empty log at once. Returns False if the log is not empty."""
        if self._length:
            return False
        for sequence, entry in enumerate(entries):
            entry.epoch, entry.sequence = self.epoch, sequence
        self._entries, self._length = entries, len(entries)
        self._install(entries, set())
        return True

    def delete(self) -> None:
        self.epoch, self._length = self.epoch + 1, 0
        seal = pb.Seal(log=self._log, epoch=self.epoch)  # this fails if another writer has taken the log over
        self._require_all(self._members.ask(self._replicas, lambda link: link.call("SealLog", seal)))
        self._install([], set(), deleted=True)

    def _fetch_headers(self) -> tuple[dict[str, Link], dict[str, pb.LogHeader], set[str]]:
        """Returns the links, each store's header, and the ids of the stores whose header is damaged.

        A store with a damaged header counts as unreachable, but can still receive a copy. Stores that failed recently
        are asked only if the others are not enough to be sure of the newest copy.
        """
        links, roster = self._members.links, self._members.roster
        headers: dict[str, pb.LogHeader] = {}
        errors: dict[str, EvokeError] = {}
        for asked in ([link for link in links.values() if link.responsive], list(links.values())):
            unasked = [link for link in asked if link.store_id not in headers | errors]
            answers = self._members.ask(unasked, lambda link: link.call("GetLogHeader", self._log))
            headers |= answers.results
            errors |= answers.errors
            unreachable = len(links) + len(roster.absent) - len(headers)
            damaged = {id for id, error in errors.items() if isinstance(error, DamagedError)}
            usable = (headers.keys() | damaged) - roster.draining
            if headers and unreachable < roster.log_copies and len(usable) >= min(roster.replicas, len(roster.serving)):
                return links, headers, damaged
        if self._erase and unreachable == len(damaged):
            return links, headers or {id: pb.LogHeader() for id in damaged}, damaged
        if len(damaged) >= roster.log_copies:
            raise errors[damaged.pop()]
        raise UnavailableError(
            f"cannot open {self._log.name!r} safely: {unreachable} of {len(headers) + unreachable} stores do not answer"
        )

    def _longest_copy(self, holders: list[Link]) -> tuple[list[pb.LogEntry], set[str]]:
        """Returns the entries of the longest copy, and the ids of the stores that have all of them undamaged."""
        copies = self._members.ask(holders, lambda link: list(link.stream("ReadLog", self._log)))
        if holders and not copies.results:
            # Report damage only if every copy is damaged: an unreachable store may answer on a retry.
            raise min(copies.errors.values(), key=lambda error: isinstance(error, DamagedError))
        longest = max(copies.results.values(), key=len, default=[])
        return longest, {id for id, entries in copies.results.items() if len(entries) == len(longest)}

    def _install(self, entries: list[pb.LogEntry], complete: set[str], deleted: bool = False) -> None:
        replicas = [link.store_id for link in self._replicas]
        header = pb.LogHeader(log=self._log, epoch=self.epoch, replicas=replicas, length=self._length, deleted=deleted)

        def install(link: Link) -> None:
            kept = self._length if link.store_id in complete else 0
            parts = [pb.LogPart(header=header, kept_entries=kept)]
            parts += [pb.LogPart(entry=entry) for entry in entries[kept:]]
            link.call("InstallLog", iter(parts), BULK_SECONDS)

        self._require_all(self._members.ask(self._replicas, install))

    def _require_all(self, answers: CallResults[T]) -> dict[str, T]:
        """Raises if any call failed. The error is a retryable UnavailableError if a retry can avoid the bad replica."""
        if len(answers.errors) < self._members.roster.log_copies:
            for error in answers.errors.values():
                if isinstance(error, DamagedError) or (isinstance(error, DiskError) and self._has_spare_store()):
                    raise UnavailableError(str(error))
        return answers.all()

    def _has_spare_store(self) -> bool:
        """Whether enough stores can take the log. Recently failed ones are probed with a seal, a harmless write."""
        members, id = self._members, log_id(self._log)
        if len(members.ranked(id)) < len(self._replicas):
            seal, draining = pb.Seal(log=self._log, epoch=self.epoch), members.roster.draining
            spares = [link for name, link in members.links.items() if name not in draining]
            members.ask({*spares} - {*self._replicas}, lambda link: link.call("SealLog", seal))
        return len(members.ranked(id)) >= len(self._replicas)
