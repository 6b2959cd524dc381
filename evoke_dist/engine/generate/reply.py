"""Generates a reply of any length within the budget."""

import time
from typing import Literal

import numpy as np

from evoke_dist.api.requests import Question
from evoke_dist.api.results import Token
from evoke_dist.blocks.summary import Summary
from evoke_dist.documents.cutting import BLOCK_TOKENS, ends_block
from evoke_dist.engine.generate.detokenizer import Detokenizer
from evoke_dist.engine.generate.layout import Prompt
from evoke_dist.engine.generate.prompt import PromptBuilder
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, Part, chunks, parts, tokens_in
from evoke_dist.engine.kv.working_set import WorkingSet
from evoke_dist.engine.scheduler.needs import Emit, PassOutput, SamplingParams, process_text
from evoke_dist.engine.session.message import Message, MessageFactory
from evoke_dist.model.loading import Model


class ReplyGenerator:
    def __init__(
        self,
        model: Model,
        kv: KVManager,
        attended: WorkingSet,
        builder: PromptBuilder,
        prompt: Prompt,
        question: Question,
        streams: bool = True,
    ) -> None:
        self._template, self._end_tokens, self._kv, self._attended = model.template, model.end_tokens, kv, attended
        self._layout, self._may_evict = builder.layout, builder.policy.bounded
        self._prompt, self._question, self._streams = prompt, question, streams
        self._random = np.random.default_rng(None if question.seed is None else question.seed % 2**64)
        self._detokenizer = Detokenizer(model.template.tokenizer, question.stop)
        self._recent, self._passages = list(prompt.recent), list(prompt.passages)  # those still in the working set
        self._last_recalled: list[Part] = []  # the passage that the reply itself recalled last
        self._blocks: list[Part] = []  # the reply's own
        self.text, self.tokens = "", 0
        self.first_token_at = self.last_token_at = 0.0
        self.finish_reason: Literal["stop", "length"] = "length"

    async def run(self) -> None:
        """Makes the prompt hot and generates the reply. Passages that it recalls on the way are added to the prompt."""
        first = await self._attended.extend(self._prompt.parts, self._sampling())
        self.first_token_at = self.last_token_at = time.perf_counter()
        known = self._prompt.answer
        await (self._generate(first) if known is None else self._recite(known.tolist()))
        await self._write(self._detokenizer.finish())
        if self._detokenizer.stopped:
            self.finish_reason = "stop"

    async def as_message(self, factory: MessageFactory) -> Message:
        """Returns the reply as the template renders it in later turns. Blocks that are the same there keep their KV."""
        kv, attended, header = self._kv, self._attended, self._prompt.header
        blocks = [part.span.tokens for part in self._blocks]
        message = await process_text(
            len(self.text), lambda: factory.message("assistant", self.text, first_blocks=blocks)
        )
        generated, kept = header + self._blocks, 0
        for part, span in zip(generated, message.spans, strict=False):
            if part.span.tokens.tolist() != span.tokens.tolist():
                break
            kv.adopt(part, span)
            kept += 1
        await kv.save(header[:kept])
        attended.discard_open()
        attended.drop(generated[kept:])
        self._blocks = generated[len(header) : kept]
        for chunk in chunks(parts(message.spans[kept:], Origin.FRESH), BLOCK_TOKENS):
            tokens = tokens_in(chunk)
            if not (self._make_room(tokens) if self._may_evict else tokens <= attended.room_tokens):
                break  # the rest is computed if it is ever needed
            await attended.extend(chunk)
            await kv.save(chunk)
            self._blocks += [part for part in chunk if not part.span.framing]
        return message

    async def _generate(self, sampled: PassOutput) -> None:
        question, attended = self._question, self._attended
        search = self._prompt.search if self._prompt.recalls_before else None
        while True:
            token = sampled.token
            assert token is not None
            is_end, before = token in self._end_tokens, self.text
            ends = is_end and not question.ignore_eos
            piece = "" if ends else self._detokenizer.push(token)
            if sampled.logprob is not None:
                await Emit(Token(self.tokens, token, piece, sampled.logprob, is_end))
            if ends:
                self.finish_reason = "stop"
                return
            self.tokens += 1
            await self._write(piece)
            if self._detokenizer.stopped or self.tokens == question.max_tokens:
                return
            if search and piece and not piece[0].isalnum():  # a word has just ended
                await self._recall(search.linked(before, [part.span for part in attended.parts]))
            if attended.room_tokens < 1:
                if not self._may_evict:
                    return
                await self._close_block()  # a block's key names one context, so the context changes only between blocks
                self._make_room(1)
            sampled = await attended.decode(token, self._sampling())
            self.last_token_at = time.perf_counter()
            if ends_block(len(written := attended.open_tokens), piece):
                await self._close_block()
                if search:
                    passage = self._template.decode(written)
                    await self._recall(await search.resembling(passage, [part.span for part in attended.parts]))

    async def _recite(self, tokens: list[int]) -> None:
        self.finish_reason = "stop" if len(tokens) <= self._question.max_tokens else "length"
        for token in tokens[: self._question.max_tokens]:
            if not self._detokenizer.stopped:
                self.tokens += 1
                await self._write(self._detokenizer.push(token))

    def _sampling(self) -> SamplingParams:
        question = self._question
        return SamplingParams(question.temperature, question.top_p, self._random.random(), question.tells_tokens)

    async def _write(self, piece: str) -> None:
        self.text += piece
        if piece and self._streams:
            await Emit(piece)

    async def _recall(self, block: Summary | None) -> None:
        if not block or not self._prompt.recalls_before:
            return
        await self._close_block()
        self._passages, self._last_recalled = self._passages + [self._last_recalled] * bool(self._last_recalled), []
        (passage,) = self._layout.passages([[block]])
        if self._make_room(tokens_in(passage) + BLOCK_TOKENS):
            await self._attended.insert(passage, self._prompt.recalls_before)
            self._prompt.passages.append(passage)
            self._last_recalled = passage

    async def _close_block(self) -> None:
        if self._attended.open_tokens:
            self._blocks.append(self._attended.close_block())
            if self._question.remember:
                await self._kv.save(self._blocks[-1:])

    def _make_room(self, tokens: int) -> bool:
        """Drops recent text, then the weakest recalls, then the reply's own oldest blocks, but never the question."""
        while self._attended.room_tokens < tokens:
            gone = self._take_recent() or (self._passages.pop(0) if self._passages else self._oldest_own())
            if not gone:
                gone, self._last_recalled = self._last_recalled, []
            if not gone:
                return False
            self._attended.drop(gone)
        return True

    def _take_recent(self) -> list[Part]:
        """Takes the recent block that the policy would evict first."""
        placed, blocks = self._attended.parts, [part.span for part in self._recent if not part.span.framing]
        victim = self._kv.allocator.ranked(blocks, placed)[0] if blocks else None
        # A message's framing goes with its last block, unless it is the attention sink.
        staying = {block.message for block in blocks if block is not victim} | {placed[0].span.message}
        gone = [part for part in self._recent if part.span is victim or part.span.message not in staying]
        self._recent = [part for part in self._recent if part not in gone]
        return gone

    def _oldest_own(self) -> list[Part]:
        return [part for part in self._attended.parts if part in self._blocks][:1]
