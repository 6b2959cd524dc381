"""A session on an engine. Each request works on drafts, and changes the transcript only by way of the log."""

import contextlib
import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from evoke_dist.blocks.cutting import BLOCK_TOKENS
from evoke_dist.blocks.summary import Summary, leading
from evoke_dist.engine import budgets
from evoke_dist.engine.call import Call
from evoke_dist.engine.change import Change, Scores, Setup
from evoke_dist.engine.foresight import Foresight
from evoke_dist.engine.generation import Generation
from evoke_dist.engine.message import Drafter, Message
from evoke_dist.engine.pool import Account
from evoke_dist.engine.prompt import Prompt, compose, protected_parts, with_sink
from evoke_dist.engine.reading import embed, read_document
from evoke_dist.engine.transcript import Transcript
from evoke_dist.engine.working_set import parts, working_set
from evoke_dist.engine.workspace import Origin, Runtime, Workspace, attention_shares
from evoke_dist.errors import InputError, StoreFullError
from evoke_dist.machine import process_name, return_free_memory
from evoke_dist.policies import DEFAULT_POLICY, make_policy
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.requests import CODECS, Addition, Question, SessionOptions
from evoke_dist.results import Added, Progress, Recalled, Reply, SessionInfo, Stats

_ADMISSION_SECONDS = 600.0
_KEPT_OUTCOMES = 64
_LOGGED_MATCHES = 32
_TURN_CONTEXT_TOKENS = 256


class Session:
    """Not thread-safe: the engine gives it one request at a time."""

    def __init__(self, runtime: Runtime, tenant: str, name: str) -> None:
        self._runtime, self._tenant, self.name = runtime, tenant, name
        self._model = runtime.runner.model
        self._dialect = f"{self._model.template.fingerprint} {runtime.runner.embedder.fingerprint}"
        self.account = Account()
        self.transcript = Transcript()
        self._index = SummaryIndex(runtime.runner.embedder.width)
        self._foresight = Foresight(runtime, self.account, self.transcript, self._index)
        self._outcomes: OrderedDict[str, dict[str, Any]] = OrderedDict()
        self._remapped: set[Summary] = set()  # recomputed, and not yet logged
        self._notice: str | None = None
        self.log = runtime.backing.storage.open_log(tenant, name)
        for request_id, payload in self.log.read():
            self._apply(request_id, Change.decode(payload))

    @property
    def setup(self) -> Setup:
        assert self.transcript.setup, "configure() comes first"
        return self.transcript.setup

    def configure(self, options: SessionOptions, call: Call) -> None:
        """Logs whatever the options change. If the log was made with another tokenizer, its text is cut anew."""
        transcript, old = self.transcript, self.transcript.setup
        given = {name: value for name in ("budget", "policy", "codec", "system") if (value := getattr(options, name))}
        setup = dataclasses.replace(
            old or Setup(None, DEFAULT_POLICY, CODECS[0], None, ""), dialect=self._dialect, **given
        )
        make_policy(setup.policy)
        change, drafter, protected = Change(setup), self._drafter(), transcript.protected()
        if old is None or (old.system, old.dialect) != (setup.system, setup.dialect):
            change.removed, change.messages = [transcript.system.id] if old else [], [drafter.system(setup.system)]
            protected[0] = change.messages[0]
        if old is not None and old.dialect != setup.dialect:
            for message in transcript.in_order()[1:]:
                change.removed.append(message.id)
                change.messages.append(
                    drafter.message(message.role, message.text, message.name, message.pinned, message.priority)
                )
            protected = [message for message in change.messages if message.pinned]
        self._budget(protected, setup)
        if setup != old:
            self._commit(f"{call.request_id}/setup", change)
        space = self._model.key_space(self._tenant, setup.codec)
        if old and (
            old.dialect != setup.dialect or not all(space.owns(s.key) for s in transcript.spans.values() if s.key)
        ):
            self._notice = (
                f"session {self.name!r} was stored with another model or dtype: its KV is recomputed as needed"
            )

    def info(self) -> SessionInfo:
        transcript, setup = self.transcript, self.setup
        return SessionInfo(
            name=self.name,
            budget=self._budget(transcript.protected(), setup),
            policy=setup.policy,
            codec=setup.codec,
            context_tokens=transcript.tokens,
            hot_tokens=self.account.hot_tokens,
            peak_hot_tokens=self.account.peak_tokens,
            turns=transcript.turns,
            engine=process_name(),
            sources=list(transcript.named),
            notice=self._notice,
        )

    def add(self, addition: Addition, call: Call) -> Added:
        if outcome := self._outcomes.get(call.request_id):
            return Added(**outcome)
        transcript = self.transcript
        message = self._drafter().message(
            addition.role or "user", addition.text, addition.name, addition.pinned, addition.priority
        )
        old = transcript.named.get(addition.name) if addition.name else None
        if old and all(getattr(old, name) == getattr(message, name) for name in ("text", "role", "pinned", "priority")):
            return Added(message.tokens, 0, transcript.tokens)
        context_tokens = transcript.tokens + message.tokens - (old.tokens if old else 0)
        with self._workspace(call, transcript.protected(old) + ([message] if message.pinned else [])) as work:
            self._read(work, message, old, context_tokens, is_turn=addition.role is not None)
            self._runtime.backing.wait_for(work.saved)
            added = Added(message.tokens, work.meter.prefilled_tokens, context_tokens)
            change = Change(removed=[old.id] if old else [], messages=[message], outcome=dataclasses.asdict(added))
            call.check()
            self._commit(call.request_id, change)
        if addition.role is not None:
            self._foresight.follow((), message)
        if len(message.segment_starts) > 1:
            return_free_memory()
        return added

    def remove(self, name: str, call: Call) -> None:
        if call.request_id not in self._outcomes:
            self._commit(call.request_id, Change(removed=[self._source(name).id], outcome={}))

    def recall(self, name: str, call: Call) -> None:
        """Restores as much of a source as the budget holds, and has the next turn attend to it."""
        source, protected = self._source(name), self.transcript.protected()
        if source.pinned:
            return
        self._commit(call.request_id, Change(focus=source.id))
        with self._workspace(call, protected) as work, working_set(work) as attended:
            room = work.lease.budget_tokens - sum(message.tokens for message in protected)
            attended.extend(protected_parts(self.transcript) + parts(leading(source.blocks, room), Origin.STORED))

    def prefetch(self, text_or_name: str) -> None:
        self._foresight.hint(text_or_name)

    def ask(self, question: Question, call: Call) -> Reply:
        if outcome := self._outcomes.get(call.request_id):
            return Reply.from_dict(outcome)
        drafter = self._drafter()
        asked = drafter.message("user", question.text)
        with self._workspace(call, self.transcript.protected()) as work, working_set(work) as attended:
            prompt = compose(work, self._index, asked, question.max_tokens)
            logits = attended.extend(prompt.parts, wants_logits=True)
            assert logits is not None
            meter = dataclasses.replace(work.meter)
            recalled = [
                Recalled(part.span.source, part.span.text, work.tiers.get(part.key, "hot"))
                for part in prompt.recalled
                if part.key
            ]
            generation = Generation(attended, prompt, question)
            generation.run(logits)
            change = Change()
            if question.remember:
                work.save(
                    [part for part in prompt.parts if part.origin is Origin.FRESH and part.span.message == asked.id]
                )
                change = Change(messages=[asked, generation.as_message(drafter)], scores=_scores(prompt))
            stats = Stats(
                context_tokens=self.transcript.tokens + sum(message.tokens for message in change.messages),
                generated_tokens=generation.tokens,
                peak_hot_tokens=self.account.peak_tokens,
                first_token_seconds=generation.first_token_at - call.started,
                decode_seconds=generation.last_token_at - generation.first_token_at,
                **dataclasses.asdict(meter),
            )
            reply = Reply(generation.text, stats, recalled, generation.finish_reason)
            if question.remember:
                change.outcome = dataclasses.asdict(reply)
                call.check()
                self._commit(call.request_id, change)
        self._foresight.follow(prompt.matches, *change.messages[1:])
        return reply

    def _read(self, work: Workspace, message: Message, old: Message | None, context_tokens: int, is_turn: bool) -> None:
        transcript, budget = self.transcript, work.lease.budget_tokens
        room = budget - sum(protected.tokens for protected in transcript.protected(old))
        if context_tokens <= budget:
            done = 0

            def report(spans: Sequence[Summary]) -> None:
                nonlocal done
                done += sum(len(span) for span in spans if span.message == message.id)
                work.call.emit(Progress(f"Reading {message.name or 'the text'}", done, message.tokens))

            work.on_prefill = report
            placed = parts(
                (span for each in (*transcript.in_order(old), message) for span in each.spans), Origin.IN_PLACE
            )
        elif is_turn and message.tokens <= room - BLOCK_TOKENS:
            recent = transcript.latest(min(room - message.tokens, _TURN_CONTEXT_TOKENS), old)
            placed = with_sink(protected_parts(transcript, old) + parts(transcript.framed(recent), Origin.STORED))
            placed += parts(message.spans, Origin.IN_PLACE)
        else:
            return read_document(work, message, room)
        with working_set(work) as attended:
            attended.extend(placed)

    @contextlib.contextmanager
    def _workspace(self, call: Call, protected: list[Message]) -> Iterator[Workspace]:
        setup = self.setup
        space = self._model.key_space(self._tenant, setup.codec)
        with self._runtime.pool.lease(self.account, self._budget(protected, setup), _ADMISSION_SECONDS) as lease:
            work = Workspace(
                self._runtime, space, lease, self.transcript, make_policy(setup.policy), call, self._remapped
            )
            try:
                yield work
            finally:
                work.tidy()
        if self._remapped:
            with contextlib.suppress(StoreFullError):  # it only saves recomputing them again
                self._commit(f"{call.request_id}/remap", Change())

    def _commit(self, request_id: str, change: Change) -> None:
        embed(self._runtime.runner, [block for message in change.messages for block in message.blocks])
        change.remaps = {span.id: span.key for span in self._remapped if span.key}
        self.log.append(
            request_id, change.encode(), change.references([self.transcript.messages[id] for id in change.removed])
        )
        self._remapped.clear()
        self._apply(request_id, change)

    def _apply(self, request_id: str, change: Change) -> None:
        for id in change.removed:
            self._index.remove(self.transcript.messages[id].blocks)
        self.transcript.apply(change)
        if self.setup.dialect == self._dialect:  # otherwise configure() is about to replace them
            self._index.add([block for message in change.messages if not message.pinned for block in message.blocks])
        if change.outcome is not None:
            self._outcomes[request_id] = change.outcome
            if len(self._outcomes) > _KEPT_OUTCOMES:
                self._outcomes.popitem(last=False)

    def _budget(self, protected: list[Message], setup: Setup) -> int:
        tokens = sum(message.tokens for message in protected)
        return budgets.resolve(setup.budget, tokens, self._model.decoder.shape.window_tokens, self._model.hot_tokens)

    def _source(self, name: str) -> Message:
        if name not in self.transcript.named:
            raise InputError(f"session {self.name!r} has no source named {name!r}")
        return self.transcript.named[name]

    def _drafter(self) -> Drafter:
        return Drafter(self._model.template, self.transcript.next_id)


def _scores(prompt: Prompt) -> Scores:
    return Scores(
        attention={span.id: share for span, share in attention_shares(prompt.parts).items()},
        matches={match.block.id: match.score for match in prompt.matches[:_LOGGED_MATCHES] if match.score > 0},
        recalled=[part.span.id for part in prompt.recalled],
    )
