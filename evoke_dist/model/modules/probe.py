"""Learns how each attention layer of a model treats positions, by running one token at several of them.

A token that attends only to itself has the same input at every position. So any difference between its keys is the
layer's RoPE, whatever the family calls its settings.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from evoke_dist.model.architecture import Shape

_NAME = "evoke_probe"
_POSITIONS = (0, 1, 5, 37)
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}


class UnsupportedError(Exception):
    """The message completes a sentence about the model."""


@dataclass(frozen=True)
class LayerAttention:
    frequencies: tuple[float, ...]  # [head_dim / 2]; 0 for a pair of channels that is not rotated
    order: tuple[int, ...]  # of a head's channels, so that RoPE pairs channel i with i + head_dim / 2
    window: int | None
    scale: float
    soft_cap: float


def probe_layers(model: Any, shape: Shape, device: torch.device) -> list[LayerAttention]:
    calls = list[tuple[Tensor, Tensor, Tensor, Tensor | None, dict[str, Any]]]()

    def record(_: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any) -> Any:
        calls.append((query, key, value, attention_mask, named))
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous(), None

    def window_as_mask(mask_function: Any, batch_size: int, **_: Any) -> Tensor:
        return torch.full((batch_size, 1, 1, 1), _window(mask_function, shape.window_tokens), dtype=torch.float64)

    AttentionInterface.register(_NAME, record)
    AttentionMaskInterface.register(_NAME, window_as_mask)
    model.set_attn_implementation(_NAME)
    positions = torch.tensor([*_POSITIONS, shape.window_tokens - 1], device=device).clamp(max=shape.window_tokens - 1)
    model(torch.full_like(positions[:, None], shape.vocabulary // 3), position_ids=positions[:, None], use_cache=False)
    if len(calls) != shape.layers:
        raise UnsupportedError(f"has attention in {len(calls)} of its {shape.layers} layers")
    known = [
        each.float().cpu() for name, each in model.named_buffers() if name.endswith("inv_freq") and each.dim() == 1
    ]
    return [_describe(shape, known, positions.cpu(), *call) for call in calls]


def _describe(
    shape: Shape,
    known: list[Tensor],
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    named: dict[str, Any],
) -> LayerAttention:
    sizes = [(each.shape[1], each.shape[3]) for each in (query, key, value)]
    if sizes != [(heads, shape.head_dim) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]:
        raise UnsupportedError("has heads of other sizes than its config says")
    rotated, values = (x.float().cpu()[:, :, 0] for x in (torch.cat((query, key), 1), value))
    tolerance = _TOLERANCES[query.dtype]
    errors = {each: _error(rotated, positions, *each) for each in _ropes(known, shape.head_dim)}
    best = min(errors, key=errors.__getitem__)
    if errors[best] > tolerance or (values - values[0]).norm() > tolerance * values.norm():
        raise UnsupportedError("uses positions in another way than RoPE, so its KV cannot be given new ones")
    window = shape.window_tokens if mask is None else int(mask.flatten()[0])
    scale, cap = named.get("scaling") or shape.head_dim**-0.5, named.get("softcap") or 0
    return LayerAttention(*best, window if window < shape.window_tokens else None, float(scale), float(cap))


def _ropes(known: list[Tensor], dim: int) -> Iterator[tuple[tuple[float, ...], tuple[int, ...]]]:
    """No rotation, and each set of frequencies on the first channels: in halves or interleaved, either way round."""
    yield (0.0,) * (dim // 2), tuple(range(dim))
    for frequencies, sign in itertools.product((each for each in known if 2 * len(each) <= dim), (1, -1)):
        count, rest = len(frequencies), range(2 * len(frequencies), dim)
        padded = (*(sign * frequencies).tolist(), *[0.0] * (len(rest) // 2))
        yield padded, (*range(count), *rest[::2], *range(count, 2 * count), *rest[1::2])
        yield padded, (*range(0, 2 * count, 2), *rest[::2], *range(1, 2 * count, 2), *rest[1::2])


def _error(rotated: Tensor, positions: Tensor, frequencies: tuple[float, ...], order: tuple[int, ...]) -> float:
    """How far [positions, heads, head_dim] is from its first row, turned by this RoPE."""
    pairs = torch.complex(*rotated[..., list(order)].chunk(2, dim=-1))
    angles = positions.float()[:, None, None] * torch.tensor(frequencies)
    return float((pairs[0] * torch.polar(torch.ones_like(angles), angles) - pairs).norm() / pairs.norm())


def _window(mask_function: Any, positions: int) -> int:
    """How many of the last positions a query sees."""
    keys, zero, window = torch.arange(positions), torch.tensor(0), 0
    for query in (positions - 1, positions // 2):
        seen = mask_function(zero, zero, torch.tensor(query), keys)
        window = window or int(seen.sum())
        if not torch.equal(seen, (keys <= query) & (keys > query - window)):
            raise UnsupportedError("has an attention mask that is neither causal nor a sliding window")
    return window
