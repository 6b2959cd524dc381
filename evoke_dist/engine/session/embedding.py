"""Embeds a session's blocks and queries."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Summary
from evoke_dist.engine.scheduler import needs


async def embed(texts: Sequence[str], is_query: bool = False) -> NDArray[np.float16]:
    """A blank text is embedded as a full stop: some tokenizers give it no tokens, which crashes the encoder."""
    return await needs.embed([text if text.strip() else "." for text in texts], is_query)


async def embed_blocks(blocks: list[Summary]) -> None:
    """Gives an embedding to each block that has none."""
    if blocks := [block for block in blocks if block.embedding is None]:
        for block, embedding in zip(blocks, await embed([block.text for block in blocks]), strict=True):
            block.embedding = embedding
