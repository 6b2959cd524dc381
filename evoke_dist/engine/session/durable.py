"""A session's durable side: its log, and what follows from the log. Nothing here changes but by way of an entry."""

from collections import OrderedDict
from typing import Any

from evoke_dist.api import limits
from evoke_dist.api.requests import CODECS
from evoke_dist.blocks.summary import Summary
from evoke_dist.engine.ingest.reader import embed
from evoke_dist.engine.kv.manager import Runtime
from evoke_dist.engine.session.log_entry import Change, checked
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.errors import QuotaError, TooLargeError
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.telemetry.machine import format_bytes

_KEPT_OUTCOMES = 256


class Record:
    def __init__(self, runtime: Runtime, tenant: str, name: str) -> None:
        """Takes the log over, and replays it."""
        self._runtime, self.tenant, self.name = runtime, tenant, name
        self.dialect = f"{runtime.runner.model.template.fingerprint} {runtime.runner.embedder.fingerprint}"
        self.transcript = Transcript()
        self.index = SummaryIndex(runtime.runner.embedder.width)
        self.outcomes: OrderedDict[str, dict[str, Any]] = OrderedDict()  # by request id
        self.remapped: set[Summary] = set()  # recomputed, and not yet logged
        self.log = runtime.backing.storage.open_log(tenant, name)
        for request_id, payload in self.log.read():
            with checked():
                self._apply(request_id, Change.decode(payload))

    def check_room(self, context_tokens: int, log_bytes: int = 0) -> None:
        """Refuses a session that would grow past its limit, or its tenant past its quota."""
        if (growth := context_tokens - self.transcript.tokens) < 0:
            return
        if context_tokens > limits.SESSION_TOKENS:
            raise TooLargeError(
                f"session {self.name!r} would have {context_tokens:,} tokens, and the limit is "
                f"{limits.SESSION_TOKENS:,}: remove a source, or begin another session"
            )
        if (quota_bytes := self._runtime.quotas_bytes.get(self.tenant)) is not None:
            used_bytes, more_bytes = self._runtime.backing.storage.stored_bytes(self.tenant), self._kv_bytes(growth)
            if used_bytes + more_bytes + log_bytes > quota_bytes:
                raise QuotaError(
                    f"tenant {self.tenant!r} stores {format_bytes(used_bytes)} of its quota of "
                    f"{format_bytes(quota_bytes)}, and this needs {format_bytes(more_bytes + log_bytes)} more: "
                    "delete a session"
                )

    def commit(self, request_id: str, change: Change) -> None:
        transcript = self.transcript
        embed(self._runtime.runner, [block for message in change.messages for block in message.blocks])
        change.remaps = {span.id: span.key for span in self.remapped if span.key}
        gone, payload = [transcript.messages[id] for id in change.removed], change.encode()
        tokens = transcript.tokens + sum(each.tokens for each in change.messages) - sum(each.tokens for each in gone)
        if change.messages:
            self.check_room(tokens, len(payload))
        self.log.append(request_id, payload, change.references(gone), self._kv_bytes(tokens))
        self.remapped.clear()
        self._apply(request_id, change)

    def _kv_bytes(self, tokens: int) -> int:
        runner, setup = self._runtime.runner, self.transcript.setup
        raw_bits = 8 * runner.model.dtype.itemsize
        return tokens * runner.token_bytes * (CODECS[setup.codec if setup else "raw"] or raw_bits) // raw_bits

    def _apply(self, request_id: str, change: Change) -> None:
        transcript = self.transcript
        for id in (*change.removed, *change.pins):
            self.index.remove(transcript.messages[id].blocks)
        transcript.apply(change)
        if transcript.setup and transcript.setup.dialect == self.dialect:  # or they are about to be replaced
            added = [*change.messages, *(transcript.messages[id] for id in change.pins)]
            self.index.add([block for message in added if not message.pinned for block in message.blocks])
        if change.outcome is not None:
            self.outcomes[request_id] = change.outcome
            if len(self.outcomes) > _KEPT_OUTCOMES:
                self.outcomes.popitem(last=False)
