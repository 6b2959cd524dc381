"""Writes a reply of any length within the budget."""

import itertools
import time
from collections.abc import Callable, Collection, Iterator
from typing import Literal

from evoke_dist.api.requests import Question
from evoke_dist.api.results import Token
from evoke_dist.blocks.summary import Summary
from evoke_dist.documents.cutting import BLOCK_TOKENS, ends_block
from evoke_dist.engine.generate.prompt import Composer, Prompt
from evoke_dist.engine.generate.search import Search
from evoke_dist.engine.kv.manager import Origin, Part
from evoke_dist.engine.kv.working_set import WorkingSet, chunks, parts
from evoke_dist.engine.session.message import Drafter, Message
from evoke_dist.model.sampling import Logits, Sampler, TextStream, logprob


class Generation:
    def __init__(self, attended: WorkingSet, composer: Composer, prompt: Prompt, question: Question) -> None:
        self._attended, self._work, self._question = attended, attended.work, question
        self._composer, self._prompt, self._model = composer, prompt, attended.work.runtime.runner.model
        self._recent, self._passages = list(prompt.recent), list(prompt.passages)
        self._latest: list[Part] = []  # the passage that the reply itself last recalled
        self._header = prompt.header
        self._blocks: list[Part] = []  # the reply's own
        self.text = ""
        self.tokens = 0
        self.first_token_at = self.last_token_at = 0.0
        self.finish_reason: Literal["stop", "length"] = "length"

    def run(self, emit: Callable[[str], None]) -> None:
        """Makes the prompt hot, and writes the reply. What it recalls on the way is added to the prompt's passages."""
        logits = self._attended.extend(self._prompt.parts, wants_logits=True)
        assert logits is not None
        stream = TextStream(self._model.template.decode, self._question.stop)
        with self._work.runtime.runner.replying():
            known = self._prompt.answer
            pieces = self._pieces(logits, stream) if known is None else self._recited(known.tolist(), stream)
            for piece in itertools.chain(pieces, map(TextStream.finish, [stream])):
                if piece:
                    self.text += piece
                    emit(piece)
        if stream.stopped:
            self.finish_reason = "stop"

    def _recited(self, tokens: list[int], stream: TextStream) -> Iterator[str]:
        self.first_token_at = self.last_token_at = time.perf_counter()
        self.finish_reason = "stop" if len(tokens) <= self._question.max_tokens else "length"
        for token in tokens[: self._question.max_tokens]:
            if not stream.stopped:
                self.tokens += 1
                yield stream.push(token)

    def _pieces(self, logits: Logits, stream: TextStream) -> Iterator[str]:
        question = self._question
        sample = Sampler(question.temperature, question.top_p, question.seed)
        while True:
            token, before = sample(logits), self.text
            self.last_token_at = time.perf_counter()
            self.first_token_at = self.first_token_at or self.last_token_at
            if token in self._model.end_tokens and not question.ignore_eos:
                self._tell(token, "", logits)
                self.finish_reason = "stop"
                return
            self._tell(token, piece := stream.push(token), logits)
            self.tokens += 1
            yield piece
            if stream.stopped or self.tokens == question.max_tokens:
                return
            if piece and not piece[0].isalnum():
                self._recall(Search.linked, before)
            if self._room_tokens() < 1:
                if not self._work.policy.bounded:
                    return
                self._close_block()  # a block's key names one context, so the context changes only between blocks
                self._make_room(1)
            logits = self._attended.decode(token)
            if ends_block(len(written := self._attended.open_tokens), piece):
                self._close_block()
                self._recall(Search.resembling, self._model.template.decode(written))

    def _tell(self, token: int, piece: str, logits: Logits) -> None:
        if self._question.tells_tokens:
            self._work.call.emit(
                Token(self.tokens, token, piece, logprob(logits, token), token in self._model.end_tokens)
            )

    def _recall(self, find: Callable[[Search, str, Collection[Summary]], Summary | None], text: str) -> None:
        search, place = self._prompt.search, self._prompt.recalls_before
        if not search or not place or not (block := find(search, text, [p.span for p in self._attended.parts])):
            return
        self._close_block()
        self._passages, self._latest = self._passages + [self._latest] * bool(self._latest), []
        passage = self._composer.passage([block], after="")
        if self._make_room(sum(len(part.span) for part in passage) + BLOCK_TOKENS):
            self._attended.insert(passage, place)
            self._prompt.passages.append(passage)
            self._latest = passage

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
            tokens = sum(len(part.span) for part in chunk)
            if not (self._make_room(tokens) if self._work.policy.bounded else tokens <= self._room_tokens()):
                break  # the rest is computed if it is ever needed
            attended.extend(chunk)
            self._work.save(chunk)
            self._blocks += [part for part in chunk if not part.span.framing]
        return message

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
                gone, self._latest = self._latest, []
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
