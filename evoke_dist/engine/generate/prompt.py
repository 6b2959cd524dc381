"""Lays out what a question attends to, from the log, the settings and the question: never from what is hot."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from evoke_dist.blocks.keys import Tokens
from evoke_dist.blocks.summary import Summary, count_tokens, leading, neighbouring
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.compression.chunked_eviction import folder
from evoke_dist.engine.generate.search import Search
from evoke_dist.engine.ingest.reader import read_document
from evoke_dist.engine.kv.manager import Origin, Part, Workspace
from evoke_dist.engine.kv.working_set import in_order, parts, protected_parts, with_sink
from evoke_dist.engine.session.message import Message, joined, scratch
from evoke_dist.errors import BudgetError, InputError
from evoke_dist.policies.interface import Plan, TokenPolicy, Turn
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.queries import queries_at_ends

_LONGEST_QUERY_TOKENS = 256
_LONGEST_NAME_TOKENS = 24
_MOST_PARTNERS = 2
# Around recalled text. Without them a small model carries the recalled conversation on, and ignores the question.
_LABELS = ("Context:\n", "\n\nQuestion:\n")
_SOURCE = ("\n\nFrom ", ":\n")


@dataclass
class Prompt:
    parts: list[Part]
    header: list[Part]  # the last of them, which open the reply
    recent: list[Part] = field(default_factory=list)  # earlier text that a long reply may push out, with its framing
    passages: list[list[Part]] = field(default_factory=list)  # the first to go first
    search: Search | None = None
    recalls_before: Part | None = None  # where the reply may put more passages, if it may
    other_tokens: int = 0  # of text that the reply sees by way of a cache or of notes
    answer: Tokens | None = None  # the reply, if it is already known
    passed_over: Mapping[Summary, str] = field(default_factory=dict)  # the policy's reasons

    @property
    def recalled(self) -> list[Part]:
        return [part for passage in self.passages for part in passage if not part.span.framing]


class Composer:
    def __init__(
        self,
        work: Workspace,
        index: SummaryIndex,
        asked: Message,
        sources: list[Message] | None,
        may_be_known: bool = False,
    ) -> None:
        """A resent message `may_be_known`: its beginning is then looked for in the store."""
        self._known_spans = len(asked.spans) - len(asked.closer) - 1 if may_be_known and len(asked.blocks) > 1 else 0
        self.work, self.asked, self._index, self._sources = work, asked, index, sources
        self._transcript, self._template = work.transcript, work.runtime.runner.model.template
        self.room = work.lease.budget_tokens - sum(message.tokens for message in work.transcript.protected())
        self.own_tokens = asked.tokens + len(self._template.generation_prompt)
        self.label_tokens = sum(len(self._template.encode(text)) for text in _LABELS)

    def history(self) -> list[Message]:
        """What the question may see, apart from protected text."""
        return [message for message in self._sources or self._transcript.in_order() if not message.pinned]

    def search(self, queries: list[str]) -> Search:
        return Search(self.work, self._index, queries, self._sources)

    def whole(self, max_tokens: int) -> Prompt | None:
        """All of the history in order, if it fits."""
        transcript, bounded = self._transcript, self.work.policy.bounded
        if self._sources and isinstance(self.work.policy, TokenPolicy):
            raise InputError("this policy's caches mix all sources, so it cannot limit a question to some")
        spare = self.work.lease.budget_tokens - transcript.tokens - self.own_tokens
        if self._sources:
            return self._whole_sources(max_tokens if bounded else 0)
        if spare < max_tokens and (spare < 0 or (bounded and self.room - self.own_tokens < BLOCK_TOKENS)):
            if not bounded:
                raise too_long(self.work, self.work.lease.budget_tokens - spare)
            return None
        placed = in_order(transcript)
        earlier = [part for part in placed if not transcript.protects(part.span)]
        header = self._header()
        spans, known = self.asked.spans, self._known_spans
        return Prompt(
            placed + parts(spans[:known], Origin.IN_PLACE) + parts(spans[known:], Origin.FRESH) + header,
            header,
            earlier,
        )

    def bounded(self) -> Prompt:
        """What the policy chooses of a history that does not fit."""
        asked, policy = self.asked, self.work.policy
        if isinstance(policy, TokenPolicy):
            return self._folded(policy)
        if self.own_tokens <= max(self.room - 2 * BLOCK_TOKENS, self.room // 2):
            return self._recalling([asked.text], asked.opener, asked.blocks + asked.closer)
        # Such a message is a document with a question at its head or its tail, and recalls from its own middle.
        read_document(self.work, asked, self.room)
        queries, question, middle = self._ends(self.room)
        self._index.add(middle)
        try:
            return self._recalling(queries, scratch(joined(asked.opener)), question)
        finally:
            self._index.remove(middle)

    def around(self, passages: list[list[Part]], question: list[Summary], recent: Sequence[Part] = ()) -> Prompt:
        """`question` is a whole message; the passages go between its opener and its text."""
        lead_in, lead_out = (self.text_parts(text) if passages else [] for text in _LABELS)
        asked, opened, header = parts(question, Origin.FRESH), len(self.asked.opener), self._header()
        placed = [*protected_parts(self._transcript.protected()), *recent, *asked[:opened], *lead_in]
        placed += [*(part for passage in passages for part in passage), *lead_out, *asked[opened:], *header]
        return Prompt(placed, header, list(recent), passages, recalls_before=lead_out[0] if lead_out else None)

    def passage(self, blocks: Sequence[Summary], after: str | None = None, plan: Plan | None = None) -> list[Part]:
        """With the name of its source, if there are several and the passage before it had another."""
        name, label = blocks[0].source, list[Part]()
        if name != after and len(self._transcript.named) > 1:
            before, shown, behind = map(self._template.encode, (_SOURCE[0], name or "the conversation", _SOURCE[1]))
            label = parts(scratch(np.concatenate((before, shown[-_LONGEST_NAME_TOKENS:], behind))), Origin.FRESH)
        return label + [
            Part(unkeyed(block), Origin.FRESH) if plan and block in plan.refreshed else Part(block, Origin.STORED)
            for block in blocks
        ]

    def passages(self, runs: list[list[Summary]], plan: Plan | None = None) -> list[list[Part]]:
        before = ["", *(run[0].source for run in runs)]
        return [self.passage(run, after, plan) for run, after in zip(runs, before, strict=False)]

    def text_parts(self, text: str) -> list[Part]:
        return parts(scratch(self._template.encode(text)), Origin.FRESH)

    def _whole_sources(self, max_tokens: int) -> Prompt | None:
        blocks = [[block] for message in self.history() for block in message.blocks]
        prompt = self.around(self.passages(blocks), self.asked.spans)
        with_sink(prompt.parts)
        spare = self.work.lease.budget_tokens - tokens_in(prompt.parts)
        return prompt if spare >= min(max_tokens, self.room // 4) else None

    def _header(self) -> list[Part]:
        return parts(scratch(self._template.generation_prompt), Origin.FRESH)

    def _ends(self, room: int) -> tuple[list[str], list[Summary], list[Summary]]:
        """Of a message too long for the room: what to search for, its head and tail, and the blocks between them."""
        asked, template, body = self.asked, self._template, joined(self.asked.blocks)
        end_tokens = min(room // 3, _LONGEST_QUERY_TOKENS) // 2
        head, tail = body[:end_tokens], body[-end_tokens:]
        question = scratch(np.concatenate((head, template.encode("\n...\n"), tail, joined(asked.closer))))
        ends = np.cumsum([len(block) for block in asked.blocks])
        middle = [
            block
            for block, end in zip(asked.blocks, ends, strict=True)
            if end > end_tokens and end - len(block) < len(body) - end_tokens
        ]
        return queries_at_ends(template.decode(head.tolist()), template.decode(tail.tolist())), question, middle

    def _recalling(self, queries: list[str], opener: list[Summary], question: list[Summary]) -> Prompt:
        work, transcript, sources = self.work, self._transcript, self._sources
        search = self.search(queries)
        meant = search.named | {source.id for source in sources or ()}  # the end of another source would only mislead

        def latest(room_tokens: int) -> list[Summary]:
            return transcript.latest(room_tokens, lambda each: not meant or each.name is None or each.id in meant)

        room = (
            self.room - count_tokens([*opener, *question]) - len(self._template.generation_prompt) - self.label_tokens
        )
        call = leading((s for each in transcript.partners(self.asked) for s in each.spans), room // 2)
        room -= count_tokens(call)  # a tool's result makes no sense without its call
        focus = transcript.focus if not sources or transcript.focus in sources else None
        focused = _focused(focus, search, room * 3 // 4) if focus else []
        plan = work.policy.plan(turn := Turn(room - count_tokens(focused), latest, search.matches, search.follows_up))
        self._check(plan, turn)
        kept = latest(max(plan.recent_tokens, 0) + count_tokens(call))
        while kept and kept[0].role == "tool":
            del kept[0]
        recent, room = parts(transcript.framed(kept) or call, Origin.STORED), room + count_tokens(call)
        others = ([block for block in self._with_partners(run) if block not in focused] for run in plan.recalled)
        runs = [run for run in (*others, *neighbouring(focused)) if run]
        while tokens_in(recent, *(passages := self.passages(runs, plan))) > room:  # the sources' names need room too
            recent, runs = ([], runs) if len(runs) == 1 and recent else (recent, runs[1:])
        prompt = self.around(passages, opener + question, recent)
        prompt.search, prompt.recalls_before = search, prompt.recalls_before if plan.recalls_again else None
        prompt.passed_over = plan.passed_over
        if plan.sinks or (transcript.setup and transcript.setup.system):
            with_sink(prompt.parts)
        else:
            del prompt.parts[: len(transcript.system.spans)]
        return prompt

    def _folded(self, policy: TokenPolicy) -> Prompt:
        work, asked, header = self.work, self.asked, self._header()
        with folder(work, policy, self._transcript.in_order()) as folding:
            free, queries, question = self.room - folding.shape.cache_tokens, [asked.text], asked.spans
            if self.own_tokens > free * 3 // 4:
                folding.history.append(asked)
                folding.fold()
                queries, ends, _ = self._ends(free)
                question = scratch(joined(asked.opener)) + ends
            search, order = self.search(queries), list(range(len(folding.folded.caches)))
            if len(order) > 1:
                order = folding.nearest_first(search.embeddings.sum(axis=0))
            cache = [folding.restore(number) for number in order[:1]]
            own = parts(question, Origin.FRESH) + header
            unfolded = leading(reversed(folding.unfolded()), self.room - tokens_in(cache, own))[::-1]
        recent = parts(map(unkeyed, unfolded), Origin.IN_PLACE)
        protected = with_sink(protected_parts(self._transcript.protected()))
        return Prompt(protected + cache + recent + own, header, recent, other_tokens=tokens_in(cache))

    def _with_partners(self, run: list[Summary]) -> list[Summary]:
        """A recalled call brings the beginning of its results, and a result that of its call."""
        message = self._transcript.messages.get(run[0].message) if run else None
        firsts = [block for each in self._transcript.partners(message) for block in each.blocks[:1]] if message else []
        return sorted(run + firsts[:_MOST_PARTNERS], key=lambda block: block.id) if firsts else run

    def _check(self, plan: Plan, turn: Turn) -> None:
        recalled, name = [block for passage in plan.recalled for block in passage], type(self.work.policy).__name__
        if (tokens := max(plan.recent_tokens, 0) + count_tokens(recalled)) > max(turn.room_tokens, 0):
            raise InputError(f"{name}.plan chose {tokens} tokens for a room of {turn.room_tokens}")
        if not all(self._transcript.holds(block) or block.message == self.asked.id for block in recalled):
            raise InputError(f"{name}.plan chose a block that the session does not have")


def unkeyed(span: Summary) -> Summary:
    """A copy, to be computed in a place of its own while the span keeps the KV that it has."""
    return dataclasses.replace(span, key=None)


def too_long(work: Workspace, tokens: int) -> BudgetError:
    return BudgetError(
        f"this policy evicts nothing, and {tokens} tokens do not fit in {work.lease.budget_tokens}: use another"
    )


def tokens_in(*placed: Sequence[Part]) -> int:
    return sum(len(part.span) for each in placed for part in each)


def _focused(source: Message, search: Search, room: int) -> list[Summary]:
    """As much of a source that was asked for by name as fits: its best matches, then its beginning."""
    matching = (match.block for match in search.matches() if match.block.message == source.id)
    return sorted(leading(dict.fromkeys([*matching, *source.blocks]), room), key=lambda block: block.id)
