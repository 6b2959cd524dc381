"""Computes again the few spans of a long prompt whose stored KV does not suit their place.

A token's KV shows how much text it was computed after. A model reads a long prompt well only if its first few hundred
tokens look like a beginning, and no later ones do. It also overlooks a fact in the middle of the prompt whose KV was
computed after other text than the prompt has.
"""

import dataclasses

from evoke_dist.blocks.summary import MARK, SCRATCH, take_fitting
from evoke_dist.engine.generate.layout import Prompt
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, Part, chunks, tokens_in
from evoke_dist.engine.kv.working_set import working_set
from evoke_dist.engine.session.transcript import Transcript

_LONG_TOKENS = 1536
_REFRESHED_SHARE = 0.14  # of the prompt, for the matches and the beginning together
_MATCHES_SHARE = 0.06
_MAX_MATCHES_TOKENS = 192
_BEGINNING_SHARE = 0.125
_MAX_BEGINNING_TOKENS = 384
_NEAR_TOKENS = 512  # a match that is this near to the reply is read well as it is
_MARK_DEPTH_TOKENS = 2048


async def repair(kv: KVManager, prompt: Prompt) -> None:
    tokens = tokens_in(prompt.parts)
    if tokens < _LONG_TOKENS:
        return
    await _deepen_marks(kv, prompt)
    ends = _displaced(prompt, kv.transcript)
    best = set(take_fitting(prompt.best_matches, min(int(_MATCHES_SHARE * tokens), _MAX_MATCHES_TOKENS)))
    matches = [part for part, end in ends.items() if part.span in best and end < tokens - _NEAR_TOKENS]
    left_tokens = _REFRESHED_SHARE * tokens - tokens_in(matches)
    beginning_tokens = min(left_tokens, _BEGINNING_SHARE * tokens, _MAX_BEGINNING_TOKENS)
    for part, end in ends.items():
        if part in matches or end <= beginning_tokens:
            prompt.refresh(part)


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


def _displaced(prompt: Prompt, transcript: Transcript) -> dict[Part, int]:
    """The stored blocks after the prompt's first gap, each with the position of its end."""
    ends = dict[Part, int]()
    end = 0
    shown = set[int]()
    is_after_gap = False
    for part in prompt.parts:
        span = part.span
        end += len(span)
        is_after_gap |= span.id == MARK
        if part.origin is Origin.STORED and not span.framing:
            before = transcript.spans.get(span.id - 1)
            is_after_gap |= bool(before and not before.framing and before.id not in shown)
            if is_after_gap:
                ends[part] = end
        shown.add(span.id)
    return ends
