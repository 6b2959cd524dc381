"""Measures how much each layer's keys change without their context. The result is stored, so it is measured once."""

from pydoc_data.topics import topics

import numpy as np
import torch

from evoke_dist.blocks.keys import Tokens
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.scheduler.needs import ForwardPass
from evoke_dist.engine.scheduler.page_pool import Slots
from evoke_dist.model.loading import Model
from evoke_dist.policies.interface import Scores

_LENGTHS_TOKENS = (1024, 512, 256, 128)  # the largest that fits is used
_SINK_TOKENS = 4
_BLOCKS = 8


async def key_similarity(kv: KVManager, model: Model, room_tokens: int) -> Scores:
    """[layers]: the mean cosine between keys computed with full attention, and with only the sinks and their block."""
    template = model.template
    length = next((length for length in _LENGTHS_TOKENS if length <= room_tokens), room_tokens)
    tokens = np.concatenate((template.preamble(None)[:_SINK_TOKENS], template.encode(topics["execmodel"])))[:length]
    key, found = kv.space.derived("key similarity", tokens.tobytes()), list[Scores]()
    await kv.store.get([key], lambda _, __, payload: found.append(np.frombuffer(bytes(payload), "<f4")))
    if not found:
        found.append(await _measure(kv, model, tokens))
        await kv.store.put(key, found[0].astype("<f4").tobytes())
    return found[0]


async def _measure(kv: KVManager, model: Model, tokens: Tokens) -> Scores:
    (pool,) = model.decoder.cache.pools

    async def keys(indices: Slots, visible: Slots) -> torch.Tensor:
        new = np.arange(len(visible) - len(indices), len(visible), dtype=np.int32)
        await ForwardPass(tokens[indices], new, visible)
        pages = torch.frombuffer(kv.pages.copy_out(kv.pages.of(visible[new])), dtype=model.dtype)
        return pages.view(pool.layers, -1, 2, pool.pages.head_dim)[:, :, 0].float()

    with kv.allocator.scratch(len(tokens)) as slots:
        first, *blocks = np.array_split(np.arange(len(tokens), dtype=np.int32), _BLOCKS)
        await keys(first, slots[first])
        full = [await keys(block, slots[: block[-1] + 1]) for block in blocks]
        alone = [await keys(block, np.concatenate((slots[:_SINK_TOKENS], slots[block]))) for block in blocks]
    return torch.cosine_similarity(torch.cat(full, 1), torch.cat(alone, 1), dim=-1).mean(dim=1).numpy()
