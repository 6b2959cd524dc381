"""The ordered parts that a forward pass attends to. A token's position is its index in this order."""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile

import numpy as np

from evoke_client.api.requests import CODECS
from evoke_dist.blocks.keys import NO_CONTEXT, Tokens, extend_context
from evoke_dist.blocks.summary import SCRATCH, Summary, adjacent_runs, count_tokens
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, Part, chunks, parts, tokens_in
from evoke_dist.engine.kv.recurrence import Recurrence
from evoke_dist.engine.scheduler.needs import (
    Carry,
    Compacted,
    ForwardPass,
    Mass,
    PassOutput,
    Ranked,
    SamplingParams,
    Scoring,
)
from evoke_dist.engine.scheduler.page_pool import Slots
from evoke_dist.engine.session.message import joined, scratch

_WARM_UP_TOKENS = 128


@contextmanager
def working_set(kv: KVManager) -> Iterator["WorkingSet"]:
    opened = WorkingSet(kv)
    with kv.allocator.holding(opened.parts):
        yield opened
        opened.discard_draft()


class WorkingSet:
    """Callers must keep it within the budget. The session's other hot blocks are evicted to make room for it."""

    def __init__(self, kv: KVManager) -> None:
        self._kv, self._allocator, self._transcript = kv, kv.allocator, kv.transcript
        self.parts: list[Part] = []
        self.open_tokens: list[int] = []  # generated, and not yet part of a block
        self._open_slots: Slots = np.empty(0, np.int32)
        self._draft = deque[tuple[ForwardPass, PassOutput]]()  # guessed tokens that have been decoded ahead
        self._context = object()  # replaced whenever what was decoded ahead may no longer hold
        self._recurrence = kv.hybrid and Recurrence(kv, kv.hybrid)

    @property
    def room_tokens(self) -> int:
        """What it leaves of the budget."""
        return self._kv.budget_tokens - tokens_in(self.parts) - len(self.open_tokens)

    @property
    def slots(self) -> Slots:
        return np.concatenate([*_slots(self.parts), self._open_slots])

    @property
    def tokens(self) -> Tokens:
        return np.concatenate([*(part.span.tokens for part in self.parts), np.array(self.open_tokens, np.int32)])

    async def extend(
        self,
        new: Sequence[Part],
        sampling: SamplingParams | None = None,
        on_prefill: Callable[[list[Part]], Awaitable[None]] | None = None,
    ) -> PassOutput:
        """Appends parts and makes them hot: it restores what it can, and prefills the rest.

        No FRESH part may come before an IN_PLACE one. With `sampling`, the last part must be FRESH.
        """
        self.discard_draft()
        kv, output = self._kv, PassOutput()
        stored, in_place, fresh = ([part for part in new if part.origin is origin] for origin in Origin)
        self.parts += new
        if self._recurrence:
            tail = self._recurrence.add(self.parts, new)
            stored = [part for part in stored if part not in tail]
        for part in stored:
            part.key = part.span.key if kv.space.owns(part.span.key) else None
        computed_before = {part for part in in_place if part.span.key is not None}
        # Recomputing a stored part changes the keys of the parts after it, so only the leading keys are known yet.
        if prefix := list(takewhile(lambda part: part.origin is Origin.IN_PLACE, new)):
            self._assign_keys(self.parts[: len(self.parts) - len(new) + len(prefix)])
        await kv.restore(prefix + stored)
        await self._recompute([part for part in stored if part.slots is None])
        self._assign_keys(self.parts)
        await kv.restore(in_place[len(prefix) :])
        missing = [part for part in in_place if part.slots is None]
        self._count_recomputed([part.span for part in missing if part in computed_before])
        earlier = missing
        if self._recurrence:
            due = await self._recurrence.resume(self.parts, bool(sampling))
            earlier = due[: due.index(fresh[0])] if fresh else due
            fresh = due[len(earlier) :]
        for chunk in chunks(earlier, kv.chunk_tokens):
            computed = [part for part in chunk if part.slots is None and part.origin is Origin.IN_PLACE]
            await self._prefill(chunk)
            if on_prefill:
                await on_prefill(computed)
            await kv.save(computed)
        for chunk in chunks(fresh, kv.chunk_tokens):
            output = await self._prefill(chunk, sampling if chunk[-1] is fresh[-1] else None, bool(sampling))
        return output

    async def score(
        self, prompt: Sequence[Part], sampling: SamplingParams
    ) -> tuple[PassOutput, list[tuple[float, Ranked]]]:
        """Like `extend` on an empty working set, and also scores each token after the first. It reuses no KV."""
        self.parts += prompt
        if self._recurrence:
            self._recurrence.add(self.parts, prompt)
        self._assign_keys(self.parts)
        tokens, output, scores = joined([part.span for part in prompt]), PassOutput(), list[tuple[float, Ranked]]()
        for chunk in chunks(prompt, self._kv.chunk_tokens):
            scoring = Scoring(tokens[len(scores) + 1 :][: tokens_in(chunk)], sampling.top_logprobs)
            output = await self._prefill(chunk, sampling if chunk[-1] is prompt[-1] else None, scoring=scoring)
            scores += output.scores
        return output, scores

    async def insert(self, new: list[Part], before: Part) -> None:
        """Makes parts hot in the middle, so later parts get later positions. There must be no open tokens."""
        later = self.parts[self.parts.index(before) :]
        del self.parts[-len(later) :]
        # A state cannot take in text before its end, so only the attention layers get the new parts.
        recurrence, hybrid = self._recurrence, self._kv.hybrid
        self._recurrence = hybrid and Recurrence(self._kv, replace(hybrid, replay_tokens=0))
        with self._allocator.holding(later):
            await self.extend(new)
        self._recurrence = recurrence
        self.parts += later

    async def save_state(self) -> None:
        """Saves the state of any recurrent layers, so that a prompt that begins with these parts resumes from it."""
        if self._recurrence:
            await self._recurrence.save(self.parts)

    def drop(self, gone: Collection[Part]) -> None:
        """Removes parts, so later parts get earlier positions. Their blocks stay hot until the room is needed."""
        self.discard_draft()
        self.parts[:] = [part for part in self.parts if part not in gone]

    async def decode(
        self, token: int, sampling: SamplingParams, guess: Callable[[], Sequence[tuple[int, SamplingParams]]]
    ) -> PassOutput:
        """Appends one generated token, and samples the next. It takes no step if the token was drafted.

        If it takes a step, the tokens that `guess` returns are decoded in that step too.
        """
        if not self._draft or self._draft[0][0].tokens[0] != token:
            self._free_draft()
            await self._decode_ahead([(token, sampling), *guess()][: max(self.room_tokens, 1)])
        work, output = self._draft.popleft()
        self._open_slots = np.concatenate((self._open_slots, work.slots[-1:]))
        self.open_tokens.append(token)
        if self._recurrence and work.carry:
            self._recurrence.state = work.carry.states[work.carry.start + 1]
        self._add_mass(output)
        return output

    def discard_draft(self) -> None:
        """Gives up all that was decoded ahead, here or by the executor."""
        self._free_draft()
        self._context = object()

    def close_block(self) -> Part:
        """Turns the open tokens into a block. Its key is only valid if no part was dropped since they began."""
        part = Part(Summary(SCRATCH, np.array(self.open_tokens, np.int32)), Origin.FRESH)
        self.parts.append(part)
        if self._recurrence:
            self._recurrence.close_block(self.parts)
        self._assign_keys(self.parts)
        self._keep(part, self._open_slots)
        if part.slots is not self._open_slots or CODECS[self._kv.space.codec]:  # another copy is used, or it is rounded
            self.discard_draft()
        self.open_tokens, self._open_slots = [], self._open_slots[:0]
        return part

    def discard_open(self) -> None:
        self.discard_draft()
        self._kv.lease.free(self._open_slots)
        self.open_tokens, self._open_slots = [], self._open_slots[:0]

    def _free_draft(self) -> None:
        if self._draft:
            self._kv.lease.free(self._draft[-1][0].slots[-len(self._draft) :])
            self._draft.clear()

    def _assign_keys(self, prefix: list[Part]) -> None:
        if self._recurrence:
            self._recurrence.assign_keys(prefix)
        context = NO_CONTEXT
        for part in prefix:
            part.key = part.key or self._kv.space.block(context, part.span.tokens)
            context = extend_context(context, part.key)
            if part.origin is Origin.IN_PLACE:
                self._transcript.rekey(part.span, part.key)

    async def _prefill(
        self,
        chunk: list[Part],
        sampling: SamplingParams | None = None,
        is_reply: bool = False,
        scoring: Scoring | None = None,
    ) -> PassOutput:
        """The parts need not be adjacent, but every other part before the last of them must be hot.

        A part that is hot itself keeps its KV, and runs only for the sake of the recurrent layers.
        """
        tokens, started = joined([part.span for part in chunk]), time.perf_counter()
        carry = self._recurrence.carry(chunk) if self._recurrence else None
        computed = [part for part in chunk if part.slots is None]
        free = self._allocator.allocate(tokens_in(computed))
        for part in computed:
            part.slots, free = np.split(free, [len(part.span)])
        visible = self.parts[: self.parts.index(chunk[-1]) + 1]
        is_new = np.repeat([part in chunk for part in visible], [len(part.span) for part in visible])
        positions = np.flatnonzero(is_new).astype(np.int32)
        work = self._pass(tokens, positions, np.concatenate(_slots(visible)), sampling, is_reply, scoring)
        output = await replace(work, carry=carry)
        self._add_mass(output)
        for part, piece in zip(computed, _slots(computed), strict=True):
            self._keep(part, piece)
        if self._recurrence and carry:
            await self._recurrence.ran(chunk, carry)
        self._kv.stats.prefilled_tokens += len(tokens)
        self._kv.stats.prefill_seconds += time.perf_counter() - started
        return output

    async def _decode_ahead(self, tokens: Sequence[tuple[int, SamplingParams]]) -> None:
        if self._recurrence and not self.open_tokens:
            await self.extend([])  # if the last part was dropped, the state goes back
        slots = np.concatenate((self.slots, self._allocator.allocate(len(tokens))))
        start = len(slots) - len(tokens)
        ids, positions = np.array([[id for id, _ in tokens], range(start, len(slots))], np.int32)[:, :, None]
        first = self._pass(ids[0], positions[0], slots[: start + 1], tokens[0][1], True)
        later = [
            replace(first, tokens=ids[at], positions=positions[at], slots=slots[: start + at + 1], sampling=sampling)
            for at, (_, sampling) in enumerate(tokens[1:], 1)
        ]
        if self._recurrence:
            carry = Carry({0: self._recurrence.state}, stops=tuple(range(len(tokens))))
            first, *later = (replace(each, carry=replace(carry, start=at)) for at, each in enumerate([first, *later]))
        output = await (replace(first, draft=later) if later else first)
        self._draft.extend(zip((first, *later), (output, *output.draft), strict=False))
        if len(skipped := slots[start + len(self._draft) :]):
            self._kv.lease.free(skipped)

    def _pass(
        self,
        tokens: Tokens,
        positions: Slots,
        slots: Slots,
        sampling: SamplingParams | None,
        is_reply: bool,
        scoring: Scoring | None = None,
    ) -> ForwardPass:
        """If the policy asks for it, the attention of a question and its reply is measured."""
        end, compacted = 0, None
        for part in self.parts:
            end += len(part.span.tokens)
            if part.tables is not None and end <= positions[0]:
                compacted = Compacted(end - len(part.span), end, part.tables)
        kind = Mass.TOTAL if is_reply and self._kv.policy.uses_attention and not compacted else None
        return ForwardPass(tokens, positions, slots, sampling, kind, compacted, scoring, context=self._context)

    def _add_mass(self, output: PassOutput) -> None:
        for mass in output.mass:
            ends = np.cumsum([len(part.span.tokens) for part in self.parts])
            totals = [0.0, *mass.cumsum(dtype=np.float64)[ends[ends <= len(mass)] - 1].tolist()]
            for part, before, after in zip(self.parts, totals, totals[1:], strict=False):
                part.mass += after - before

    def _keep(self, part: Part, slots: Slots) -> None:
        assert part.key
        span = part.span
        if part.origin is Origin.STORED:  # of a hybrid's tail. This KV is temporary, and the span keeps its own
            self._kv.found_in[part.key] = "recomputed"
            span = span if span.key == part.key else Summary(SCRATCH, span.tokens, framing=True)
        part.slots = self._kv.lease.keep(part.key, span, slots)
        self._transcript.rekey(span, part.key)

    async def _recompute(self, lost: list[Part]) -> None:
        """Recomputes lost blocks after the system message and a little of their own text, so that no loss cascades."""
        kv, transcript = self._kv, self._transcript
        for run in adjacent_runs(dict.fromkeys(part.span for part in lost)):
            with working_set(kv) as aside:
                await aside.extend(parts(transcript.system.spans, Origin.IN_PLACE))
                room = kv.budget_tokens - self._allocator.held_tokens() - count_tokens(run)
                warm_up = scratch(joined(transcript.before(run[0], min(room, _WARM_UP_TOKENS))))
                again, computed_before = parts(run, Origin.FRESH), [span for span in run if span.key]
                await aside.extend([*parts(warm_up, Origin.FRESH), *again])
                await kv.save(again)
                self._count_recomputed(computed_before)
                for done in again:
                    assert done.key
                    kv.found_in[done.key] = "recomputed"
                    for part in lost:
                        if part.span is done.span:
                            part.key, part.slots = done.key, done.slots

    def _count_recomputed(self, spans: list[Summary]) -> None:
        self._kv.stats.recomputed_tokens += count_tokens(spans)
        self._kv.count("recomputed", spans)


def _slots(hot: Iterable[Part]) -> list[Slots]:
    found = [part.slots for part in hot]
    assert all(slots is not None for slots in found), "a part is attended to before it is hot"
    return [slots for slots in found if slots is not None]
