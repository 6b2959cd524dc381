"""Writes a reply of any length within the budget."""

import time
from typing import Literal

from evoke_dist.blocks.cutting import BLOCK_TOKENS, ends_block
from evoke_dist.engine.message import Drafter, Message
from evoke_dist.engine.prompt import Prompt
from evoke_dist.engine.working_set import WorkingSet, chunks, parts
from evoke_dist.engine.workspace import Origin, Part
from evoke_dist.model.sampling import Logits, Sampler, TextStream
from evoke_dist.requests import Question


class Generation:
    def __init__(self, attended: WorkingSet, prompt: Prompt, question: Question) -> None:
        self._attended, self._work, self._question = attended, attended.work, question
        self._model = attended.work.runtime.runner.model
        self._recent, self._passages = list(prompt.recent), list(prompt.passages)
        self._header = prompt.header
        self._blocks: list[Part] = []  # the reply's own
        self.text = ""
        self.tokens = 0
        self.first_token_at = self.last_token_at = 0.0
        self.finish_reason: Literal["stop", "length"] = "length"

    def run(self, logits: Logits) -> None:
        question = self._question
        sample = Sampler(question.temperature, question.top_p, question.seed)
        stream = TextStream(self._model.template.decode, question.stop)
        while True:
            token = sample(logits)
            self.last_token_at = time.perf_counter()
            self.first_token_at = self.first_token_at or self.last_token_at
            if token in self._model.end_tokens and not question.ignore_eos:
                self.finish_reason = "stop"
                break
            self.tokens += 1
            self._emit(piece := stream.push(token))
            if stream.stopped or self.tokens == question.max_tokens:
                break
            if self._room_tokens() < 1:
                self._close_block()  # a block's key names one context, so the context changes only between blocks
                self._make_room(1)
            logits = self._attended.decode(token)
            if ends_block(len(self._attended.open_tokens), piece):
                self._close_block()
        self._emit(stream.finish())
        if stream.stopped:
            self.finish_reason = "stop"

    def as_message(self, drafter: Drafter) -> Message:
        """The reply as the template writes it in later turns. Generated blocks that agree with it keep their KV."""
        attended = self._attended
        message = drafter.message("assistant", self.text, first_blocks=[part.span.tokens for part in self._blocks])
        generated, kept = self._header + self._blocks, 0
        for part, span in zip(generated, message.spans, strict=False):
            if part.span.tokens.tolist() != span.tokens.tolist():
                break
            self._work.adopt(part, span)
            kept += 1
        self._work.save(self._header[:kept])
        attended.discard_open()
        attended.drop(generated[kept:])
        self._blocks = generated[len(self._header) : kept]
        for chunk in chunks(parts(message.spans[kept:], Origin.FRESH), BLOCK_TOKENS):
            if not self._make_room(sum(len(part.span) for part in chunk)):
                break  # the rest is computed if it is ever needed
            attended.extend(chunk)
            self._work.save(chunk)
            self._blocks += [part for part in chunk if not part.span.framing]
        return message

    def _emit(self, piece: str) -> None:
        if piece:
            self.text += piece
            self._work.call.emit(piece)

    def _close_block(self) -> None:
        if self._attended.open_tokens:
            self._blocks.append(self._attended.close_block())
            if self._question.remember:
                self._work.save(self._blocks[-1:])

    def _room_tokens(self) -> int:
        return self._work.lease.budget_tokens - self._attended.tokens

    def _make_room(self, tokens: int) -> bool:
        """Gives up recent text, then weak recalls, then the reply's own oldest blocks; never the question."""
        while self._room_tokens() < tokens:
            gone = self._least_recent() or (self._passages.pop(0) if self._passages else self._oldest_own())
            if not gone:
                return False
            self._attended.drop(gone)
        return True

    def _least_recent(self) -> list[Part]:
        blocks = [part.span for part in self._recent if not part.span.framing]
        victim = self._work.ranked(blocks, self._attended.parts)[0] if blocks else None
        # A message's framing goes with its last block, unless it opens the working set and so is the sink.
        open_messages = {block.message for block in blocks if block is not victim} | {
            self._attended.parts[0].span.message
        }
        gone = [part for part in self._recent if part.span is victim or part.span.message not in open_messages]
        self._recent = [part for part in self._recent if part not in gone]
        return gone

    def _oldest_own(self) -> list[Part]:
        return [part for part in self._attended.parts if part in self._blocks][:1]
