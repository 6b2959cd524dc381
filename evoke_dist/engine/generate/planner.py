"""Turns a block policy's plan into a prompt: it adds what the chosen blocks need, and makes the whole fit."""

import functools
from collections.abc import Sequence

from evoke_dist.blocks.summary import Summary, adjacent_runs, count_tokens, take_fitting
from evoke_dist.engine.generate.conversation import Corrections, Runs, turn_labels
from evoke_dist.engine.generate.layout import Layout, Prompt
from evoke_dist.engine.generate.search import Search
from evoke_dist.engine.kv.parts import Origin, Part, parts, tokens_in, with_sink
from evoke_dist.engine.session.message import Message
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.errors import InputError
from evoke_dist.policies.interface import Plan, Policy, Turn
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.queries import is_question

_MAX_PARTNERS = 2


class Planner:
    def __init__(
        self,
        transcript: Transcript,
        index: SummaryIndex,
        layout: Layout,
        search: Search,
        sources: list[Message] | None,
    ) -> None:
        self._transcript, self._layout, self._search, self._sources = transcript, layout, search, sources
        self._ranks = {match.block: rank for rank, match in enumerate(search.found)}
        self._corrections = Corrections(transcript, index, search.asked_terms, self._ranks)

    def prompt(
        self, policy: Policy, question: list[Summary], standing_turns: list[Message], task: list[Summary]
    ) -> Prompt:
        """The spans of `task` are shown whatever the policy chooses, and stay while the reply is generated."""
        transcript, layout, search, sources = self._transcript, self._layout, self._search, self._sources
        room = layout.room_tokens - count_tokens(question + task) - layout.header_tokens - layout.label_tokens
        # A tool's result makes no sense without its call, so the call is always shown.
        call = take_fitting((span for each in transcript.tool_partners(layout.asked) for span in each.spans), room // 2)
        free = room - count_tokens(call)
        focus = transcript.focus if not sources or transcript.focus in sources else None
        focused = self._focused(focus, free * 3 // 4) if focus else []
        turn = Turn(free - count_tokens(focused), self._latest, lambda: search.found, search.follows_up)
        self._check(policy, plan := policy.plan(turn), turn)
        kept = self._latest(max(plan.recent_tokens, 0) + count_tokens(call), plan.recent_documents)
        while kept and kept[0].role == "tool":
            del kept[0]
        placed = {*focused, *task}
        others = ([block for block in self._with_partners(run) if block not in placed] for run in plan.recalled)
        runs = [run for run in others if run]
        if plan.corrections and not sources:
            runs = self._corrections.add_to(runs)
        self._ranks |= dict.fromkeys(focused, -1)
        runs += adjacent_runs(focused)
        shown = {block.message for blocks in (kept, task, *runs) for block in blocks}
        stated = self._standing([each for each in standing_turns if each.id not in shown], plan.standing_tokens)
        standing = parts(transcript.framed(stated), Origin.STORED)
        recent = parts((span for span in transcript.framed(kept) or call if span not in task), Origin.STORED)
        passages = self._fitted(runs, plan, room, [recent, standing])
        in_order = sorted(recent + parts(task, Origin.STORED), key=lambda part: part.span.id)
        prompt = layout.prompt(passages, question, standing + in_order)
        prompt.recent = standing + recent
        prompt.search, prompt.recalls_before = search, prompt.recalls_before if plan.recalls_again else None
        prompt.standing = [part for part in standing if part.span.role == "user" and not is_question(part.span.text)]
        prompt.passed_over = plan.passed_over
        prompt.reasons = self._corrections.reasons | dict.fromkeys(stated, "it holds for the whole conversation")
        if plan.sinks or (transcript.setup and any(transcript.setup.preamble)):
            with_sink(prompt.parts)
        else:
            del prompt.parts[: len(transcript.system.spans)]
        return prompt

    def _fitted(self, runs: Runs, plan: Plan, room_tokens: int, others: list[list[Part]]) -> list[list[Part]]:
        """Names, headers and labels need room too. The weakest runs give way, and only the best outlasts `others`."""
        labels = turn_labels(self._corrections.dated, self._layout.asked)
        lay_out = functools.partial(
            self._layout.passages, refreshed=plan.refreshed, labels=labels, with_headers=plan.headers
        )
        weakest_last = sorted(runs, key=self._rank, reverse=True)[::-1]  # on a tie, the later run stays
        while (excess := tokens_in(*others, *(passages := lay_out(runs))) - room_tokens) > 0 and runs:
            if len(runs) == 1 and any(others):
                next(filter(None, others)).clear()
            elif len(runs) == 1:
                return [bare] if tokens_in(bare := parts(runs[0], Origin.STORED)) <= room_tokens else []
            sizes = {id(run): tokens_in(passage) for run, passage in zip(runs, passages, strict=True)}
            while excess > 0 and len(weakest_last) > 1:
                excess -= sizes.pop(id(weakest_last.pop()))
            runs = [run for run in runs if id(run) in sizes]
        while tokens_in(*others) > room_tokens and any(others):
            next(filter(None, others)).clear()
        return passages

    def _standing(self, turns: list[Message], room_tokens: int) -> list[Summary]:
        """The beginnings of as many of the user's turns as fit, in time order. Each has the beginning of its reply."""
        blocks = list[Summary]()
        for said in turns:
            if said.pinned or not (reply := self._transcript.reply_to(said)):
                continue
            answer = reply.beginning if count_tokens(reply.beginning) <= room_tokens // 4 and not reply.mark else []
            other_tokens = count_tokens(said.opener + said.closer + self._transcript.framed(answer))
            if taken := take_fitting(said.blocks, room_tokens - other_tokens):
                blocks += taken + answer
                room_tokens -= other_tokens + count_tokens(taken)
        return sorted(blocks, key=lambda block: block.id)

    def _rank(self, run: Sequence[Summary]) -> int:
        return min(self._ranks.get(block, len(self._ranks)) for block in run)

    def _latest(self, room_tokens: int, documents: bool = True) -> list[Summary]:
        def is_shown(message: Message) -> bool:
            if self._sources and message.name is not None and message not in self._sources:
                return False
            is_document = message.name is not None or (message.role == "user" and message.tokens > room_tokens)
            return documents or not is_document

        return self._transcript.latest(room_tokens, is_shown)

    def _focused(self, source: Message, room_tokens: int) -> list[Summary]:
        """As much as fits of a source that `recall` asked for: its best matches, then its beginning."""
        matching = (match.block for match in self._search.found if match.block.message == source.id)
        return sorted(take_fitting(dict.fromkeys([*matching, *source.blocks]), room_tokens), key=lambda block: block.id)

    def _with_partners(self, run: list[Summary]) -> list[Summary]:
        """A recalled tool call brings the beginning of its results, and a recalled result that of its call."""
        message = self._transcript.messages.get(run[0].message) if run else None
        partners = self._transcript.tool_partners(message) if message else []
        firsts = [block for each in partners[:_MAX_PARTNERS] for block in each.beginning]
        return sorted(run + firsts, key=lambda block: block.id) if firsts else run

    def _check(self, policy: Policy, plan: Plan, turn: Turn) -> None:
        recalled, name = [block for passage in plan.recalled for block in passage], type(policy).__name__
        if (tokens := max(plan.recent_tokens, 0) + count_tokens(recalled)) > max(turn.room_tokens, 0):
            raise InputError(f"{name}.plan chose {tokens} tokens for a room of {turn.room_tokens}")
        if not all(self._transcript.holds(block) or block.message == self._layout.asked.id for block in recalled):
            raise InputError(f"{name}.plan chose a block that the session does not have")
