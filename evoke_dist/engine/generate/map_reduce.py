"""Answers a question with scope "all". It is asked of the stored KV one budget at a time, and answers are combined."""

import dataclasses
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evoke_client.api.requests import Question
from evoke_client.api.results import Progress
from evoke_client.errors import BudgetError
from evoke_dist.blocks.keys import Tokens
from evoke_dist.blocks.summary import Summary, count_tokens, passage_of, take_fitting
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.generate.layout import Prompt, placed, unkeyed
from evoke_dist.engine.generate.prompt import PromptBuilder
from evoke_dist.engine.generate.repair import repair
from evoke_dist.engine.generate.reply import ReplyGenerator, ReplyOptions
from evoke_dist.engine.generate.sampling import ReplySampler
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, Part, parts, tokens_in, with_sink
from evoke_dist.engine.kv.working_set import working_set
from evoke_dist.engine.scheduler.needs import Emit, Lane, Offload
from evoke_dist.engine.session.message import scratch
from evoke_dist.model.loading import Model

_PART = "Part {} of {} of a text:\n", "\n\nAnswer for this part only.\nQuestion:\n"
_ANSWERS = "A text was read in parts, with an answer for each.\n", "\nCombine these answers.\nQuestion:\n"
_NOTE_LABEL_TOKENS = 16  # for such as "Parts 1 to 4:"
_LEAST_NOTE_TOKENS = 2 * BLOCK_TOKENS


class _Note(NamedTuple):
    """The answer for a range of parts, which count from 1."""

    first: int
    last: int
    tokens: Tokens  # with its label


class MapReduce:
    def __init__(self, model: Model, kv: KVManager, builder: PromptBuilder, question: Question) -> None:
        self._model = model
        self._kv = kv
        self._builder = builder
        self._question = question
        self._layout = builder.layout
        self._encode = model.template.encode
        self._earlier = list[Prompt]()
        label_tokens = max(len(self._encode("".join(each).format(99999, 99999))) for each in (_PART, _ANSWERS))
        room = self._layout.room_tokens - self._layout.question_tokens - label_tokens
        if room < 2 * BLOCK_TOKENS:
            least = kv.budget_tokens - room + 2 * BLOCK_TOKENS
            raise BudgetError(f"scope 'all' needs a budget of at least {least} tokens for this question")
        self._note_tokens = min(max(question.max_tokens, _LEAST_NOTE_TOKENS), room // 3 - _NOTE_LABEL_TOKENS)
        self._room = room - self._note_tokens  # so two notes always fit, and each round of combining halves them

    async def prompt(self) -> Prompt:
        """The prompt for the final answer."""
        blocks = [block for message in self._builder.history() for block in message.blocks]
        batches = await Offload(Lane.BULK, lambda: list(self._batches(blocks)), abandonable=True)
        notes = list[_Note]()
        done_tokens = 0
        total_tokens = count_tokens(blocks)
        for number, (taken, passages) in enumerate(batches, 1):
            await Emit(Progress("Sweeping", done_tokens, total_tokens))
            context = self._fresh(_PART[0].format(number, len(batches))) + passages + self._fresh(_PART[1])
            notes.append(self._note(number, number, await self._answer(context)))
            done_tokens += count_tokens(taken)
        while sum(len(note.tokens) for note in notes) > self._room:
            await Emit(Progress("Merging"))
            notes = [await self._combined(group) for group in self._groups(notes)]
        asked = self._builder.asked
        prompt = self._layout.prompt([], self._asking(asked.spans, self._listed(notes)))
        prompt.other_tokens = total_tokens
        prompt.earlier = self._earlier
        with_sink(prompt.parts)
        return prompt

    def _batches(self, blocks: list[Summary]) -> Iterator[tuple[list[Summary], list[Part]]]:
        """In reading order. A row or a function is cut only if it is longer than a batch."""
        left = deque(blocks)
        while left:
            taken = take_fitting(left, self._room)
            while len(taken) > 1 and (excess := tokens_in(self._layout.passages(taken)) - self._room) > 0:
                del taken[max(len(take_fitting(taken, count_tokens(taken) - min(excess, self._room // 8))), 1) :]
            if len(taken) < len(left):
                cut = passage_of(left[len(taken)])
                taken = [block for block in taken if passage_of(block) != cut] or taken
            for _ in taken:
                left.popleft()
            passages = self._layout.passages(taken)
            yield taken, passages if tokens_in(passages) <= self._room else placed(taken)

    def _groups(self, notes: list[_Note]) -> Iterator[list[_Note]]:
        group = list[_Note]()
        for note in notes:
            if sum(len(each.tokens) for each in (*group, note)) > self._room:
                yield group
                group = []
            group.append(note)
        yield group

    async def _combined(self, notes: list[_Note]) -> _Note:
        if len(notes) == 1:
            return notes[0]
        return self._note(notes[0].first, notes[-1].last, await self._answer(self._listed(notes)))

    async def _answer(self, context: list[Part]) -> str:
        """A note has the question's sampling, but not its format."""
        last = self._asking([unkeyed(span) for span in self._builder.asked.spans], context)
        prompt = self._layout.prompt([], last, placed(scratch(self._model.template.generation_prompt)))
        with_sink(prompt.parts)
        await repair(self._kv, prompt)
        asked = self._question
        question = Question(asked.text, self._note_tokens, False, asked.temperature, asked.top_p, asked.seed)
        question = dataclasses.replace(question, ignore_eos=asked.ignore_eos, top_k=asked.top_k, min_p=asked.min_p)
        options = ReplyOptions(ReplySampler(self._model, question), streams=False)
        with working_set(self._kv) as attended:
            reply = ReplyGenerator(self._model, self._kv, attended, self._builder, prompt, question, options)
            await reply.run()
            attended.discard_open()
        self._earlier.append(prompt)
        return reply.text

    def _asking(self, spans: list[Summary], context: list[Part]) -> list[Part]:
        """The question's spans, with the context after their opener."""
        asked = parts(spans, Origin.FRESH)
        opened = len(self._builder.asked.opener)
        return asked[:opened] + context + asked[opened:]

    def _note(self, first: int, last: int, answer: str) -> _Note:
        label = f"\nPart {first}:\n" if first == last else f"\nParts {first} to {last}:\n"
        pieces = self._encode(label)[: _NOTE_LABEL_TOKENS - 1], self._encode(answer.strip())[: self._note_tokens]
        return _Note(first, last, np.concatenate((*pieces, self._encode("\n")[-1:])))

    def _listed(self, notes: list[_Note]) -> list[Part]:
        answers = [span for note in notes for span in scratch(note.tokens)]
        return self._fresh(_ANSWERS[0]) + placed(answers) + self._fresh(_ANSWERS[1])

    def _fresh(self, text: str) -> list[Part]:
        return placed(scratch(self._encode(text)))
