"""Computes again the few spans of a long prompt whose stored KV does not suit their place.

A token's KV shows how much text it was computed after. A model reads a long prompt well only if its first few hundred
tokens look like a beginning, and no later ones do.
"""

import dataclasses

from evoke_dist.blocks.summary import MARK, SCRATCH
from evoke_dist.engine.generate.layout import Prompt
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, Part, chunks, tokens_in
from evoke_dist.engine.kv.working_set import working_set
from evoke_dist.engine.session.transcript import Transcript

_LONG_TOKENS = 1536
_BEGINNING_SHARE = 0.125
_MAX_BEGINNING_TOKENS = 384
_MARK_DEPTH_TOKENS = 2048


async def repair(kv: KVManager, prompt: Prompt) -> None:
    if tokens_in(prompt.parts) >= _LONG_TOKENS:
        await _deepen_marks(kv, prompt)
        _refresh_beginning(prompt, kv.transcript)


async def _deepen_marks(kv: KVManager, prompt: Prompt) -> None:
    """The stored marks look like a beginning. Each kind is computed after the prompt's text, for all its places."""
    marks = [part for part in prompt.parts if part.span.id == MARK]
    if not marks:
        return
    stored = (part for part in prompt.parts if part.origin is not Origin.FRESH and part.span.id != MARK)
    context = [Part(part.span, part.origin) for part in next(chunks(stored, _MARK_DEPTH_TOKENS), [])]
    kinds = {
        part.span.tokens.tobytes(): Part(dataclasses.replace(part.span, id=SCRATCH, key=None), Origin.FRESH)
        for part in marks
    }
    with working_set(kv) as aside:
        await aside.extend([*context, *kinds.values()])
    for part in marks:
        part.span = dataclasses.replace(part.span, key=kinds[part.span.tokens.tobytes()].key)


def _refresh_beginning(prompt: Prompt, transcript: Transcript) -> None:
    """What comes before the first gap is a real beginning, and keeps its KV."""
    left_tokens = min(_BEGINNING_SHARE * tokens_in(prompt.parts), _MAX_BEGINNING_TOKENS)
    shown = set[int]()
    is_after_gap = False
    for part in prompt.parts:
        span = part.span
        left_tokens -= len(span)
        if left_tokens < 0:
            return
        is_after_gap |= span.id == MARK
        if part.origin is Origin.STORED and not span.framing:
            before = transcript.spans.get(span.id - 1)
            is_after_gap |= bool(before and not before.framing and before.id not in shown)
            if is_after_gap:
                prompt.refresh(part)
        shown.add(span.id)
