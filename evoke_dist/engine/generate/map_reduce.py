"""Answers a question with scope "all". It is asked of the stored KV one budget at a time, and the notes are merged."""

import dataclasses
from collections import deque
from collections.abc import Iterator

import numpy as np

from evoke_dist.api.requests import Question
from evoke_dist.api.results import Progress
from evoke_dist.blocks.keys import Tokens
from evoke_dist.blocks.summary import Summary, count_tokens, take_fitting
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.generate.layout import Prompt, unkeyed
from evoke_dist.engine.generate.prompt import PromptBuilder
from evoke_dist.engine.generate.reply import ReplyGenerator, ReplyOptions
from evoke_dist.engine.generate.sampling import ReplySampler
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, Part, parts, tokens_in, with_sink
from evoke_dist.engine.kv.working_set import working_set
from evoke_dist.engine.scheduler.needs import Emit, Lane, Offload
from evoke_dist.engine.session.embedding import embed
from evoke_dist.engine.session.message import scratch
from evoke_dist.errors import BudgetError
from evoke_dist.model.loading import Model
from evoke_dist.recall import notes

_STRONG_MATCH = 0.5  # relative to the best match in the whole session
_RELEVANT_LINE = 0.5  # relative to the best line's similarity to the question


class MapReduce:
    def __init__(self, model: Model, kv: KVManager, builder: PromptBuilder, question: Question) -> None:
        self._model, self._kv, self._builder, self._question = model, kv, builder, question
        self._layout, self._encode = builder.layout, model.template.encode
        room = self._layout.room_tokens - self._layout.question_tokens - self._layout.label_tokens
        if room < 2 * BLOCK_TOKENS:
            least = kv.budget_tokens - room + 2 * BLOCK_TOKENS
            raise BudgetError(f"scope 'all' needs a budget of at least {least} tokens for this question")
        self._note_tokens = min(max(question.max_tokens, BLOCK_TOKENS), room // 6)
        self._room = room - self._note_tokens
        self._search = builder.search([question.text])

    async def prompt(self, is_free_text: bool) -> Prompt:
        """The prompt for the final answer. A list in free text is the union of the notes: a model would lose items."""
        await self._search.run()
        blocks = [block for message in self._builder.history() for block in message.blocks]
        done, total, found = 0, count_tokens(blocks), list[list[str]]()
        for taken, passages in self._batches(blocks):
            await Emit(Progress("Sweeping", done, total))
            text = "".join(block.text for block in taken)
            found.append(notes.supported_lines(await self._answer(passages), text, self._question.text))
            done += count_tokens(taken)
        lines = await Offload(Lane.BULK, lambda: notes.distinct([line for note in found for line in note]), True)
        if lines and is_free_text and notes.asks_for_a_list(self._question.text):
            prompt = self._layout.prompt([], self._builder.asked.spans)
            prompt.answer = self._encode("\n".join(f"- {line}" for line in await self._relevant(lines)))
        else:
            merged = await self._merged([self._note("\n".join(note)) for note in found if note])
            prompt = self._layout.prompt(merged, self._builder.asked.spans)
        prompt.other_tokens = total
        with_sink(prompt.parts)
        return prompt

    def _batches(self, blocks: list[Summary]) -> Iterator[tuple[list[Summary], list[list[Part]]]]:
        """Each batch is in reading order, except that its strong matches come last, next to the question."""
        matches, left = self._search.found, deque(blocks)
        strong = {match.block for match in matches if match.score >= _STRONG_MATCH * matches[0].score}
        while left:
            taken = take_fitting(left, self._room)
            while True:
                passages = self._layout.passages([[block] for block in sorted(taken, key=strong.__contains__)])
                if len(taken) == 1 or tokens_in(*passages) <= self._room:  # the sources' names need room too
                    break
                taken.pop()
            for _ in taken:
                left.popleft()
            yield taken, passages

    async def _answer(self, passages: list[list[Part]]) -> str:
        prompt = self._layout.prompt(passages, [unkeyed(span) for span in self._builder.asked.spans], is_note=True)
        with_sink(prompt.parts)
        asked = self._question  # a note has its sampling, but not its format
        question = Question(asked.text, self._note_tokens, False, asked.temperature, asked.top_p, asked.seed)
        question = dataclasses.replace(question, ignore_eos=asked.ignore_eos, top_k=asked.top_k, min_p=asked.min_p)
        options = ReplyOptions(ReplySampler(self._model, question), streams=False)
        with working_set(self._kv) as attended:
            reply = ReplyGenerator(self._model, self._kv, attended, self._builder, prompt, question, options)
            await reply.run()
            attended.discard_open()
        return reply.text

    def _note(self, text: str) -> Tokens:
        return np.concatenate((self._encode(text)[: self._note_tokens], self._encode("\n")))

    async def _merged(self, found: list[Tokens]) -> list[list[Part]]:
        """Replaces groups of notes with the model's answer from them, until all the notes fit the room."""
        count = self._room // (self._note_tokens + 2)
        while sum(map(len, found)) > self._room:
            await Emit(Progress("Merging"))
            groups = [found[at : at + count] for at in range(0, len(found), count)]
            found = [self._note(await self._answer(await self._merged(group))) for group in groups]
        return [parts(scratch(note), Origin.FRESH) for note in found]

    async def _relevant(self, lines: list[str]) -> list[str]:
        similarity = (await embed(lines)).astype(np.float32) @ self._search.embeddings[0]
        least = min(_RELEVANT_LINE * similarity.max(), similarity.max())
        return [line for line, each in zip(lines, similarity, strict=True) if each >= least]
