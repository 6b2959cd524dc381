"""Learns what each attention layer of a model keeps, and how it treats positions, by running one token at several.

A token that attends only to itself has the same input at every position. So any difference between its keys is the
layer's RoPE, whatever the family calls its settings. Once that is known, the model's own RoPE is turned off.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from evoke_dist.model.cache_layout import Pages
from evoke_dist.model.modules.recurrent import Mixers

_NAME = "evoke_probe"
_POSITIONS = (0, 1, 5, 37)
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_OTHER_POSITIONS = "uses positions in another way than RoPE, so its KV cannot be given new ones"


class UnsupportedError(Exception):
    """The message completes a sentence about the model."""


@dataclass(frozen=True)
class LayerAttention:
    """Block keys cover its repr. The fields that are not in it follow from the config, which they cover too."""

    frequencies: tuple[float, ...]  # [key channels / 2]; 0 for a pair of channels that is not rotated
    order: tuple[int, ...]  # of a key's channels, so that RoPE pairs each of the first half with one of the second
    window: int | None
    scale: float
    soft_cap: float
    chunk: int | None = field(repr=False)  # a query sees only the keys in its own chunk of this many positions
    pages: Pages = field(repr=False)
    shares: int | None = field(repr=False)  # the earlier attention layer whose KV it reads, if it keeps none
    query_width: int = field(repr=False)
    module: Any = field(repr=False)


@dataclass(frozen=True)
class _Call:
    """The arguments of an attention function. The tensors are [batch, heads, tokens, channels]."""

    module: Any
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    named: dict[str, Any]


def kept_pages(layers: Sequence[LayerAttention]) -> list[Pages]:
    return [layer.pages for layer in layers if layer.shares is None]


def frequencies_of(module: Any) -> list[Tensor]:
    """Those of a module that computes RoPE's angles."""
    return [each for name, each in module.named_buffers(recurse=False) if name.endswith("inv_freq") and each.dim() == 1]


def is_latent(module: Any) -> bool:
    """Every family with MLA has this method, which makes the heads' keys and values of the latent and the RoPE key."""
    return hasattr(type(module), "expand_kv")


def counts_positions(module: Any) -> bool:
    """Whether the layer takes its positions from the cache's length, and not from `position_ids`."""
    return "get_seq_length" in inspect.unwrap(type(module).forward).__code__.co_names


@torch.inference_mode()
def probe_layers(
    model: Any, mixers: Mixers, vocabulary: int, window_tokens: int, device: torch.device
) -> list[LayerAttention]:
    """Afterwards, the model's attention function is given unrotated queries and keys.

    With MLA, it is given the RoPE key as its key, and the latent as its value.
    """
    assert not mixers.runs, "recurrent layers must pass their input on"
    for module in filter(is_latent, model.modules()):
        module.expand_kv = lambda latent, rope_key: (rope_key, latent)
    positions = torch.tensor([*_POSITIONS, window_tokens - 1], device=device).clamp(max=window_tokens - 1)
    tokens = torch.full_like(positions, vocabulary // 3)
    # A wrapper's masks may look up each position's modality, so the text model's own are read.
    calls, _ = _run(model.get_decoder(), tokens[:, None], positions[:, None], window_tokens)
    if not calls:
        raise UnsupportedError("has no attention layers, and so no KV to recall")
    known = [each.float().cpu() for module in model.modules() for each in frequencies_of(module)]
    layers = [_describe(call, calls[:index], known, positions.cpu()) for index, call in enumerate(calls)]
    for module in filter(frequencies_of, model.modules()):
        _turn_off(module)
    _check_alike(*_run(model, tokens[None], positions[None], window_tokens))
    return layers


def _turn_off(rope: Any) -> None:
    """At position 0, RoPE turns nothing. The rest of the model gets real positions, by which some scale queries."""
    index = list(inspect.signature(rope.forward).parameters).index("position_ids")

    def at_zero(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if index < len(arguments):
            return (*arguments[:index], arguments[index] * 0, *arguments[index + 1 :]), named
        return arguments, named | {"position_ids": named["position_ids"] * 0}

    rope.register_forward_pre_hook(at_zero, with_kwargs=True)


def _run(model: Any, tokens: Tensor, positions: Tensor, window_tokens: int) -> tuple[list[_Call], Tensor]:
    """Each token attends only to itself. A layer's mask is replaced by the two numbers that describe it."""
    calls = list[_Call]()

    def record(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any) -> Any:
        calls.append(_Call(module, query, key, value, attention_mask, named))
        own = value.new_ones(*value.shape[:-1], module.v_head_dim) if is_latent(module) else value
        return own.repeat_interleave(query.shape[1] // own.shape[1], 1).transpose(1, 2).contiguous(), None

    def describe_mask(mask_function: Callable[..., Tensor], batch_size: int, **_: Any) -> Tensor:
        reach = _reach(mask_function, window_tokens) if tokens.shape[1] == 1 else (0, 0)
        return torch.tensor(reach, dtype=torch.float64).expand(batch_size, 1, 1, -1)

    AttentionInterface.register(_NAME, record)
    AttentionMaskInterface.register(_NAME, describe_mask)
    model.set_attn_implementation(_NAME)
    outputs = model(input_ids=tokens, position_ids=positions, use_cache=False)[0]
    model.set_attn_implementation("eager")
    return calls, outputs


def _describe(call: _Call, earlier: list[_Call], known: list[Tensor], positions: Tensor) -> LayerAttention:
    query, key, value = (x.float().cpu()[:, :, 0] for x in (call.query, call.key, call.value))
    turned = query[..., -key.shape[2] :]  # with MLA, a query's other channels are for the latent
    turned = functional.normalize(turned, dim=-1) * key.norm(dim=-1).mean()  # a layer may scale queries by position
    errors = {each: _error(torch.cat((turned, key), 1), positions, *each) for each in _ropes(known, key.shape[2])}
    best, tolerance = min(errors, key=errors.__getitem__), _TOLERANCES[call.query.dtype]
    if errors[best] > tolerance or not _is_alike(value, tolerance):
        raise UnsupportedError(_OTHER_POSITIONS)
    if call.named.get("position_bias") is not None:
        raise UnsupportedError(_OTHER_POSITIONS)
    if call.mask is not None and call.mask.shape[1:] != (1, 1, 2):
        raise UnsupportedError("has an attention mask that depends on its input")
    window, chunk = (0, 0) if call.mask is None else map(int, call.mask[0].flatten())
    shared = (at for at, other in enumerate(earlier) if other.key is call.key and other.value is call.value)
    return LayerAttention(
        *best,
        window=window or None,
        scale=float(call.named.get("scaling") or query.shape[2] ** -0.5),
        soft_cap=float(call.named.get("softcap") or 0),
        chunk=chunk or None,
        pages=_pages(call),
        shares=next(shared, None),
        query_width=query[0].numel(),
        module=call.module,
    )


def _pages(call: _Call) -> Pages:
    kv_heads, key_dim, value_dim = call.key.shape[1], call.key.shape[3], call.value.shape[3]
    if is_latent(call.module):
        if call.named.get("softcap") or call.named.get("s_aux") is not None:
            raise UnsupportedError("has MLA with a soft cap or learned sinks")
        return Pages(1, -(-(key_dim + value_dim) // 2), is_latent=True)
    if call.value.shape[1] != kv_heads or value_dim > key_dim or key_dim % 2:
        raise UnsupportedError(f"has keys of {key_dim} channels and values of {value_dim}, which fit no page")
    return Pages(kv_heads, key_dim)


def _check_alike(calls: list[_Call], logits: Tensor) -> None:
    """Without RoPE, attention and recurrent layers, a token must not depend on its position or on its neighbours."""
    tolerance = _TOLERANCES[calls[0].query.dtype]
    by_token = [x[0].transpose(0, 1) for call in calls for x in (call.key, call.value)]
    if not all(_is_alike(x.float(), tolerance) for x in (*by_token, logits[0])):
        raise UnsupportedError("mixes tokens or uses their positions outside its attention and recurrent layers")


def _is_alike(rows: Tensor, tolerance: float) -> bool:
    return bool((rows - rows[0]).norm() <= tolerance * rows.norm())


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


def _reach(mask_function: Callable[..., Tensor], positions: int) -> tuple[int, int]:
    """A mask's sliding window and the length of its chunks. Each is 0 if it has none."""
    keys, zero = torch.arange(positions), torch.tensor(0)
    seeing_first = int(mask_function(zero, zero, keys, zero).sum())
    queries = [positions - 1, positions // 2, min(seeing_first, positions - 1)]
    seen = torch.stack([mask_function(zero, zero, torch.tensor(query), keys) for query in queries])
    at = torch.tensor(queries)[:, None]
    if torch.equal(seen, (keys <= at) & (keys > at - seeing_first)):
        return seeing_first if seeing_first < positions else 0, 0
    if torch.equal(seen, (keys <= at) & (keys >= at - at % seeing_first)):
        return 0, seeing_first
    raise UnsupportedError("has an attention mask that is neither causal, nor a sliding window, nor in chunks")
