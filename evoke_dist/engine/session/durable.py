"""A session's log, with the transcript and the search index that follow from it. Both change only by a commit."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoke_dist.api import limits
from evoke_dist.api.requests import Identity
from evoke_dist.engine.scheduler.needs import Lane, Offload
from evoke_dist.engine.session.change import Change, validating
from evoke_dist.engine.session.embedding import embed_blocks
from evoke_dist.engine.session.standing import StandingTurns
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.errors import QuotaError, SessionLengthError
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.store.interface import Storage
from evoke_dist.telemetry.machine import format_bytes

_KEPT_OUTCOMES = 256


@dataclass(frozen=True)
class Encoding:
    """How this engine's models turn text into tokens, embeddings and KV."""

    dialect: str  # as in Setup
    embedding_width: int
    token_bytes: Mapping[str, int]  # of KV, by codec
    standing_topics: NDArray[np.float32]  # for StandingTurns


class DurableSession:
    def __init__(self, storage: Storage, identity: Identity, encoding: Encoding, quota_bytes: int | None) -> None:
        """Becomes the log's only writer and replays it. This blocks, so it must run on a worker."""
        self._storage, (self.tenant, self.name), self._quota_bytes = storage, identity, quota_bytes
        self.encoding, self.index, self.transcript = encoding, SummaryIndex(encoding.embedding_width), Transcript()
        self.preamble_index = SummaryIndex(encoding.embedding_width)  # of a tiered system prompt and tools
        self.standing = StandingTurns(encoding.standing_topics)
        self.outcomes: OrderedDict[str, dict[str, Any]] = OrderedDict()  # by request id
        self.log = storage.open_log(*identity)
        for request_id, payload in self.log.read():
            with validating():
                self._apply(request_id, Change.decode(payload))

    async def check_room(self, context_tokens: int) -> None:
        """Raises if the session would grow past its limit, or its tenant past its quota."""
        if self._quota_bytes is None:
            return self._check_room(context_tokens, 0)
        await Offload(Lane.STORE, lambda: self._check_room(context_tokens, 0), abandonable=True)

    async def commit(self, request_id: str, change: Change) -> None:
        """Makes the change durable, then applies it. Once the write has begun, cancelling no longer stops it."""
        await embed_blocks([block for message in change.messages for block in message.blocks])
        await Offload(Lane.STORE, lambda: self._commit(request_id, change))

    def _commit(self, request_id: str, change: Change) -> None:
        transcript = self.transcript
        change.remaps = {span.id: span.key for span in transcript.rekeyed if span.key}
        gone, payload = [transcript.messages[id] for id in change.removed], change.encode()
        tokens = transcript.tokens + sum(each.tokens for each in change.messages) - sum(each.tokens for each in gone)
        if change.messages:
            self._check_room(tokens, len(payload))
        self.log.append(request_id, payload, change.references(gone), self._kv_bytes(tokens))
        transcript.rekeyed.clear()
        self._apply(request_id, change)

    def _check_room(self, context_tokens: int, log_bytes: int) -> None:
        if (growth := context_tokens - self.transcript.tokens) < 0:
            return
        if context_tokens > limits.SESSION_TOKENS:
            raise SessionLengthError(
                f"session {self.name!r} would have {context_tokens:,} tokens, and the limit is "
                f"{limits.SESSION_TOKENS:,}: remove a source, or begin another session"
            )
        if self._quota_bytes is not None:
            used_bytes, more_bytes = self._storage.stored_bytes(self.tenant), self._kv_bytes(growth) + log_bytes
            if used_bytes + more_bytes > self._quota_bytes:
                raise QuotaError(
                    f"tenant {self.tenant!r} stores {format_bytes(used_bytes)} of its quota of "
                    f"{format_bytes(self._quota_bytes)}, and this needs {format_bytes(more_bytes)} more: "
                    "delete a session"
                )

    def _kv_bytes(self, tokens: int) -> int:
        setup = self.transcript.setup
        return tokens * self.encoding.token_bytes[setup.codec if setup else "raw"]

    def _apply(self, request_id: str, change: Change) -> None:
        transcript = self.transcript
        for id in (*change.removed, *change.pins):
            self.index.remove(transcript.messages[id].blocks)
        for id in change.removed:
            self.standing.forget(transcript.messages[id])
        transcript.apply(change)
        if transcript.setup and transcript.setup.dialect == self.encoding.dialect:  # or they are about to be replaced
            added = [*change.messages, *(transcript.messages[id] for id in change.pins)]
            if transcript.preamble and transcript.preamble in added:
                added.remove(transcript.preamble)
                self.preamble_index = SummaryIndex(self.encoding.embedding_width)
                self.preamble_index.add([block for block in transcript.preamble.blocks if block.place.titles])
            self.index.add([block for message in added if not message.pinned for block in message.blocks])
            for reply in change.messages:
                if said := transcript.answered_by(reply):
                    self.standing.observe(said, reply)
        if change.outcome is not None:
            self.outcomes[request_id] = change.outcome
            if len(self.outcomes) > _KEPT_OUTCOMES:
                self.outcomes.popitem(last=False)
