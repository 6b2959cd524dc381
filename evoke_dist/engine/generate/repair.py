"""Computes the first blocks of a long prompt again, if they come from deep inside their text.

A token's KV shows how much text it was computed after. A model reads a long prompt well only if its first few hundred
tokens look like a beginning.
"""

from evoke_dist.blocks.summary import MARK
from evoke_dist.engine.generate.layout import Prompt
from evoke_dist.engine.kv.parts import Origin, tokens_in

_LONG_TOKENS = 1536
_BEGINNING_TOKENS = 224  # under 15% of a long prompt


def repair_beginning(prompt: Prompt) -> None:
    """What comes before the first gap is a real beginning, and keeps its KV."""
    if tokens_in(prompt.parts) < _LONG_TOKENS:
        return
    end = 0
    is_after_gap = False
    for part in prompt.parts:
        end += len(part.span)
        if end > _BEGINNING_TOKENS:
            return
        is_after_gap |= part.span.id == MARK
        if is_after_gap and part.origin is Origin.STORED and not part.span.framing:
            prompt.refresh(part)
