"""Follows the state of a hybrid model's recurrent layers through one working set.

Attention can be given restored KV, but a state only knows the tokens that have run through it, in order. So every part
runs, except for stored ones, of which only a bounded tail does. A *trail* names the state after a part that has run.
It is the key that the part's KV gets there, and the next part's key covers it, so equal keys still mean equal KV.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

import numpy as np

from evoke_dist.blocks.keys import NO_CONTEXT, Context, digest, extend_context
from evoke_dist.engine.kv.manager import Hybrid, KVManager
from evoke_dist.engine.kv.parts import Origin, Part
from evoke_dist.engine.kv.saved_states import SavedStates
from evoke_dist.engine.scheduler.needs import Carry
from evoke_dist.model.decoder import State

_START = b""  # the trail of the empty state


@dataclass(frozen=True)
class _Held:
    """A state in memory."""

    after: Part | None  # None at the start
    trail: bytes
    state: State | None


class Recurrence:
    def __init__(self, kv: KVManager, hybrid: Hybrid) -> None:
        self._kv = kv
        self._replay_tokens = hybrid.replay_tokens
        self._saved = SavedStates(kv, hybrid.decoder)
        self._running = set[Part]()
        self._trails: dict[Part, bytes] = {}
        self._latest = _Held(None, _START, None)  # after the last part that has run
        self._before_reply = self._latest  # where a reply is taken back to, if later turns render it differently
        self._to_save = set[Part]()
        self._before_header: Part | None = None
        self.state: State | None = None  # after the last token, which may be an open one

    def add(self, parts: Sequence[Part], new: Sequence[Part]) -> set[Part]:
        """Chooses which parts run. Returns the new stored parts of the tail, whose KV is then computed afresh."""
        computed = [part for part in new if part.origin is not Origin.STORED]
        self._running.update(computed)
        room_tokens, (start, _) = self._replay_tokens, self._resumption(parts)
        for part in reversed(parts[start : parts.index(computed[-1])] if computed else ()):
            if part.origin is Origin.STORED:
                room_tokens -= len(part.span)
                if room_tokens < 0:
                    break
                self._running.add(part)
        return {part for part in new if part.origin is Origin.STORED and part in self._running}

    def assign_keys(self, prefix: Sequence[Part]) -> None:
        """Gives trails to the parts that have yet to run, and keys to those that have none."""
        start, held = self._resumption(prefix)
        context, previous, trail = NO_CONTEXT, _START, held.trail
        for index, part in enumerate(prefix):
            if index >= start and part in self._running:
                # Where nothing was skipped, the context says what the state is, and keys are those of any other model.
                whole = context if trail == previous else Context(digest(context, trail))
                here = self._kv.space.block(whole, part.span.tokens)
                part.key = part.key or here
                trail = self._trails[part] = here if part.key == here else digest(here, part.key)
            assert part.key
            context, previous = extend_context(context, part.key), part.key

    async def resume(self, parts: Sequence[Part], starts_reply: bool) -> list[Part]:
        """Goes to the latest state that is held or saved before any missing KV. Returns the parts that must run."""
        start, self._latest = self._resumption(parts)
        due = [part for part in parts[start:] if part in self._running]
        hot = list(takewhile(lambda part: part.slots is not None, due))
        if found := await self._saved.latest([self._trails[part] for part in hot]):
            index, state = found
            self._latest = _Held(hot[index], self._trails[hot[index]], state)
            due = due[index + 1 :]
        self.state = self._latest.state
        leading = list(takewhile(lambda part: part.origin is Origin.IN_PLACE, parts))
        preamble = [part for part in leading if part.span in self._kv.transcript.system.spans]
        self._to_save = {*preamble[-1:], *leading[-1:]}
        if starts_reply:
            self._before_reply = self._latest
            self._before_header = due[-2] if len(due) > 1 else None
        return due

    def carry(self, chunk: Sequence[Part]) -> Carry:
        """For the pass that runs these parts next. Those that are hot keep their KV."""
        wanted = {*self._to_save, self._before_header}
        stops = tuple(end for part, end in _ends(chunk) if part in wanted)
        writes = np.repeat([part.slots is None for part in chunk], [len(part.span) for part in chunk])
        return Carry({0: self.state}, stops=stops, writes=writes)

    async def ran(self, chunk: Sequence[Part], carry: Carry) -> None:
        for part, end in _ends(chunk):
            if part is self._before_header:
                self._before_reply = _Held(part, self._trails[part], carry.states[end])
            if part in self._to_save:
                await self._saved.save(self._trails[part], carry.states[end])
        self.state = carry.states[sum(len(part.span) for part in chunk)]
        self._latest = _Held(chunk[-1], self._trails[chunk[-1]], self.state)

    def close_block(self, parts: Sequence[Part]) -> None:
        """The last part is the open tokens, which have run."""
        self._running.add(parts[-1])
        self.assign_keys(parts)
        self._latest = _Held(parts[-1], self._trails[parts[-1]], self.state)

    async def save(self, parts: Sequence[Part]) -> None:
        """Saves the state after the last part. A prompt with stored parts will not come again, so it saves none."""
        latest = self._latest
        if latest.state and latest.after is parts[-1] and all(part.origin is not Origin.STORED for part in parts):
            await self._saved.save(latest.trail, latest.state)

    def _resumption(self, parts: Sequence[Part]) -> tuple[int, _Held]:
        """The latest held state whose part has not been dropped, and the index after that part."""
        for held in (self._latest, self._before_reply):
            if held.after is not None and held.after in parts:
                return parts.index(held.after) + 1, held
        return 0, _Held(None, _START, None)


def _ends(chunk: Sequence[Part]) -> list[tuple[Part, int]]:
    return list(zip(chunk, accumulate(len(part.span) for part in chunk), strict=True))
