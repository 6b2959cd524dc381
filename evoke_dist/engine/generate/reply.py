"""Generates a reply of any length within the budget."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from evoke_client.api.requests import Question
from evoke_client.api.results import Logprob, PromptSize, Token
from evoke_dist.blocks.keys import Tokens
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.context.messages import Message
from evoke_dist.documents.cutting import BLOCK_TOKENS, ends_block
from evoke_dist.engine.generate.drafts import draft
from evoke_dist.engine.generate.layout import Prompt
from evoke_dist.engine.generate.prompt import PromptBuilder
from evoke_dist.engine.generate.sampling import ReplySampler
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, Part, chunks, parts, tokens_in
from evoke_dist.engine.kv.working_set import WorkingSet
from evoke_dist.engine.scheduler.needs import Emit, PassOutput, SamplingParams, process_text
from evoke_dist.engine.session.message import joined
from evoke_dist.model.detokenizer import Detokenizer
from evoke_dist.model.loading import Model


@dataclass(frozen=True)
class ReplyOptions:
    sampler: ReplySampler
    to_message: Callable[[str, Sequence[Tokens]], Message] | None = None  # from the reply's text and its blocks
    first_piece: str = ""  # the text begins with it, though the prompt has its tokens
    prompt_tokens: int | None = None  # to emit before the text
    scores_prompt: bool = False
    streams: bool = True


class ReplyGenerator:
    def __init__(
        self,
        model: Model,
        kv: KVManager,
        attended: WorkingSet,
        builder: PromptBuilder,
        prompt: Prompt,
        question: Question,
        options: ReplyOptions,
    ) -> None:
        self._template, self._end_tokens, self._kv, self._attended = model.template, model.end_tokens, kv, attended
        self._layout, self._may_evict = builder.layout, builder.policy.bounded
        self._prompt, self._question, self._options, self._sampler = prompt, question, options, options.sampler
        self._detokenizer = Detokenizer(
            model.template.reply_tokenizer,
            question.stop,
            reasoning=self._sampler.reasoning,
            translator=self._sampler.translator,
        )
        self._recent = list(prompt.recent)  # these two have what is still in the working set
        self._expendable = list(prompt.expendable)
        self._last_recalled: list[Part] = []  # the passage that the reply itself recalled last
        self._blocks: list[Part] = []  # the reply's own
        self.text, self.tokens = "", 0
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] | None = None
        self.first_token_at = self.last_token_at = 0.0
        self.finish_reason: Literal["stop", "length"] = "length"

    @property
    def stop_string(self) -> str | None:
        return self._detokenizer.stop_string

    async def run(self) -> None:
        """Makes the prompt hot and generates the reply. Passages that it recalls on the way are added to the prompt."""
        first = await self._prefill()
        self.first_token_at = self.last_token_at = time.perf_counter()
        if self._options.prompt_tokens is not None:
            await Emit(PromptSize(self._options.prompt_tokens))
        await self._write(self._options.first_piece)
        await self._generate(first)
        await self._write(self._detokenizer.finish())
        if self._detokenizer.stopped:
            self.finish_reason = "stop"

    async def as_message(self) -> Message:
        """Returns the reply as the template renders it in later turns. Blocks that are the same there keep their KV."""
        kv, attended, header, to_message = self._kv, self._attended, self._prompt.header, self._options.to_message
        assert to_message
        blocks = [part.span.tokens for part in self._blocks]
        message = await process_text(
            len(self._question.reply_start) + len(self.text), lambda: to_message(self.text, blocks)
        )
        later_spans = message.spans[len(header) + len(self._blocks) :]
        if later_spans:
            await self._close_as(later_spans[0])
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
        await self._lease_for(count_tokens(message.spans[kept:]))
        for chunk in chunks(parts(message.spans[kept:], Origin.FRESH), BLOCK_TOKENS):
            tokens = tokens_in(chunk)
            if not (self._make_room(tokens) if self._may_evict else tokens <= attended.room_tokens):
                break  # the rest is computed if it is ever needed
            await attended.extend(chunk)
            await kv.save(chunk)
            self._blocks += [part for part in chunk if not part.span.framing]
        await attended.save_state()
        return message

    async def _prefill(self) -> PassOutput:
        placed, sampler = self._prompt.parts, self._sampler
        sampler.begin(tokens := joined([part.span for part in placed]))
        if not self._options.scores_prompt:
            return await self._attended.extend(placed, sampler.params())
        first, scores = await self._attended.score(placed, sampler.params())
        scored = zip(tokens.tolist(), [(None, ()), *scores], strict=True)
        self.prompt_logprobs = await process_text(
            len(scores) * (1 + (self._question.logprobs or 0)),
            lambda: [sampler.describe(token, *score) for token, score in scored],
        )
        return first

    async def _generate(self, sampled: PassOutput) -> None:
        question, attended, sampler = self._question, self._attended, self._sampler
        search = self._prompt.search if self._prompt.recalls_before else None
        while True:
            assert sampled.token is not None
            token = sampled.token
            before = self.text
            await sampler.accept(token)
            ends = token in self._end_tokens and not question.ignore_eos
            piece = "" if ends else self._detokenizer.push(token, may_stop=self.tokens >= question.min_tokens)
            if sampled.logprob is not None:
                logprob = sampled.logprob
                details = None if question.logprobs is None else sampler.describe(token, logprob, sampled.top)
                # Evaluation tools drop the last token of a scored prompt, so even an end token must be there.
                self.logprobs += [details] if details and (self._options.scores_prompt or not ends) else []
                await Emit(Token(self.tokens, token, piece, logprob, token in self._end_tokens, details))
            self.tokens += not ends
            await self._write(piece)
            if ends or sampler.is_complete:
                self.finish_reason = "stop"
                return
            if self._detokenizer.stopped or self.tokens == question.max_tokens:
                return
            if search and piece and not piece[0].isalnum():  # a word has just ended
                await self._recall(search.linked(before, [part.span for part in attended.parts]))
            await self._lease_for(BLOCK_TOKENS + self._kv.draft_tokens)
            if attended.room_tokens < 1:
                if not self._may_evict:
                    return
                await self._close_block()  # a block's key names one context, so the context changes only between blocks
                self._make_room(1)
            sampled = await attended.decode(token, sampler.params(), functools.partial(self._guess_after, token))
            self.last_token_at = time.perf_counter()
            if ends_block(len(written := attended.open_tokens), piece):
                await self._close_block()
                if search:
                    passage = self._template.decode(written)
                    await self._recall(await search.resembling(passage, [part.span for part in attended.parts]))

    def _guess_after(self, token: int) -> list[tuple[int, SamplingParams]]:
        most_tokens = min(self._kv.draft_tokens, self._question.max_tokens - self.tokens - 1)
        if most_tokens < 1 or not self._sampler.can_look_ahead:
            return []
        guessed = draft(np.append(self._attended.tokens, token), most_tokens)
        return [(id, self._sampler.params(ahead)) for ahead, id in enumerate(guessed, 1)]

    async def _lease_for(self, new_tokens: int) -> None:
        if self._kv.lease.budget_tokens < self._kv.budget_tokens:
            await self._kv.lease_for(self._kv.budget_tokens - self._attended.room_tokens + new_tokens)

    async def _write(self, piece: str) -> None:
        self.text += piece
        if piece and self._options.streams:
            await Emit(piece)

    async def _recall(self, block: Summary | None) -> None:
        if not block or not self._prompt.recalls_before:
            return
        await self._close_block()
        if self._last_recalled:
            self._expendable.insert(0, self._last_recalled)
            self._last_recalled = []
        passage = self._layout.passages([block])
        if self._make_room(tokens_in(passage) + BLOCK_TOKENS):
            await self._attended.insert(passage, self._prompt.recalls_before)
            at = self._prompt.parts.index(self._prompt.recalls_before)
            self._prompt.parts[at:at] = passage
            self._prompt.recalled += [part for part in passage if not part.span.framing]
            self._last_recalled = passage

    async def _close_block(self) -> None:
        if self._attended.open_tokens:
            self._blocks.append(self._attended.close_block())
            if self._question.remember:
                await self._kv.save(self._blocks[-1:])

    async def _close_as(self, span: Summary) -> None:
        """Closes the last block if it is this span. The token at which a reply was cut off has not run yet."""
        attended = self._attended
        written = attended.open_tokens
        wanted = span.tokens.tolist()
        missing = wanted[len(written) :]
        if not written or written + missing != wanted or len(missing) > min(attended.room_tokens, 1):
            return
        if missing:
            attended.discard_draft()  # it was decoded before a lossy codec rounded the question
            await attended.decode(missing[0], SamplingParams(), list)
        await self._close_block()

    def _make_room(self, tokens: int) -> bool:
        """Drops what the prompt needs least, then the reply's own oldest blocks, but never the question."""
        while self._attended.room_tokens < tokens:
            gone = self._take_recent() or (self._expendable.pop() if self._expendable else self._oldest_own())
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
