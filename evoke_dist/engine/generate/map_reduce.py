"""A question about everything: it is put to the stored KV a budget at a time, and the partial answers are merged."""

import dataclasses
from collections import deque
from collections.abc import Iterator

import numpy as np

from evoke_dist.api.requests import Question
from evoke_dist.api.results import Progress
from evoke_dist.blocks.keys import Tokens
from evoke_dist.blocks.summary import Summary, count_tokens, leading
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.generate.prompt import Composer, Prompt, tokens_in, unkeyed
from evoke_dist.engine.generate.reply import Generation
from evoke_dist.engine.kv.manager import Origin, Part
from evoke_dist.engine.kv.working_set import parts, with_sink, working_set
from evoke_dist.engine.session.message import scratch
from evoke_dist.errors import BudgetError
from evoke_dist.recall import notes

_STRONG_MATCH = 0.5  # of the best in the whole session
_RELEVANT_LINE = 0.5  # of the best line's similarity to the question


class Sweep:
    def __init__(self, composer: Composer, question: Question) -> None:
        self._composer, self._work, self._question = composer, composer.work, question
        self._template = composer.work.runtime.runner.model.template
        room = composer.room - composer.own_tokens - composer.label_tokens
        if room < 2 * BLOCK_TOKENS:
            least = self._work.lease.budget_tokens - room + 2 * BLOCK_TOKENS
            raise BudgetError(f"scope 'all' needs a budget of at least {least} tokens for this question")
        self._note_tokens = min(max(question.max_tokens, BLOCK_TOKENS), room // 6)
        self._room = room - self._note_tokens
        self._search = composer.search([question.text])

    def prompt(self) -> Prompt:
        """For the final answer. A list is the union of the partial ones, since a model would lose items of it."""
        blocks = [block for message in self._composer.history() for block in message.blocks]
        done, total, found = 0, count_tokens(blocks), list[list[str]]()
        for taken, passages in self._passes(blocks):
            self._work.call.emit(Progress("Sweeping", done, total))
            text = "".join(block.text for block in taken)
            found.append(notes.supported_lines(self._answer(passages), text, self._question.text))
            done += count_tokens(taken)
        lines = notes.distinct([line for note in found for line in note])
        if lines and notes.asks_for_a_list(self._question.text):
            prompt = self._composer.around([], self._composer.asked.spans)
            prompt.answer = self._template.encode("\n".join(f"- {line}" for line in self._relevant(lines)))
        else:
            merged = self._merged([self._note("\n".join(note)) for note in found if note])
            prompt = self._composer.around(merged, self._composer.asked.spans)
        prompt.other_tokens = total
        with_sink(prompt.parts)
        return prompt

    def _passes(self, blocks: list[Summary]) -> Iterator[tuple[list[Summary], list[list[Part]]]]:
        """Each is in reading order, except that its strong matches stand last, next to the question."""
        matches, left = self._search.matches(), deque(blocks)
        strong = {match.block for match in matches if match.score >= _STRONG_MATCH * matches[0].score}
        while left:
            taken = leading(left, self._room)
            while True:
                passages = self._composer.passages([[block] for block in sorted(taken, key=strong.__contains__)])
                if len(taken) == 1 or tokens_in(*passages) <= self._room:  # the sources' names need room too
                    break
                taken.pop()
            for _ in taken:
                left.popleft()
            yield taken, passages

    def _answer(self, passages: list[list[Part]]) -> str:
        prompt = self._composer.around(passages, [unkeyed(span) for span in self._composer.asked.spans])
        with_sink(prompt.parts)
        question = dataclasses.replace(self._question, max_tokens=self._note_tokens, remember=False, stop=())
        with working_set(self._work) as attended:
            (generation := Generation(attended, self._composer, prompt, question)).run(lambda _: None)
            attended.discard_open()
        return generation.text

    def _note(self, text: str) -> Tokens:
        return np.concatenate((self._template.encode(text)[: self._note_tokens], self._template.encode("\n")))

    def _merged(self, found: list[Tokens]) -> list[list[Part]]:
        """Has the model answer from as many notes as fit, until all that are left fit."""
        count = self._room // (self._note_tokens + 2)
        while sum(map(len, found)) > self._room:
            self._work.call.emit(Progress("Merging"))
            groups = (self._merged(found[at : at + count]) for at in range(0, len(found), count))
            found = [self._note(self._answer(group)) for group in groups]
        return [parts(scratch(note), Origin.FRESH) for note in found]

    def _relevant(self, lines: list[str]) -> list[str]:
        similarity = self._work.runtime.runner.embed(lines).astype(np.float32) @ self._search.embeddings[0]
        least = min(_RELEVANT_LINE * similarity.max(), similarity.max())
        return [line for line, each in zip(lines, similarity, strict=True) if each >= least]
