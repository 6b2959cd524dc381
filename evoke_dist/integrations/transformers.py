"""Attention sinks and a recent window for plain transformers users. Neither Ray nor an EVOKE service is needed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from evoke_client.errors import InputError

Past = Sequence[Sequence[Tensor]]  # a key and a value for each layer


class StartRecentKVCache:
    """Trims tuples of (key, value) tensors. It does not adjust positions; `StartRecentCache` does."""

    def __init__(self, start_size: int = 4, recent_size: int = 512, k_seq_dim: int = 2, v_seq_dim: int = 2) -> None:
        _check_sizes(start_size, recent_size)
        self.start_size, self.recent_size, self.cache_size = start_size, recent_size, start_size + recent_size
        self.k_seq_dim, self.v_seq_dim = k_seq_dim, v_seq_dim

    def __call__(self, past_key_values: Past | None) -> Past | None:
        """Keeps the first `start_size` and the last `recent_size` tokens."""
        return self.evict_for_space(past_key_values, 0)

    def evict_for_space(self, past_key_values: Past | None, num_coming: int) -> Past | None:
        """Evicts enough to make room for `num_coming` tokens, but never evicts the first `start_size` tokens."""
        if num_coming < 0:
            raise InputError(f"num_coming must not be negative, not {num_coming}")
        length = self._length(past_key_values)
        end = min(length, length - self.recent_size + num_coming)
        return self.evict_range(past_key_values, self.start_size, end) if end > self.start_size else past_key_values

    def evict_range(self, past_key_values: Past | None, start: int, end: int) -> Past | None:
        """Removes tokens [start, end)."""
        if not past_key_values:
            return past_key_values
        if not 0 <= start <= end <= (length := self._length(past_key_values)):
            raise InputError(f"cannot evict tokens {start} to {end} of a cache of {length}")
        return tuple(
            (_without(key, self.k_seq_dim, start, end), _without(value, self.v_seq_dim, start, end))
            for key, value in past_key_values
        )

    def _length(self, past_key_values: Past | None) -> int:
        if isinstance(past_key_values, Cache):
            raise InputError("StartRecentKVCache takes tuples of tensors: with `generate`, use StartRecentCache")
        return past_key_values[0][0].shape[self.k_seq_dim] if past_key_values else 0


class StartRecentCache(Cache):
    """`model.generate(..., past_key_values=StartRecentCache(model))`, for a model with RoPE and unpadded inputs.

    The model keeps counting positions, and attention depends only on their differences. So the recent keys are left
    unchanged, and the sink keys are rotated (always from their original values) to sit just before them.
    """

    def __init__(self, model: Any, start_size: int = 4, recent_size: int = 512) -> None:
        _check_sizes(start_size, recent_size)
        rotary = getattr(model.get_decoder(), "rotary_emb", None)
        fixed_rope = getattr(rotary, "rope_type", None) in ("default", "linear", "llama3", "yarn")
        if rotary is None or not fixed_rope or model.config.model_type not in ("llama", "mistral", "qwen2", "qwen3"):
            raise InputError("StartRecentCache needs Llama, Mistral, Qwen2 or Qwen3, with fixed RoPE frequencies")
        layers = [_Layer(rotary.inv_freq, start_size, recent_size) for _ in range(model.config.num_hidden_layers)]
        super().__init__(layers=[*layers])


class _Layer(DynamicLayer):
    keys: Tensor  # [batch, kv_heads, tokens, head_dim]
    values: Tensor

    def __init__(self, frequencies: Tensor, start_size: int, recent_size: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._frequencies = frequencies.double().cpu()
        self._start_size, self._size = start_size, start_size + recent_size
        self._evicted = 0

    def update(self, key_states: Tensor, value_states: Tensor, *arguments: Any, **named: Any) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states, *arguments, **named)
        start, moved, excess = self._start_size, self._evicted, keys.shape[2] - self._size
        if excess > 0:
            self.keys, self.values = (_without(each, 2, start, start + excess) for each in (keys, values))
            self._evicted += excess
        if moved:
            angles = self._frequencies * moved
            cos, sin = (each.float().to(keys.device) for each in (angles.cos(), angles.sin()))
            first, second = keys[:, :, :start].float().chunk(2, dim=-1)
            rotated = torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
            keys = torch.cat((rotated.to(keys.dtype), keys[:, :, start:]), dim=2)
        return keys, values

    def get_seq_length(self) -> int:
        """Counts evicted tokens too, because the model derives the next position from this length."""
        return int(super().get_seq_length()) + self._evicted

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() - self._evicted + query_length, self._evicted

    def crop(self, *arguments: Any, **named: Any) -> None:
        raise InputError("StartRecentCache cannot remove tokens, so it does not support assisted generation")

    def reset(self) -> None:
        self.is_initialized, self._evicted = False, 0


def _without(tensor: Tensor, dim: int, start: int, end: int) -> Tensor:
    return torch.cat((tensor.narrow(dim, 0, start), tensor.narrow(dim, end, tensor.shape[dim] - end)), dim)


def _check_sizes(start_size: int, recent_size: int) -> None:
    if not all(isinstance(size, int) and size >= 0 for size in (start_size, recent_size)):
        given = f"{start_size!r} and {recent_size!r}"
        raise InputError(f"start_size and recent_size must be whole numbers of 0 or more, not {given}")
