"""Guesses which session a resent history continues. The engine checks each guess, so a wrong one is safe."""

import contextlib
import itertools
import logging
import operator
import re
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from evoke_client.api.requests import SessionOptions
from evoke_client.errors import EvokeError
from evoke_dist.api.history import TAIL_TURNS, History, Owner, after_trimming, has_tools, last_exchange_start
from evoke_dist.api.internal import Erase, FoundSessions, ListTurns, RoutedSessions, Submit
from evoke_dist.serving.running import result_of

PREFIX = "~http/"
_NAME = re.compile(rf"{PREFIX}(\w+)/\w+")
_TRIMMED_CANDIDATES = 4
_READ_AT_ONCE = 16
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Conversation:
    name: str
    opening: str  # a digest of its first turn
    keys: list[bytes] | None  # one for each turn; None until they have been read from the session's log
    used: float
    parent: str | None = None
    owner: Owner = field(default_factory=Owner)
    preamble_key: bytes = b""
    changes_preamble: bool = False  # it has gone on under another system prompt before
    busy: bool = False
    may_regenerate: bool = False  # its last reply is known not to be a stored response, so a new one may replace it
    open_call: str | None = None  # the id of that reply's first tool call
    tail: list[bytes] = field(default_factory=list)  # its entries in `Conversations._by_tail`


class _Sent(NamedTuple):
    """What conversations are matched against."""

    keys: list[bytes]
    earlier: list[bytes]  # all but the last
    opening: str
    owner: Owner
    preamble_key: bytes
    last_call: str | None  # the id of the first call in the last message that has any

    @staticmethod
    def of(history: History) -> "_Sent":
        keys = list(history.keys)
        last_call = next((each.calls[0].id for each in reversed(history.messages) if each.calls), None)
        return _Sent(keys, keys[:-1], _opening(keys[0]), history.owner, history.preamble_key, last_call)


class Conversations:
    """One tenant's conversations."""

    def __init__(self, submit: Submit, tenant: str, idle_seconds: float) -> None:
        self._submit, self._tenant, self._idle_seconds = submit, tenant, idle_seconds
        self._lock = threading.Lock()
        self._suffix = ""  # of new names; it does no harm once the stores are back
        self._by_name: dict[str, Conversation] = {}
        self._by_opening = defaultdict[str, list[Conversation]](list)
        self._by_tail = defaultdict[bytes, list[Conversation]](list)  # by each pair of adjacent turns near its end
        for name in submit(FoundSessions(tenant)).result():
            if match := _NAME.fullmatch(name):
                self._add(Conversation(name, match[1], None, time.monotonic()))
        self._from_before = list(self._by_name.values())  # a trimmed history may continue any of them

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    async def claim(self, history: History) -> Conversation:
        """An idle conversation that the turns continue, even if trimmed, or else a fork of the most similar one."""
        sent = _Sent.of(history)
        if sent.earlier:
            await self._read(self._by_opening.get(sent.opening, ()))
        if len(sent.earlier) > 1 and self._from_before and not self._most_similar(sent)[1]:
            await self._read([self._from_before.pop() for _ in self._from_before[:_READ_AT_ONCE]])
        if found := self._take(sent, knows_all=not sent.earlier):
            return found
        names = await result_of(self._submit(RoutedSessions(self._tenant, f"{PREFIX}{sent.opening}")))
        with self._lock:  # another server may have begun the conversation
            unknown = [name for name in names if name not in self._by_name]
            added = [self._add(Conversation(name, sent.opening, None, time.monotonic())) for name in unknown]
        await self._read(added)
        return cast(Conversation, self._take(sent, knows_all=True))

    def claim_fork(self, history: History, parent: Conversation) -> Conversation:
        """For a history that the engine did not let continue `parent`."""
        sent = _Sent.of(history)
        with self._lock:
            return _claimed(self._fork(sent.opening, parent), sent)

    def claim_new(self, history: History, suffix: str) -> Conversation:
        """For a history whose session may be on absent stores. It is read again."""
        sent = _Sent.of(history)
        with self._lock:
            self._suffix = suffix
            return _claimed(self._fork(sent.opening, None), sent)

    def claim_named(self, name: str, is_continued: bool) -> Conversation:
        """That conversation if it is idle and to be continued from its end, or else a fork of it."""
        with self._lock:
            found = self._by_name.get(name) or self._add(Conversation(name, name.split("/")[1], None, 0))
            found = found if is_continued and not found.busy else self._fork(found.opening, found)
            found.busy, found.keys = True, None
            return found

    @contextlib.contextmanager
    def holding(self, claimed: Conversation) -> Iterator[None]:
        claimed.may_regenerate = False
        try:
            yield
        except BaseException:
            claimed.keys = None  # the session may hold any part of the history
            claimed.changes_preamble = False
            raise
        finally:
            with self._lock:
                claimed.busy, claimed.used = False, time.monotonic()
                self._file(claimed)

    def expire(self) -> None:
        """Deletes the conversations that have been idle too long. If a client returns, its history is read again."""
        with self._lock:
            oldest = time.monotonic() - self._idle_seconds
            expired = [each for each in self._by_name.values() if not each.busy and each.used < oldest]
            for conversation in expired:
                self._remove(conversation)
        for conversation in expired:
            try:  # the engine keeps one that another server has used since
                options = SessionOptions(conversation.name, tenant=self._tenant)
                self._submit(Erase(options, self._idle_seconds)).result()
            except EvokeError as error:
                _log.warning("the idle session %s was not erased yet: %s", conversation.name, error)
                with self._lock:
                    if conversation.name not in self._by_name:
                        self._add(conversation)

    def forget(self, name: str) -> None:
        """For a session that was deleted, so that its history gets a new name if it comes again."""
        with self._lock:
            if name in self._by_name:
                self._remove(self._by_name[name])

    def _take(self, sent: _Sent, knows_all: bool) -> Conversation | None:
        """Without `knows_all`, it returns None where another server may have a better match."""
        with self._lock:
            similar, is_continued = self._most_similar(sent)
            found = (
                similar if is_continued else self._regenerated(sent) or _rewound(similar, sent) or self._trimmed(sent)
            )
            if found and has_tools(found.preamble_key) and not has_tools(sent.preamble_key):
                return _claimed(self._fork(sent.opening, found), sent)  # an agent wants a summary, and will go on
            if not knows_all and not (found and (found.preamble_key == sent.preamble_key or found.changes_preamble)):
                return None
            if found and found.preamble_key != sent.preamble_key:
                found.changes_preamble = True
            return _claimed(found or self._fork(sent.opening, similar), sent)

    def _most_similar(self, sent: _Sent) -> tuple[Conversation | None, bool]:
        """The conversation with the longest prefix in common, and whether it is idle and has nothing else."""

        def likeness(other: Conversation) -> tuple[int, bool, bool]:
            known = other.keys or []
            common = sum(itertools.takewhile(bool, map(operator.eq, known, sent.earlier)))
            return common, other.preamble_key == sent.preamble_key, 0 < common == len(known) and not other.busy

        ranked = [(likeness(other), other) for other in self._alike(sent)]
        best, found = max(ranked, key=operator.itemgetter(0), default=((0, False, False), None))
        common, has_preamble, is_continued = best
        has_twin = sum(each == best for each, _ in ranked) > 1
        if not common or (is_continued and has_twin and not has_preamble and not sent.owner.cache_key):
            return None, False  # twins differ only in text that the history lacks, so either may be a stranger's
        return found, is_continued

    def _regenerated(self, sent: _Sent) -> Conversation | None:
        """The conversation that has just answered these turns. A first message may be anybody's, so it has none."""
        idle = (each for each in self._alike(sent) if each.may_regenerate and not each.busy)
        answered = (each for each in idle if sent.earlier and (each.keys or [])[:-1] == sent.keys)
        return max(answered, key=lambda each: each.preamble_key == sent.preamble_key, default=None)

    def _trimmed(self, sent: _Sent) -> Conversation | None:
        """The conversation that has the history's latest turns, and the fewest after them, unless it has a twin."""
        hits = (each for pair in reversed(_pairs(sent.earlier)) for each in reversed(self._by_tail.get(pair, ())))
        own = dict.fromkeys(each for each in hits if each.owner == sent.owner and not each.busy)
        by_fit = defaultdict[tuple[int, int], list[Conversation]](list)
        for each in itertools.islice(own, _TRIMMED_CANDIDATES):
            known = each.keys or []
            if pairs := after_trimming(known, sent.earlier):
                by_fit[max(pairs), max(pairs.values()) - len(known)].append(each)
        if not by_fit:
            return None
        found, *twins = by_fit[max(by_fit)]
        return None if twins and not sent.owner.cache_key else found

    def _alike(self, sent: _Sent) -> Iterator[Conversation]:
        return (each for each in self._by_opening.get(sent.opening, ()) if each.owner == sent.owner)

    def _fork(self, opening: str, parent: Conversation | None) -> Conversation:
        name = f"{PREFIX}{opening}/{uuid.uuid4().hex[:16]}{self._suffix}"
        return self._add(Conversation(name, opening, [], 0, parent.name if parent else None))

    def _add(self, conversation: Conversation) -> Conversation:
        self._by_name[conversation.name] = conversation
        self._by_opening[conversation.opening].append(conversation)
        for pair in conversation.tail:
            self._by_tail[pair].append(conversation)
        return conversation

    def _remove(self, conversation: Conversation) -> None:
        del self._by_name[conversation.name]
        (alike := self._by_opening[conversation.opening]).remove(conversation)
        if not alike:
            del self._by_opening[conversation.opening]
        for pair in conversation.tail:
            self._by_tail[pair].remove(conversation)
            if not self._by_tail[pair]:
                del self._by_tail[pair]

    def _file(self, conversation: Conversation) -> None:
        """Indexes it by its present first and last turns."""
        if conversation.name in self._by_name and (keys := conversation.keys):
            self._remove(conversation)
            conversation.opening, conversation.tail = _opening(keys[0]), _pairs(keys[-TAIL_TURNS - 1 :])
            conversation.parent = None  # it has turns of its own now
            self._add(conversation)

    async def _read(self, conversations: Sequence[Conversation]) -> None:
        with self._lock:
            unread = [each for each in conversations if each.keys is None and not each.busy]
        if unread:
            call = ListTurns(SessionOptions(unread[0].name, tenant=self._tenant), [each.name for each in unread])
            listed = await result_of(self._submit(call))
            with self._lock:
                for conversation, stored in zip(unread, listed, strict=True):
                    if conversation.keys is None and not conversation.busy:
                        conversation.keys = stored.keys
                        conversation.owner = stored.owner
                        conversation.preamble_key = stored.preamble_key
                        self._file(conversation)


def _rewound(conversation: Conversation | None, sent: _Sent) -> Conversation | None:
    """The conversation, if the turns replace only its last exchange.

    An agent's do after it has asked for a summary, or has filled in a call's arguments. A request that leaves out an
    open call is itself such a side request.
    """
    if not conversation or conversation.busy or not conversation.may_regenerate:
        return None
    if conversation.open_call not in (None, sent.last_call):
        return None
    known = conversation.keys or []
    kept = len(known) - 1 if conversation.open_call else last_exchange_start(known)
    is_same = conversation.preamble_key == sent.preamble_key and known[:kept] == sent.earlier[:kept]
    return conversation if kept and is_same else None


def _claimed(conversation: Conversation, sent: _Sent) -> Conversation:
    conversation.busy = True
    conversation.keys = list(sent.keys)  # the caller adds the reply's
    conversation.owner = sent.owner
    conversation.preamble_key = sent.preamble_key
    return conversation


def _opening(key: bytes) -> str:
    return key[-8:].hex()


def _pairs(keys: Sequence[bytes]) -> list[bytes]:
    return list(map(operator.add, keys, keys[1:]))
