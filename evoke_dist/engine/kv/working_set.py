"""The ordered blocks that a forward pass attends to. A token's position is its place in this order."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

import numpy as np

from evoke_dist.blocks.keys import NO_CONTEXT, Tokens, behind
from evoke_dist.blocks.summary import SCRATCH, Summary, count_tokens, neighbouring
from evoke_dist.engine.executor.forward import Compacted, Mass, Pass
from evoke_dist.engine.kv.manager import Origin, Part, Workspace
from evoke_dist.engine.scheduler.page_pool import Slots
from evoke_dist.engine.session.message import Message, joined, scratch
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.sampling import Logits

_WARM_UP_TOKENS = 128


def parts(spans: Iterable[Summary], origin: Origin) -> list[Part]:
    return [Part(span, origin) for span in spans]


def protected_parts(protected: Sequence[Message]) -> list[Part]:
    system, *pinned = protected
    return parts(system.spans, Origin.IN_PLACE) + parts((s for each in pinned for s in each.spans), Origin.STORED)


def in_order(transcript: Transcript, without: Message | None = None) -> list[Part]:
    system, *others = transcript.in_order(without)
    origin = Origin.IN_PLACE if transcript.keeps_exact() else Origin.STORED
    return with_sink(parts(system.spans, Origin.IN_PLACE) + parts((s for each in others for s in each.spans), origin))


def with_sink(placed: list[Part]) -> list[Part]:
    """A model needs its first token to have been computed first. Without a preamble, that takes a fresh opener."""
    if placed and placed[0].origin is Origin.STORED:
        first = placed[0].span
        placed[0].span = Summary(SCRATCH, first.tokens, framing=True, message=first.message)
        placed[0].origin = Origin.IN_PLACE
    return placed


def chunks(whole: Iterable[Part], most_tokens: int) -> Iterator[list[Part]]:
    chunk: list[Part] = []
    for part in whole:
        if chunk and count_tokens(part.span for part in (*chunk, part)) > most_tokens:
            yield chunk
            chunk = []
        chunk.append(part)
    if chunk:
        yield chunk


@contextmanager
def working_set(work: Workspace) -> Iterator["WorkingSet"]:
    opened = WorkingSet(work)
    with work.holding(opened.parts):
        yield opened


class WorkingSet:
    """Callers keep `tokens` within the budget; everything else that is hot is evicted to make that room."""

    def __init__(self, work: Workspace) -> None:
        self.work = work
        self.parts: list[Part] = []
        self.open_tokens: list[int] = []  # generated, and not yet a block
        self._open_slots: list[Slots] = []

    @property
    def tokens(self) -> int:
        return sum(len(part.span) for part in self.parts) + len(self.open_tokens)

    def extend(self, new: Sequence[Part], wants_logits: bool = False) -> Logits | None:
        """Appends parts and makes them hot. No FRESH part may precede an IN_PLACE one."""
        work = self.work
        stored, in_place, fresh = ([part for part in new if part.origin is origin] for origin in Origin)
        self.parts += new
        for part in stored:
            part.key = part.span.key if work.space.owns(part.span.key) else None
        known = {part for part in in_place if part.span.key is not None}
        first = list(takewhile(lambda part: part.origin is Origin.IN_PLACE, new))  # no recompute can change their keys
        if first:
            self._name(self.parts[: len(self.parts) - len(new) + len(first)])
        work.restore(first + stored)
        self._recompute([part for part in stored if part.slots is None])
        self._name(self.parts)
        work.restore(in_place[len(first) :])
        missing = [part for part in in_place if part.slots is None]
        work.meter.recomputed_tokens += count_tokens(again := [part.span for part in missing if part in known])
        work.count("recomputed", again)
        for chunk in chunks(missing, work.runtime.runner.chunk_tokens):
            self._prefill(chunk)
            work.save(chunk)
        logits = None
        for chunk in chunks(fresh, work.runtime.runner.chunk_tokens):
            logits = self._prefill(chunk, wants_logits and chunk[-1] is fresh[-1], wants_mass=wants_logits)
        return logits

    def insert(self, new: list[Part], before: Part) -> None:
        """Makes parts hot in the middle, while no generated token is open. Later parts move down."""
        later = self.parts[self.parts.index(before) :]
        del self.parts[-len(later) :]
        with self.work.holding(later):
            self.extend(new)
        self.parts += later

    @property
    def slots(self) -> Slots:
        return np.concatenate([np.empty(0, np.int32), *_slots(self.parts), *self._open_slots])

    def drop(self, gone: Collection[Part]) -> None:
        """Later parts move up. The blocks stay hot until their room is needed."""
        self.parts[:] = [part for part in self.parts if part not in gone]

    def decode(self, token: int) -> Logits:
        """Appends one generated token, and returns the logits of the next."""
        self._open_slots.append(self.work.allocate(1))
        self.open_tokens.append(token)
        slots = self.slots
        logits = self._forward(np.array([token], np.int32), np.array([len(slots) - 1], np.int32), slots, True, True)
        assert logits is not None
        return logits

    def close_block(self) -> Part:
        """Makes the open tokens a block. Its key holds only if nothing was dropped since they began."""
        part = Part(Summary(SCRATCH, np.array(self.open_tokens, np.int32)), Origin.FRESH)
        self.parts.append(part)
        self._name(self.parts)
        self._keep(part, np.concatenate(self._open_slots))
        self.open_tokens, self._open_slots = [], []
        return part

    def discard_open(self) -> None:
        for slots in self._open_slots:
            self.work.lease.free(slots)
        self.open_tokens, self._open_slots = [], []

    def _name(self, beginning: list[Part]) -> None:
        context = NO_CONTEXT
        for part in beginning:
            part.key = part.key or self.work.space.block(context, part.span.tokens)
            context = behind(context, part.key)
            if part.origin is Origin.IN_PLACE:
                self.work.rekey(part.span, part.key)

    def _prefill(self, chunk: list[Part], wants_logits: bool = False, wants_mass: bool = False) -> Logits | None:
        """The parts need not be neighbours, but every other part before the last must be hot."""
        work, spans, started = self.work, [part.span for part in chunk], time.perf_counter()
        tokens = joined(spans)
        new_slots = work.allocate(len(tokens))
        pieces = np.split(new_slots, np.cumsum([len(span) for span in spans])[:-1])
        for part, piece in zip(chunk, pieces, strict=True):
            part.slots = piece
        visible = self.parts[: self.parts.index(chunk[-1]) + 1]
        is_new = np.repeat([part in chunk for part in visible], [len(part.span) for part in visible])
        places = np.flatnonzero(is_new).astype(np.int32)
        logits = self._forward(tokens, places, np.concatenate(_slots(visible)), wants_logits, wants_mass)
        for part, piece in zip(chunk, pieces, strict=True):
            self._keep(part, piece)
        work.meter.prefilled_tokens += len(tokens)
        work.meter.prefill_seconds += time.perf_counter() - started
        work.on_prefill(spans)
        return logits

    def _forward(
        self, tokens: Tokens, places: Slots, slots: Slots, wants_logits: bool, wants_mass: bool
    ) -> Logits | None:
        self.work.call.check()
        ends, compacted = np.cumsum([len(part.span.tokens) for part in self.parts]), None
        for at, part in enumerate(self.parts):
            if part.tables is not None and ends[at] <= places[0]:
                compacted = Compacted(ends[at] - len(part.span), ends[at], part.tables)
        kind = Mass.TOTAL if wants_mass and not compacted else None
        output = self.work.runtime.runner.forward(Pass(tokens, places, slots, wants_logits, kind, compacted))
        if output.mass:
            totals = np.cumsum(output.mass[0], dtype=np.float64)[ends[ends <= len(slots)] - 1]
            for part, mass in zip(self.parts, np.diff(totals, prepend=0).tolist(), strict=False):
                part.mass += mass
        return output.logits

    def _keep(self, part: Part, slots: Slots) -> None:
        assert part.key
        part.slots = self.work.lease.keep(part.key, part.span, slots)
        self.work.rekey(part.span, part.key)

    def _recompute(self, lost: list[Part]) -> None:
        """Computes lost blocks behind the sinks and a little of the text before them, so no loss causes another."""
        work, transcript = self.work, self.work.transcript
        for run in neighbouring(dict.fromkeys(part.span for part in lost)):
            sinks = parts(transcript.system.spans, Origin.IN_PLACE)
            with working_set(work) as aside:
                aside.extend(sinks)
                room = work.lease.budget_tokens - work.held_tokens() - count_tokens(run)
                warm_up = scratch(joined(transcript.before(run[0], min(room, _WARM_UP_TOKENS))))
                again = parts(run, Origin.FRESH)
                aside.extend([*parts(warm_up, Origin.FRESH), *again])
                work.save(again)
                work.meter.recomputed_tokens += count_tokens(run)
                work.count("recomputed", run)
                for done in again:
                    assert done.key
                    work.tiers[done.key] = "recomputed"
                    for part in lost:
                        if part.span is done.span:
                            part.key, part.slots = done.key, done.slots


def _slots(hot: Iterable[Part]) -> list[Slots]:
    found = [part.slots for part in hot]
    assert all(slots is not None for slots in found), "a part is attended to before it is hot"
    return [slots for slots in found if slots is not None]
