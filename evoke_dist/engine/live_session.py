"""A session on an engine. Each request works on drafts, and changes the transcript only by way of the log."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from evoke_dist.api.requests import Addition, Question, SessionOptions
from evoke_dist.api.results import Added, Progress, Reply, SessionInfo
from evoke_dist.blocks.summary import Summary, leading
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine import budgets
from evoke_dist.engine.compression.chunked_eviction import folder
from evoke_dist.engine.generate.prompt import Composer, too_long
from evoke_dist.engine.generate.turn import take_turn
from evoke_dist.engine.ingest.reader import read_document
from evoke_dist.engine.kv.manager import Origin, Runtime, Workspace
from evoke_dist.engine.kv.session_prefetcher import Foresight
from evoke_dist.engine.kv.working_set import in_order, parts, protected_parts, with_sink, working_set
from evoke_dist.engine.scheduler.call import Call
from evoke_dist.engine.scheduler.page_pool import Account
from evoke_dist.engine.session.durable import Record
from evoke_dist.engine.session.log_entry import Change, Setup
from evoke_dist.engine.session.message import Drafter, Message
from evoke_dist.engine.session.resent_history import Resent
from evoke_dist.errors import InputError, NotFoundError, StoreFullError
from evoke_dist.policies import DEFAULT_POLICY, TokenPolicy, make_policy
from evoke_dist.telemetry import journal
from evoke_dist.telemetry.machine import process_name, return_free_memory

_ADMISSION_SECONDS = 600.0
_TURN_CONTEXT_TOKENS = 256


class Session:
    """Not thread-safe: the engine gives it one request at a time."""

    def __init__(self, runtime: Runtime, tenant: str, name: str) -> None:
        self._runtime, self._model, self.name = runtime, runtime.runner.model, name
        self.record, self.account = Record(runtime, tenant, name), Account(owner=(tenant, name))
        self.transcript = self.record.transcript
        self._foresight = Foresight(runtime, self.account, self.transcript, self.record.index)
        self._notice: str | None = None

    @property
    def setup(self) -> Setup:
        assert self.transcript.setup, "configure() comes first"
        return self.transcript.setup

    def configure(self, options: SessionOptions, call: Call, resent: Resent | None = None) -> None:
        """Logs whatever the options change. If the log was made with another tokenizer, its text is cut anew."""
        transcript, old, history = self.transcript, self.transcript.setup, resent and resent.history
        given = {name: value for name in ("budget", "policy", "codec", "system") if (value := getattr(options, name))}
        setup = dataclasses.replace(
            old or Setup(None, DEFAULT_POLICY, "raw", None, ""),
            dialect=self.record.dialect,
            token_bytes=self._runtime.runner.token_bytes,
            **given,
        )
        if history and (history.anchored or history.system or history.tools):
            changed = (history.system, history.tools) != setup.preamble and bool(transcript.text_tokens)
            setup = dataclasses.replace(
                setup, system=history.system, tools=history.tools, drifting=setup.drifting or changed
            )
        make_policy(setup.policy)
        change, drafter, protected = Change(setup), self.drafter(), transcript.protected()
        if old is None or (old.preamble, old.dialect) != (setup.preamble, setup.dialect):
            change.removed, change.messages = [transcript.system.id] if old else [], [drafter.system(*setup.preamble)]
            protected[0] = change.messages[0]
        if old is not None and old.dialect != setup.dialect:
            for message in transcript.in_order()[1:]:
                change.removed.append(message.id)
                change.messages.append(
                    drafter.message(message.role, message.text, message.name, message.pinned, message.priority)
                )
            protected = [message for message in change.messages if message.pinned]
        if resent:  # refused now, before anything has changed
            protected = protected + resent.pinned(protected)
            for name in resent.question.sources or ():
                self._source(name)
        self._budget(protected, setup)
        if setup != old:
            self._commit(f"{call.request_id}/setup", change)
        space = self._model.key_space(self.record.tenant, setup.codec)
        if old and (
            old.dialect != setup.dialect or not all(space.owns(s.key) for s in transcript.spans.values() if s.key)
        ):
            notice = (
                f"session {self.name!r} was stored with another model, dtype or codec: its KV is recomputed as needed"
            )
            if notice != self._notice:
                journal.tell("rebuilt", notice)
            self._notice = notice

    @property
    def budget_tokens(self) -> int:
        return self._budget(self.transcript.protected(), self.setup)

    def drafter(self) -> Drafter:
        return Drafter(self._model.template, self.transcript.next_id)

    def info(self) -> SessionInfo:
        transcript, setup = self.transcript, self.setup
        return SessionInfo(
            name=self.name,
            budget=self.budget_tokens,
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
        if outcome := self.record.outcomes.get(call.request_id):
            return Added(**outcome)
        transcript = self.transcript
        message = self.drafter().message(
            addition.role or "user", addition.text, addition.name, addition.pinned, addition.priority
        )
        old = transcript.named.get(addition.name) if addition.name else None
        if old and all(getattr(old, name) == getattr(message, name) for name in ("text", "role", "pinned", "priority")):
            return Added(message.tokens, 0, transcript.tokens)
        return self.take_in(message, old, addition.role is not None, call, call.request_id)

    def take_in(self, message: Message, old: Message | None, is_turn: bool, call: Call, request_id: str) -> Added:
        transcript = self.transcript
        context_tokens = transcript.tokens + message.tokens - (old.tokens if old else 0)
        protected = transcript.protected(old) + ([message] if message.pinned else [])
        self.record.check_room(context_tokens)
        with self._workspace(call, protected, context_tokens) as work:
            self._read(work, message, old, context_tokens, is_turn)
            self._runtime.backing.wait_for(work.saved)
            added = Added(message.tokens, work.meter.prefilled_tokens, context_tokens)
            change = Change(removed=[old.id] if old else [], messages=[message], outcome=dataclasses.asdict(added))
            call.check()
            self._commit(request_id, change, work)
        if is_turn:
            self._foresight.follow((), message)
        if len(message.segment_starts) > 1:
            return_free_memory()
        return added

    def remove(self, name: str, call: Call) -> None:
        if call.request_id not in self.record.outcomes:
            self._commit(call.request_id, Change(removed=[self._source(name).id], outcome={}))

    def recall(self, name: str, call: Call) -> None:
        """Restores as much of a source as the budget holds, and has the next turn attend to it."""
        source, protected = self._source(name), self.transcript.protected()
        if source.pinned:
            return
        self._commit(call.request_id, Change(focus=source.id))
        with self._workspace(call, protected) as work, working_set(work) as attended:
            room = work.lease.budget_tokens - sum(message.tokens for message in protected)
            attended.extend(protected_parts(protected) + parts(leading(source.blocks, room), Origin.STORED))

    def prefetch(self, text_or_name: str) -> None:
        self._foresight.hint(text_or_name)

    def pin(self, name: str, pinned: bool, call: Call) -> None:
        source = self._source(name)
        protected = self.transcript.protected(source) + [source] * pinned
        self._budget(protected, self.setup)
        if source.pinned != pinned:
            self._commit(call.request_id, Change(pins={source.id: pinned}))
        if pinned:
            with self._workspace(call, protected) as work, working_set(work) as attended:
                attended.extend(protected_parts(self.transcript.protected()))

    def evict(self, name: str | None) -> int:
        """Takes a source, or all that is not protected, out of the hot tier. Returns the number of its blocks."""
        if name is not None and self._source(name).pinned:
            raise InputError(f"{name!r} is pinned: unpin it first")
        messages = self.transcript.in_order() if name is None else [self._source(name)]
        keys = [span.key for message in messages if not message.pinned for span in message.spans if span.key]
        if name is None and self.transcript.folded:
            keys += self.transcript.folded.keys
        self._runtime.backing.wait_for(keys)
        self._runtime.backing.prefetcher.discard(set(keys).__contains__)
        return self._runtime.pool.evict(self.account, keys)

    def ask(self, question: Question, call: Call, draft: Callable[[Drafter], Message] | None = None) -> Reply:
        if outcome := self.record.outcomes.get(call.request_id):
            return Reply.from_dict(outcome)
        transcript, drafter = self.transcript, self.drafter()
        sources = sorted({self._source(name) for name in question.sources or ()}, key=lambda source: source.id)
        asked = draft(drafter) if draft else drafter.message("user", question.text)
        if question.remember:
            self.record.check_room(transcript.tokens + asked.tokens)
        most_tokens = transcript.tokens + asked.tokens + question.max_tokens + 2 * BLOCK_TOKENS
        with self._workspace(call, transcript.protected(), most_tokens) as work:
            composer = Composer(work, self.record.index, asked, sources or None, may_be_known=draft is not None)
            reply, change, matches = take_turn(composer, question, drafter)
            if question.remember:
                self._fold(work, transcript.in_order() + change.messages)
                change.outcome = dataclasses.asdict(reply)
                call.check()
                self._commit(call.request_id, change, work)
        self._runtime.traces.keep(self.account.owner, change.trace)
        self._foresight.follow(matches, *change.messages[1:])
        return reply

    def _fold(self, work: Workspace, history: list[Message]) -> None:
        if isinstance(work.policy, TokenPolicy) and sum(each.tokens for each in history) > self.budget_tokens:
            with folder(work, work.policy, history):
                pass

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
            placed = in_order(transcript, old) + parts(message.spans, Origin.IN_PLACE)
        elif not work.policy.bounded:
            raise too_long(work, context_tokens)
        elif isinstance(work.policy, TokenPolicy):
            if message.pinned:
                read_document(work, message, room)
            work.folded = None if old and transcript.has_folded(old) else work.folded
            return self._fold(work, [*transcript.in_order(old), message])
        elif is_turn and message.tokens <= room - BLOCK_TOKENS:
            recent = transcript.latest(min(room - message.tokens, _TURN_CONTEXT_TOKENS), lambda each: each is not old)
            placed = with_sink(
                protected_parts(transcript.protected(old)) + parts(transcript.framed(recent), Origin.STORED)
            )
            placed += parts(message.spans, Origin.IN_PLACE)
        else:
            return read_document(work, message, room)
        with working_set(work) as attended:
            attended.extend(placed)

    @contextlib.contextmanager
    def _workspace(self, call: Call, protected: list[Message], most_tokens: int | None = None) -> Iterator[Workspace]:
        """A request that cannot need its whole budget reserves only `most_tokens`, so that more can run at once."""
        setup, transcript = self.setup, self.transcript
        budget = min(budget := self._budget(protected, setup), most_tokens or budget)
        space = self._model.key_space(self.record.tenant, setup.codec)
        with self._runtime.pool.lease(self.account, budget, _ADMISSION_SECONDS) as lease:
            policy, remapped = make_policy(setup.policy), self.record.remapped
            with Workspace(self._runtime, space, lease, transcript, policy, call, remapped, transcript.folded) as work:
                yield work
                if work.folded and work.folded.through >= transcript.next_id:  # it holds a question that is not kept
                    work.folded = transcript.folded
                if remapped or work.folded is not transcript.folded:
                    with contextlib.suppress(StoreFullError):  # it only saves computing them again
                        self._commit(f"{call.request_id}/remap", Change(), work)

    def _commit(self, request_id: str, change: Change, work: Workspace | None = None) -> None:
        change.folded = work.folded if work and work.folded is not self.transcript.folded else None
        self.record.commit(request_id, change)
        if work:
            work.folded = self.transcript.folded

    def _budget(self, protected: list[Message], setup: Setup) -> int:
        tokens = sum(message.tokens for message in protected)
        return budgets.resolve(setup.budget, make_policy(setup.policy), tokens, self._model)

    def _source(self, name: str) -> Message:
        if name not in self.transcript.named:
            raise NotFoundError(f"session {self.name!r} has no source named {name!r}")
        return self.transcript.named[name]
