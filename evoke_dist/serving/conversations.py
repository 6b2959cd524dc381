"""Guesses which session a resent history continues. The engine checks every message, so a wrong guess is safe."""

import contextlib
import itertools
import logging
import operator
import re
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from evoke_dist.api.requests import ChatMessage, SessionOptions
from evoke_dist.blocks.keys import digest
from evoke_dist.engine.calls import Delete, ListTurns
from evoke_dist.errors import EvokeError
from evoke_dist.serving.backend import Backend, result_of

PREFIX = "~http/"
_NAME = re.compile(rf"{PREFIX}(\w+)/\w+")
_THINKING = re.compile(r"\A.*</think>", re.DOTALL)
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Conversation:
    name: str
    digests: list[bytes] | None  # one for each turn; None until they have been read from the session's log
    used: float
    parent: str | None = None
    busy: bool = False

    def add_reply(self, text: str, calls: bool) -> None:
        self.digests = [*(self.digests or ()), digest_of("assistant", text, calls)]


class Conversations:
    """One tenant's conversations."""

    def __init__(self, backend: Backend, tenant: str, idle_seconds: float) -> None:
        self._backend, self._tenant, self._idle_seconds = backend, tenant, idle_seconds
        self._lock = threading.Lock()
        self._by_opening = defaultdict[str, list[Conversation]](list)
        for name in backend.sessions(tenant):
            if match := _NAME.fullmatch(name):
                self._by_opening[match[1]].append(Conversation(name, None, time.monotonic()))

    @contextlib.asynccontextmanager
    async def claimed(self, messages: Sequence[ChatMessage]) -> AsyncIterator[Conversation]:
        """Gives an idle conversation that the messages continue, or else a new one forked from the most similar."""
        digests = [digest_of(sent.role, sent.text, bool(sent.calls)) for sent in messages]
        opening = digests[0].hex()
        await self._read(opening if len(digests) > 1 else "")
        with self._lock:

            def likeness(other: Conversation) -> tuple[int, bool]:
                known = other.digests or []
                common = sum(itertools.takewhile(bool, map(operator.eq, known, digests[:-1])))
                return common, 0 < common == len(known) and not other.busy

            best = max(self._by_opening[opening], key=likeness, default=None)
            if best is None or not likeness(best)[1]:
                parent = best.name if best and likeness(best)[0] else None
                best = Conversation(f"{PREFIX}{opening}/{uuid.uuid4().hex[:16]}", [], 0, parent)
                self._by_opening[opening].append(best)
            best.busy = True
        try:
            best.digests = digests  # the caller adds the reply's
            yield best
        except BaseException:
            best.digests = None  # the session may hold any part of the history
            raise
        finally:
            best.busy, best.used = False, time.monotonic()

    def expire(self) -> None:
        """Deletes the conversations that have been idle too long. If a client returns, its history is read again."""
        with self._lock:
            oldest, expired = time.monotonic() - self._idle_seconds, []
            for opening, alike in list(self._by_opening.items()):
                expired += (gone := [each for each in alike if not each.busy and each.used < oldest])
                alike[:] = [each for each in alike if each not in gone]
                if not alike:
                    del self._by_opening[opening]
        for conversation in expired:
            try:
                self._backend.submit(Delete(SessionOptions(conversation.name, tenant=self._tenant))).result()
            except EvokeError as error:  # the next server to start finds it again
                _log.warning("the idle session %s was not erased: %s", conversation.name, error)

    async def _read(self, opening: str) -> None:
        with self._lock:
            unread = [each for each in self._by_opening.get(opening, ()) if each.digests is None and not each.busy]
        if unread:
            call = ListTurns(SessionOptions(unread[0].name, tenant=self._tenant), [each.name for each in unread])
            outlines = await result_of(self._backend.submit(call))
            for conversation, turns in zip(unread, outlines, strict=True):
                if conversation.digests is None:
                    conversation.digests = [digest_of(*turn) for turn in turns]


def digest_of(role: str, text: str, calls: bool = False) -> bytes:
    """A turn's digest. Tool calls and results count without their text, which the template rewrites."""
    if calls or role == "tool":
        text = ""
    return digest(role.encode(), (_THINKING.sub("", text) if role == "assistant" else text).strip().encode())[:8]
