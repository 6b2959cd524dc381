"""Computes the first blocks of a long prompt again, if they come from deep inside their text.

A token's KV shows how much text it was computed after. A model reads a long prompt well only if its first few hundred
tokens look like a beginning.
"""

from evoke_dist.blocks.summary import MARK
from evoke_dist.engine.generate.layout import Prompt
from evoke_dist.engine.kv.parts import Origin, tokens_in
from evoke_dist.engine.session.transcript import Transcript

_LONG_TOKENS = 1536
_BEGINNING_SHARE = 0.125
_MAX_BEGINNING_TOKENS = 384


def repair_beginning(prompt: Prompt, transcript: Transcript) -> None:
    """What comes before the first gap is a real beginning, and keeps its KV."""
    tokens = tokens_in(prompt.parts)
    if tokens < _LONG_TOKENS:
        return
    left_tokens = min(_BEGINNING_SHARE * tokens, _MAX_BEGINNING_TOKENS)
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
