"""A model's shape, and what the compact decoder needs to know beside it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from evoke_client.errors import ModelError
from evoke_dist.model.cache_layout import CacheLayout, Pages
from evoke_kernels.quantization import GROUP

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Shape:
    """What the engine needs to know of any model."""

    hidden: int
    cache: CacheLayout
    query_width: int  # the channels of a token's queries, in all heads and layers
    vocabulary: int
    window_tokens: int
    parameters: int  # in memory. A tied embedding counts twice: as a look-up table and as the output layer
    stored_dtype: torch.dtype
    stored_bits: int  # of a quantized checkpoint's weights, or else 0
    config: Any = field(compare=False, repr=False)  # transformers' own

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        return self.cache.payload_bytes(1, dtype)

    def weight_bytes(self, dtype: torch.dtype, bits: int = 0, ranks: int = 1) -> int:
        """On rank 0. The look-up table is never quantized, and the output layer gets no fewer than 8 bits."""

        def size(count: int, bits: int) -> int:
            return count * (bits * GROUP + 16) // (8 * GROUP) if bits else count * dtype.itemsize

        table = self.vocabulary * self.hidden
        return (
            size(table, 0)
            + size(table, bits and 8)
            + size(self.parameters - 2 * table, bits or self.stored_bits) // ranks
        )


@dataclass(frozen=True)
class Architecture(Shape):
    """A model that the compact decoder runs."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    epsilon: float
    sliding_windows: tuple[int | None, ...]  # per layer; None means full attention
    normalises_heads: bool  # whether queries and keys get an RMSNorm per head (Qwen3)
    biased: tuple[str, ...]  # the projections that have a bias
    tied: bool  # whether the output layer shares the input embedding
    fused_mlp: bool  # whether its checkpoint has the gate and up projections as one (Granite 4)
    embedding_scale: float
    logit_scale: float
    rope_scale: float
    rope_frequencies: Tensor = field(compare=False, repr=False)  # [head_dim / 2]

    def turns(self, positions: int) -> Tensor:
        """The RoPE table, [positions, head_dim]: each row holds a position's cosines, then its sines."""
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * self.rope_frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=-1) * self.rope_scale


def cannot_run(model: str, reason: object) -> ModelError:
    return ModelError(f"cannot run model {model!r} exactly: {' '.join(str(reason).split())}")


def common_fields(config: Any) -> dict[str, Any]:
    """The fields of `Shape` that every config has under the same names."""
    text = config.get_text_config()
    return {
        "hidden": text.hidden_size,
        "vocabulary": text.vocab_size,
        "window_tokens": text.max_position_embeddings,
        "stored_dtype": config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32,
        "config": config,
    }


def needs_own_code(settings: dict[str, Any]) -> bool:
    """Some checkpoints still name a copy of the code that transformers has since taken in."""
    own = str((settings.get("auto_map") or {}).get("AutoModelForCausalLM", "")).rpartition(".")[2]
    return bool(own) and own != MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(settings["model_type"])


def is_compact(config: Any, settings: dict[str, Any]) -> bool:
    if config.model_type not in FAMILIES or settings.get("quantization_config") or needs_own_code(settings):
        return False
    if config.model_type == "granitemoehybrid":
        is_dense = not config.num_local_experts and set(config.layer_types or "?") <= {"attention", "full_attention"}
        if not is_dense or config.position_embedding_type != "rope":
            return False
    rope, is_causal = config.rope_parameters, all(it.endswith("ForCausalLM") for it in config.architectures or ())
    is_whole_rope = rope.get("rope_type") in _ROPE_TYPES and (rope.get("partial_rotary_factor") or 1) == 1
    return is_causal and is_whole_rope and config.hidden_act == "silu"


def compact_architecture(config: Any) -> Architecture:
    rope, head_dim = config.rope_parameters, _head_dim(config)
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    if rope["rope_type"] == "default":
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    fused_mlp, (embedding, attention, residual, logits) = config.model_type == "granitemoehybrid", _multipliers(config)
    intermediate = config.shared_intermediate_size if fused_mlp else config.intermediate_size
    layer_width = 2 * (heads + kv_heads) * head_dim + 3 * intermediate
    return Architecture(
        **common_fields(config),
        cache=CacheLayout.of([Pages(kv_heads, head_dim)] * layers),
        query_width=layers * heads * head_dim,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        parameters=config.hidden_size * (layers * layer_width + 2 * config.vocab_size),
        stored_bits=0,
        intermediate=intermediate,
        epsilon=config.rms_norm_eps / residual**2,
        fused_mlp=fused_mlp,
        embedding_scale=embedding / residual,
        logit_scale=1 / logits,
        sliding_windows=_sliding_windows(config),
        normalises_heads=config.model_type == "qwen3",
        biased=_biased(config),
        tied=config.tie_word_embeddings,
        rope_scale=float(scale) * attention**0.5,
        rope_frequencies=frequencies.float(),
    )


def _head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _multipliers(config: Any) -> tuple[float, float, float, float]:
    """Granite's, for embeddings, attention scores, each layer's output, and the divisor of the logits.

    They need no kernel. The residual stream is kept divided by the third, which a norm does not notice if its epsilon
    is scaled too. The second goes into the RoPE table, which multiplies both queries and keys.
    """
    if not config.model_type.startswith("granite"):
        return 1.0, 1.0, 1.0, 1.0
    attention = config.attention_multiplier * _head_dim(config) ** 0.5
    return config.embedding_multiplier, attention, config.residual_multiplier, config.logits_scaling


def _sliding_windows(config: Any) -> tuple[int | None, ...]:
    """Ministral's checkpoints say that they are Mistral, and list their layers' types."""
    if config.model_type != "llama" and (kinds := getattr(config, "layer_types", None)):
        return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in kinds)
    return (config.sliding_window if config.model_type == "mistral" else None,) * int(config.num_hidden_layers)


def _biased(config: Any) -> tuple[str, ...]:
    if config.model_type == "qwen2":
        return ("q", "k", "v")
    attention = ("q", "k", "v", "o") if config.model_type != "mistral" and config.attention_bias else ()
    return attention + (("gate", "up", "down") if config.model_type in ("llama", "granite") and config.mlp_bias else ())
