"""Multi-head latent attention (MLA) over pages that hold only the latent and the unrotated RoPE key.

The heads' keys and values are never made. Each query is multiplied by its head's key matrix instead, so that all heads
attend to the latents, and each output is then multiplied by its head's value matrix.
"""

import torch
from torch import Tensor
from torch.nn import functional

from evoke_dist.model.decoder import Step
from evoke_dist.model.modules.attention import PagedAttention, Place
from evoke_dist.model.modules.probe import LayerAttention
from evoke_dist.model.parallel import Rank
from evoke_kernels import Kernels, PageTable

_MOST_SCORES = 1 << 26  # in memory at once


class LatentAttention(PagedAttention):
    def __init__(self, layer: LayerAttention, place: Place, turns: Tensor, kernels: Kernels, rank: Rank) -> None:
        super().__init__(layer, place, turns, kernels, rank)
        self._rope_dim, self._latent_dim = len(layer.order), layer.module.kv_lora_rank
        basis = torch.eye(self._latent_dim, dtype=kernels.activation_dtype, device=kernels.device)[None, None]
        no_rope = basis.new_zeros(1, 1, self._latent_dim, self._rope_dim)
        keys, values = type(layer.module).expand_kv(layer.module, basis, no_rope)
        self._to_latent = keys[0, :, :, : -self._rope_dim].mT.contiguous()  # [heads, a key's other channels, latent]
        self._to_value = values[0].contiguous()  # [heads, latent, a value's channels]

    def __call__(
        self, pool: Tensor, step: Step, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """`keys` is the RoPE key, and `values` is the latent: each [new, 1, channels]."""
        page = torch.cat((self._ordered(keys), values), dim=2)
        page = functional.pad(page, (0, page.shape[2] % 2))
        self._kernels.write(pool, step.new_pages[self.place.table], *page.chunk(2, dim=2))
        rotated = self._kernels.rope(self._ordered(queries[..., -self._rope_dim :]), step.positions, self._turns)
        absorbed = torch.einsum("thd,hdl->thl", queries[..., : -self._rope_dim], self._to_latent)
        mixed = self._attend_views(pool, step, torch.cat((rotated, absorbed), dim=2) * self._layer.scale, None)
        return torch.einsum("thl,hld->thd", mixed, self._to_value)

    def _attend(
        self,
        queries: Tensor,
        positions: Tensor,
        pool: Tensor,
        table: PageTable,
        mass: Tensor | None,
        peak: bool,
        sinks: Tensor | None,
    ) -> Tensor:
        """Returns [tokens, heads, latent]."""
        key_positions = table.positions[0].contiguous()
        keys = pool[table.pages[0]].flatten(1)[:, : queries.shape[2]].to(queries.dtype)  # [slots, RoPE key and latent]
        rope_keys = keys[:, None, : self._rope_dim]
        rope_keys.copy_(self._kernels.rope(rope_keys, key_positions, self._turns))
        outputs, most_tokens = [], max(_MOST_SCORES // (queries.shape[1] * len(keys)), 1)
        for start in range(0, len(queries), most_tokens):
            rows = slice(start, start + most_tokens)
            age = positions[rows, None, None] - key_positions
            hidden = (age < 0) | (age >= (self._layer.window or len(self._turns)))
            weights = (queries[rows] @ keys.T).float().masked_fill_(hidden, -torch.inf).softmax(dim=-1)
            if mass is not None:
                mass.copy_(mass.maximum(weights.amax(dim=(0, 1))) if peak else mass + weights.sum(dim=(0, 1)))
            outputs.append(weights.to(keys.dtype) @ keys[:, self._rope_dim :])
        return torch.cat(outputs)
