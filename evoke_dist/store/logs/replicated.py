"""A session's log on several stores, with one writer at a time.

An entry is acknowledged once every replica has synced it, so any one replica holds all that was acknowledged,
and sealing any one stops the old writer.
"""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from evoke_dist.errors import DamagedError, DiskError, EvokeError, FencedError, StoreFullError, UnavailableError
from evoke_dist.store.link import BULK_SECONDS, CONTROL_SECONDS, Link
from evoke_dist.store.members import Answers, Members
from evoke_dist.store.placement import log_id
from evoke_dist.transport import store_pb2 as pb

_SLOWEST_BYTES_PER_SECOND = 2 << 20

T = TypeVar("T")


class ReplicatedLog:
    def __init__(self, members: Members, log: pb.LogName, replicas: int | None = None, erases: bool = False) -> None:
        """Takes the log over: finds its newest copies, seals them, and fills a whole replica set.

        One that `erases` does not read them, so that even a damaged log can go.
        """
        self._members, self._log, self._erases = members, log, erases
        links, headers, damaged = self._survey()
        self.epoch = 1 + max(header.sealed_epoch for header in headers.values())
        newest = max(header.epoch for header in headers.values())
        wanted = replicas or min(members.roster.replicas, len(members.roster.addresses) + len(members.roster.absent))
        candidates = [link for link in members.ranked(log_id(log)) if link.store_id in headers.keys() | damaged]
        if len(candidates) < wanted:
            raise UnavailableError(f"{log.name!r} needs {wanted} stores for its log, and {len(candidates)} answer")
        self._replicas = candidates[:wanted]
        holders = [links[id] for id, header in headers.items() if header.epoch == newest > 0]

        seal = pb.Seal(log=log, epoch=self.epoch)
        involved = [link for link in dict.fromkeys(holders + self._replicas) if link.store_id not in damaged]
        sealed: dict[str, pb.LogHeader] = self._all(members.ask(involved, lambda link: link.call("SealLog", seal)))
        if max(header.epoch for header in (pb.LogHeader(), *sealed.values())) != newest:
            raise FencedError(f"session {log.name!r} is being taken over by another writer")
        self._entries: list[pb.LogEntry] | None
        self._entries, whole = self._longest_copy([] if erases else holders)
        self._length = len(self._entries)
        self._install(self._entries, whole, deleted=erases)
        # Former replicas give their copies up, but only now that the new set is whole.
        former = [links[id] for id, header in headers.items() if header.epoch and links[id] not in self._replicas]
        for error in members.ask(former, lambda link: link.call("DropLog", seal)).errors.values():
            if isinstance(error, FencedError):  # a rival that knows of other stores may have chosen none of this set
                raise error

    def read(self) -> Iterator[tuple[str, bytes]]:
        entries, self._entries = self._entries, None
        for entry in self._replicas[0].stream("ReadLog", self._log) if entries is None else entries:
            yield entry.request_id, entry.payload

    def append(self, request_id: str, payload: bytes, references: Mapping[int, bytes], kv_bytes: int = 0) -> None:
        self._entries = None
        entry = pb.LogEntry(
            epoch=self.epoch,
            sequence=self._length,
            request_id=request_id,
            payload=payload,
            references=references,
            kv_bytes=kv_bytes,
        )
        request, seconds = (
            pb.Append(log=self._log, entry=entry),
            CONTROL_SECONDS + len(payload) / _SLOWEST_BYTES_PER_SECOND,
        )
        answers = self._members.ask(self._replicas, lambda link: link.call("AppendLog", request, seconds))
        if answers.results and any(isinstance(error, StoreFullError) for error in answers.errors.values()):
            self._install([], {link.store_id for link in self._replicas})  # a refused turn must not come back later
        self._all(answers)
        self._length += 1

    def fill(self, entries: list[pb.LogEntry]) -> bool:
        """Gives an empty log all its entries at once. False if it has some."""
        if self._length:
            return False
        for sequence, entry in enumerate(entries):
            entry.epoch, entry.sequence = self.epoch, sequence
        self._entries, self._length = entries, len(entries)
        self._install(entries, set())
        return True

    def delete(self) -> None:
        self.epoch, self._length = self.epoch + 1, 0
        self._install([], set(), deleted=True)

    def _survey(self) -> tuple[dict[str, Link], dict[str, pb.LogHeader], set[str]]:
        """Every store's header, and the stores whose header is damaged: they count as silent, but may take a copy.

        Stores known to be silent are waited for only if they could hide the newest copy.
        """
        links, roster = self._members.links, self._members.roster
        headers: dict[str, pb.LogHeader] = {}
        errors: dict[str, EvokeError] = {}
        for asked in ([link for link in links.values() if link.responsive], list(links.values())):
            unasked = [link for link in asked if link.store_id not in headers | errors]
            answers = self._members.ask(unasked, lambda link: link.call("GetLogHeader", self._log))
            headers |= answers.results
            errors |= answers.errors
            silent = len(links) + len(roster.absent) - len(headers)
            damaged = {id for id, error in errors.items() if isinstance(error, DamagedError)}
            usable = (headers.keys() | damaged) - roster.draining
            if headers and silent < roster.log_copies and len(usable) >= min(roster.replicas, len(roster.serving)):
                return links, headers, damaged
        if self._erases and silent == len(damaged):
            return links, headers or {id: pb.LogHeader() for id in damaged}, damaged
        if len(damaged) >= roster.log_copies:
            raise errors[damaged.pop()]
        raise UnavailableError(
            f"cannot open {self._log.name!r} safely: {silent} of {len(headers) + silent} stores do not answer"
        )

    def _longest_copy(self, holders: list[Link]) -> tuple[list[pb.LogEntry], set[str]]:
        """The entries, and the stores that are known to have them all undamaged."""
        copies = self._members.ask(holders, lambda link: list(link.stream("ReadLog", self._log)))
        if holders and not copies.results:
            raise min(copies.errors.values(), key=lambda error: isinstance(error, DamagedError))  # one may yet answer
        longest = max(copies.results.values(), key=len, default=[])
        return longest, {id for id, entries in copies.results.items() if len(entries) == len(longest)}

    def _install(self, entries: list[pb.LogEntry], whole: set[str], deleted: bool = False) -> None:
        replicas = [link.store_id for link in self._replicas]
        header = pb.LogHeader(log=self._log, epoch=self.epoch, replicas=replicas, length=self._length, deleted=deleted)

        def install(link: Link) -> None:
            kept = self._length if link.store_id in whole else 0
            parts = [
                pb.LogPart(header=header, kept_entries=kept),
                *(pb.LogPart(entry=entry) for entry in entries[kept:]),
            ]
            link.call("InstallLog", iter(parts), BULK_SECONDS)

        self._all(self._members.ask(self._replicas, install))

    def _all(self, answers: Answers[T]) -> dict[str, T]:
        """A replica that has gone bad is no reason to give up, while the next attempt can do without it."""
        if len(answers.errors) < self._members.roster.log_copies:
            for error in answers.errors.values():
                if isinstance(error, DamagedError) or (isinstance(error, DiskError) and self._has_spare()):
                    raise UnavailableError(str(error))
        return answers.all()

    def _has_spare(self) -> bool:
        """A store that is being passed over may have room again. A seal is a write that finds out, and does no harm."""
        members, id = self._members, log_id(self._log)
        if len(members.ranked(id)) < len(self._replicas):
            seal, draining = pb.Seal(log=self._log, epoch=self.epoch), members.roster.draining
            spares = [link for name, link in members.links.items() if name not in draining]
            members.ask({*spares} - {*self._replicas}, lambda link: link.call("SealLog", seal))
        return len(members.ranked(id)) >= len(self._replicas)
