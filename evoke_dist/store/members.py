"""A client's view of the pool: which stores exist, and how to call several of them in parallel."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from evoke_client.errors import EvokeError
from evoke_dist.store import placement
from evoke_dist.store.interim import Interim
from evoke_dist.store.link import CONTROL_SECONDS, Link
from evoke_dist.transport import store_pb2 as pb

T = TypeVar("T")

_FORGET = "`evoke deploy --forget-absent-stores`"


@dataclass(frozen=True)
class Roster:
    addresses: Mapping[str, str]  # by store id
    replicas: int = 1  # the target number of copies of each block and log
    absent: frozenset[str] = frozenset()  # stores that may hold logs, but are not running
    log_copies: int = 1  # every log has at least this many copies; if as many stores are down, a log may be hidden
    draining: frozenset[str] = frozenset()  # stores that still serve reads, but get no new data
    secret: str = field(default="", repr=False)
    settled: frozenset[str] = frozenset()  # the stores over which the last repair spread the logs, unless they drain
    version: int = 0  # of the membership; 0 if the roster was not made from one
    lost_version: int = 0  # as in Membership
    object_store: str = ""  # the URL to which the pool is shipped
    is_recovering: bool = False  # the object store may have logs that the pool lacks
    refusal: str = ""  # why no log may be written: the pool does not own its object store
    interim: Interim | None = None
    is_interim_saved: bool = False  # by every running store, so that it outlives the router

    @property
    def serving(self) -> list[str]:
        return [id for id in self.addresses if id not in self.draining]

    @property
    def can_open_logs(self) -> bool:
        """Whether the running stores are enough for some log. In a large pool, others may still lack their group."""
        stores = len(self.addresses) + len(self.absent)
        fewest_absent = len(self.absent)
        if len(self.settled) >= self._group_size:  # a store that has joined since takes no absent one's place
            fewest_absent = self._group_size - len(self.settled - self.absent)
        return fewest_absent < self.log_copies and len(self.serving) >= min(self.replicas, stores)

    @property
    def new_name_suffix(self) -> str:
        """With this, a new name can be opened although stores are absent. It is empty if there is none."""
        if self.interim and self.is_interim_saved and self._of_interim(self.interim).can_open_logs:
            return self.interim.suffix
        return ""

    @property
    def advice(self) -> str:
        """For when absent stores hide logs."""
        if self.object_store:
            return f"The object store will take their place: by itself if it was current, or after {_FORGET}"
        return f"Start them again, or give up what only they have with {_FORGET}"

    @property
    def fewest_copies(self) -> int:
        """Of any log, an interim's too."""
        return min(self.log_copies, self.interim.log_copies) if self.interim else self.log_copies

    def hides_logs(self, answering: Collection[str]) -> bool:
        """Whether the stores other than these may have every copy of some log."""
        silent = {*self.addresses, *self.absent}.difference(answering)
        if self.interim and len(silent.intersection(self.interim.stores)) >= self.fewest_copies:
            return True
        return len(silent) >= self.log_copies

    def of_log(self, log_id: bytes) -> "Roster":
        """The pool as this log knows it. An interim's logs have never been on the stores that it began without."""
        return self._of_interim(self.interim) if self.interim and self.interim.has(log_id) else self

    def homes(self, key: bytes) -> list[str]:
        """Returns the ids of the stores that should hold this key."""
        return placement.ranked(key, self.serving)[: self.replicas]

    def group(self, log_id: bytes) -> list[str]:
        """Returns the stores, running or not, that may hold this log. Its replicas are a majority of a settled group.

        A store that has joined or begun to drain since the last repair widens the group, and takes nobody's place. The
        group therefore covers wherever any roster since that repair has put the log.
        """
        own = self.of_log(log_id)
        group, missing = [], self._group_size
        for id in placement.ranked(log_id, {*own.addresses, *own.absent}):
            group.append(id)
            if not (missing := missing - (id in own.settled)):
                break
        return group

    def hides_log(self, log_id: bytes, answering: Collection[str]) -> bool:
        """Whether the stores other than these may have every copy of this log."""
        return len(set(self.group(log_id)).difference(answering)) >= self.of_log(log_id).log_copies

    def writable(self, group: list[str]) -> list[str]:
        """Returns the stores of a group that may become replicas. They stay in the group after the next repair."""
        return [id for id in group if id not in self.draining][: self._group_size]

    def _of_interim(self, interim: Interim) -> "Roster":
        return dataclasses.replace(
            self,
            absent=self.absent.intersection(interim.stores),
            settled=self.settled.intersection(interim.first_stores),
            log_copies=self.fewest_copies,
            interim=None,
        )

    @property
    def _group_size(self) -> int:
        return 2 * max(self.replicas, self.log_copies) - 1


@dataclass
class CallResults(Generic[T]):
    results: dict[str, T] = field(default_factory=dict)  # by store id
    errors: dict[str, EvokeError] = field(default_factory=dict)

    def all(self) -> dict[str, T]:
        """Returns the results, or raises the first error if any call failed."""
        for error in self.errors.values():
            raise error
        return self.results


class Members:
    def __init__(self, roster: Roster, transport: str = "auto") -> None:
        self.links: dict[str, Link] = {}
        self.moved_bytes = Counter[str]()  # by transport
        self._transport = transport
        self._threads = ThreadPoolExecutor(64, "evoke-pool")
        self.update(roster)

    def update(self, roster: Roster) -> None:
        kept = {
            id: link
            for id, link in self.links.items()
            if (link.channel.address, link.channel.secret) == (roster.addresses.get(id), roster.secret)
        }
        self.links = {
            id: kept.get(id) or Link(id, address, roster.secret, self._transport, self.moved_bytes)
            for id, address in roster.addresses.items()
        }
        self.roster = roster

    def responsive(self) -> list[Link]:
        return [link for link in self.links.values() if link.responsive]

    def links_to(self, ids: Iterable[str]) -> list[Link]:
        """Leaves out the stores that are not running."""
        return list(filter(None, map(self.links.get, ids)))

    def ranked(self, key: bytes) -> list[Link]:
        """Returns the responsive stores that accept new data, sorted by preference for this key."""
        links, draining = self.links, self.roster.draining
        return [links[id] for id in placement.ranked(key, links) if links[id].responsive and id not in draining]

    def reachable(self, timeout_seconds: float = CONTROL_SECONDS, retry: bool = True) -> dict[Link, pb.Description]:
        """Pings the stores, so that a slow call can skip frozen ones. `retry` includes those that failed recently."""
        links = self.links
        asked = [link for link in links.values() if retry or link.responsive] or links.values()
        answers = self.ask(asked, lambda link: link.call("Describe", pb.Empty(), timeout_seconds))
        return {links[id]: description for id, description in sorted(answers.results.items())}

    def ask(self, links: Iterable[Link], call: Callable[[Link], T]) -> CallResults[T]:
        """Runs `call` for every link in parallel, and waits for all. The first one runs on the caller's thread."""
        answers = CallResults[T]()

        def attempt(link: Link) -> None:
            try:
                answers.results[link.store_id] = call(link)
            except EvokeError as error:
                answers.errors[link.store_id] = error

        links = list(links)
        others = [self._threads.submit(attempt, link) for link in links[1:]]
        try:
            for link in links[:1]:
                attempt(link)
        finally:
            for other in wait(others).done:
                other.result()
        return answers

    def close(self) -> None:
        self._threads.shutdown()
        for link in self.links.values():
            link.close()
