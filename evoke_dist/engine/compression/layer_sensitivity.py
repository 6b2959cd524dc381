"""How much each layer's keys change when the context is taken away. It is measured once for a model, and stored."""

from pydoc_data.topics import topics

import numpy as np
import torch

from evoke_dist.blocks.keys import Tokens
from evoke_dist.engine.compression.compact_cache import borrowed_slots
from evoke_dist.engine.executor.forward import Pass
from evoke_dist.engine.kv.manager import Workspace
from evoke_dist.engine.scheduler.page_pool import Slots
from evoke_dist.policies.interface import Scores

_LENGTHS_TOKENS = (1024, 512, 256, 128)  # the largest that fits
_SINK_TOKENS = 4
_BLOCKS = 8


def key_similarity(work: Workspace, room_tokens: int) -> Scores:
    """[layers]: the mean cosine between keys under full attention, and under the sinks and their own block."""
    template = work.runtime.runner.model.template
    length = next((length for length in _LENGTHS_TOKENS if length <= room_tokens), room_tokens)
    tokens = np.concatenate((template.preamble(None)[:_SINK_TOKENS], template.encode(topics["execmodel"])))[:length]
    key, found = work.space.derived("key similarity", tokens.tobytes()), list[Scores]()
    work.runtime.backing.get([key], lambda _, __, payload: found.append(np.frombuffer(bytes(payload), "<f4")))
    if not found:
        found.append(_measure(work, tokens))
        work.runtime.backing.save(key, memoryview(found[0].astype("<f4").tobytes()))
    return found[0]


def _measure(work: Workspace, tokens: Tokens) -> Scores:
    runner = work.runtime.runner
    shape = runner.model.decoder.shape

    def keys(places: Slots, visible: Slots) -> torch.Tensor:
        work.call.check()
        new = np.arange(len(visible) - len(places), len(visible), dtype=np.int32)
        runner.forward(Pass(tokens[places], new, visible))
        pages = torch.frombuffer(runner.pages.copy_out(runner.pages.of(visible[new])), dtype=runner.model.dtype)
        return pages.view(shape.layers, -1, 2, shape.head_dim)[:, :, 0].float()

    with borrowed_slots(work, len(tokens)) as slots:
        first, *blocks = np.array_split(np.arange(len(tokens), dtype=np.int32), _BLOCKS)
        keys(first, slots[first])
        full = [keys(block, slots[: block[-1] + 1]) for block in blocks]
        alone = [keys(block, np.concatenate((slots[:_SINK_TOKENS], slots[block]))) for block in blocks]
    return torch.cosine_similarity(torch.cat(full, 1), torch.cat(alone, 1), dim=-1).mean(dim=1).numpy()
