"""A session's log, with the transcript and the search index that follow from it. Both change only by a commit."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoke_client.api import limits
from evoke_client.api.requests import Identity
from evoke_client.errors import EvokeError, QuotaError, SessionLengthError
from evoke_client.units import format_bytes
from evoke_dist.context.catalog import Catalog
from evoke_dist.context.standing import Standing
from evoke_dist.engine.scheduler.needs import Lane, Offload
from evoke_dist.engine.session.change import CACHES_ID, Change, validating
from evoke_dist.engine.session.embedding import embed_blocks
from evoke_dist.engine.session.snapshot import snapshot
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.store.interface import Storage

_KEPT_OUTCOMES = 256
_SPANS_PER_ENTRY = 4  # replaying an entry costs about as much as replaying this many spans
_LEAST_WASTE_SPANS = 128
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoding:
    """How this engine's models turn text into tokens, embeddings and KV."""

    dialect: str  # as in Setup
    embedding_width: int
    token_bytes: Mapping[str, int]  # of KV, by codec
    standing_topics: NDArray[np.float32]  # for Standing


class DurableSession:
    def __init__(self, storage: Storage, identity: Identity, encoding: Encoding, quota_bytes: int | None) -> None:
        """Becomes the log's only writer and replays it. This blocks, so it must run on a worker."""
        self._storage, (self.tenant, self.name), self._quota_bytes = storage, identity, quota_bytes
        self.identity = identity
        self.encoding, self.index, self.transcript = encoding, SummaryIndex(encoding.embedding_width), Transcript()
        self.preamble_index = SummaryIndex(encoding.embedding_width)  # of a tiered system prompt and tools
        self.catalog = Catalog(Standing(encoding.standing_topics))
        self.outcomes: OrderedDict[str, dict[str, Any]] = OrderedDict()  # by request id
        self.has_removed_text = False  # whether the log or the stores may have text that the session has not
        self.unsettled_at: float | None = None  # since when it has had that, or keys that the log lacks
        self._creator: str | None = None  # the request that all entries come from, while it has no outcome
        self._computed_keys: Callable[[], Iterable[bytes]] = tuple  # by the running request
        self._waste_spans = 0  # what replaying the log costs beyond replaying a snapshot
        self._writing = threading.Lock()
        self.log = storage.open_log(*identity)
        for request_id, payload in self.log.read():
            with validating():
                self._apply(request_id, Change.decode(payload))
        if self.log.has_removed_text:
            self._note_removal()

    def was_begun_by(self, request_id: str) -> bool:
        """Whether this request has created the session, and has not been acknowledged."""
        return self._creator == request_id

    def unused_keys(self) -> set[bytes]:
        """Of the blocks that were computed for the session, and that it does not need."""
        return self.log.unused_keys() - {span.key for span in self.transcript.rekeyed}

    @contextmanager
    def computing(self, keys: Callable[[], Iterable[bytes]]) -> Iterator[None]:
        """Records the blocks that a request saves or reuses, so that they are erased even if no message keeps them."""
        self._computed_keys = keys
        try:
            yield
        finally:
            self._computed_keys = tuple
            self.log.note_keys(keys())
            if self.log.has_unlogged_keys:
                self.unsettled_at = self.unsettled_at or time.monotonic()

    async def check_room(self, context_tokens: int) -> None:
        """Raises if the session would grow past its limit, or its tenant past its quota."""
        if self._quota_bytes is None:
            return self._check_room(context_tokens, 0)
        await Offload(Lane.STORE, lambda: self._check_room(context_tokens, 0), abandonable=True)

    async def commit(self, request_id: str, change: Change) -> None:
        """Makes the change durable, then applies it. Once the write has begun, cancelling no longer stops it."""
        await embed_blocks([block for message in change.messages for block in message.blocks])
        await Offload(Lane.STORE, lambda: self._commit(request_id, change))

    def compact(self, erases: bool = False) -> None:
        """Replaces the log by a snapshot. This blocks. If it fails, nothing is lost, but the log must be reopened."""
        with self._writing:
            self._waste_spans = 0
            changes = snapshot(self.transcript, self.outcomes)
            self.log.replace((change.encode() for change in changes), erases)
            if erases:
                self.has_removed_text = False

    def log_keys(self) -> None:
        """Commits an entry that only has the keys that the log lacks. This blocks."""
        self._commit("keys", Change())

    def _commit(self, request_id: str, change: Change) -> None:
        transcript = self.transcript
        change.remaps = {span.id: span.key for span in transcript.rekeyed if span.key}
        gone, payload = [transcript.messages[id] for id in change.removed], change.encode()
        tokens = transcript.tokens + sum(each.tokens for each in change.messages) - sum(each.tokens for each in gone)
        if change.messages:
            self._check_room(tokens, len(payload))
        references = change.references(gone)
        if gone and (not transcript.folded or any(map(transcript.has_folded, gone))):
            references.setdefault(CACHES_ID, b"")  # a token policy's last caches may hold the removed tokens
        setup = change.setup or transcript.setup
        expires_at = time.time() + setup.ttl_seconds if setup and setup.ttl_seconds else 0.0
        with self._writing:
            self.log.note_keys(self._computed_keys())
            self.log.append(request_id, payload, references, self._kv_bytes(tokens), change.removes_text, expires_at)
            transcript.rekeyed.clear()
            self._apply(request_id, change)
        if self._waste_spans > max(len(transcript.spans) // 2, _LEAST_WASTE_SPANS):  # so the total cost is linear
            try:
                self.compact()  # it erases nothing, since the request may still copy the KV of what it has removed
            except EvokeError as error:
                _log.info("the log of %r was not compacted: %s", self.name, error)

    def _check_room(self, context_tokens: int, log_bytes: int) -> None:
        if (growth := context_tokens - self.transcript.tokens) < 0:
            return
        if context_tokens > limits.SESSION_TOKENS:
            raise SessionLengthError(
                f"session {self.name!r} would have {context_tokens:,} tokens, and the limit is "
                f"{limits.SESSION_TOKENS:,}: remove a source, or begin another session"
            )
        if self._quota_bytes is not None:
            more_bytes = self._kv_bytes(growth) + log_bytes
            used_bytes = self._storage.charge(self.tenant, more_bytes, self._quota_bytes)
            if used_bytes + more_bytes > self._quota_bytes:
                raise QuotaError(
                    f"tenant {self.tenant!r} stores {format_bytes(used_bytes)} of its quota of "
                    f"{format_bytes(self._quota_bytes)}, and this needs {format_bytes(more_bytes)} more: "
                    "delete a session"
                )

    def _kv_bytes(self, tokens: int) -> int:
        setup = self.transcript.setup
        return tokens * self.encoding.token_bytes[setup.codec if setup else "raw"]

    def _note_removal(self) -> None:
        self.has_removed_text = True
        self.unsettled_at = self.unsettled_at or time.monotonic()

    def _apply(self, request_id: str, change: Change) -> None:
        transcript = self.transcript
        if transcript.setup is None and request_id.endswith("/setup"):
            self._creator = request_id.removesuffix("/setup")
        elif not request_id.startswith(f"{self._creator}/"):
            self._creator = None
        for id in (*change.removed, *change.pins):
            self.index.remove(transcript.messages[id].blocks)
        for id in change.removed:
            self.catalog.remove(transcript.messages[id])
            self._waste_spans += len(transcript.messages[id].spans)
        self._waste_spans += _SPANS_PER_ENTRY
        if change.removes_text:
            self._note_removal()
        transcript.apply(change)
        if transcript.setup and transcript.setup.dialect == self.encoding.dialect:  # or they are about to be replaced
            added = [*change.messages, *(transcript.messages[id] for id in change.pins)]
            if transcript.preamble and transcript.preamble in added:
                added.remove(transcript.preamble)
                self.preamble_index = SummaryIndex(self.encoding.embedding_width)
                self.preamble_index.add([block for block in transcript.preamble.blocks if block.place.titles])
            self.index.add([block for message in added if not message.pinned for block in message.blocks])
            for message in change.messages:
                if message.is_document:
                    self.catalog.add(message)
                elif said := transcript.answered_by(message):
                    self.catalog.standing.observe(said, message)
        if change.carried:
            self.outcomes, self._waste_spans = OrderedDict(change.carried.outcomes), 0
        if change.outcome is not None:
            self.outcomes[request_id] = change.outcome | ({"reply": transcript.traced_reply} if change.scores else {})
            if len(self.outcomes) > _KEPT_OUTCOMES:
                self.outcomes.popitem(last=False)
