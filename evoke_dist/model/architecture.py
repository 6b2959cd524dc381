"""Reads a model's architecture from its config, and rejects models that the decoder cannot run exactly."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from evoke_dist.errors import ModelError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Other RoPE types change their frequencies with the context length, so stored KV would not stay valid.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    epsilon: float
    window_tokens: int
    sliding_windows: tuple[int | None, ...]  # per layer; None means full attention
    normalises_heads: bool  # whether queries and keys get an RMSNorm per head (Qwen3)
    biased: tuple[str, ...]  # the projections that have a bias
    tied: bool  # whether the output layer shares the input embedding
    stored_dtype: torch.dtype
    rope_scale: float
    rope_frequencies: Tensor = field(compare=False, repr=False)  # [head_dim / 2]

    @property
    def parameters(self) -> int:
        """The parameter count in memory. A tied embedding counts twice: as a look-up table and as the output layer."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden * (self.layers * (attention + 3 * self.intermediate) + 2 * self.vocabulary)

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        return self.layers * self.kv_heads * 2 * self.head_dim * dtype.itemsize

    def turns(self, positions: int) -> Tensor:
        """The RoPE table, [positions, head_dim]: each row holds a position's cosines, then its sines."""
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * self.rope_frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=-1) * self.rope_scale


def read_architecture(model: str, settings: dict[str, Any]) -> Architecture:
    def refuse(reason: str) -> ModelError:
        return ModelError(f"cannot run model {model!r} exactly: {reason}")

    family = settings.get("model_type")
    if family not in FAMILIES:
        raise refuse(f"its architecture is {family!r}, and the supported ones are {', '.join(FAMILIES)}")
    if settings.get("quantization_config"):
        raise refuse("its weights are quantized; use the 16-bit checkpoint")
    if "AutoModelForCausalLM" in (settings.get("auto_map") or {}):
        raise refuse("it needs custom code (trust_remote_code), which EVOKE never runs")
    if not all(name.endswith("ForCausalLM") for name in settings.get("architectures") or ()):
        raise refuse(f"it is a {settings['architectures'][0]}, not a causal language model")
    try:
        config: Any = AutoConfig.for_model(**settings)
    except Exception as error:  # transformers raises many exception types
        raise refuse(f"its config is not valid ({' '.join(str(error).split())})") from None
    rope = config.rope_parameters
    if config.hidden_act != "silu":
        raise refuse(f"its activation is {config.hidden_act!r}, not 'silu'")
    if rope.get("rope_type") not in _ROPE_TYPES:
        raise refuse(f"its RoPE type is {rope.get('rope_type')!r}, and the supported ones are {', '.join(_ROPE_TYPES)}")
    if (rope.get("partial_rotary_factor") or 1) != 1 or settings.get("rope_interleaved"):
        raise refuse("its RoPE is partial or interleaved")

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if rope["rope_type"] == "default":
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return Architecture(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        epsilon=config.rms_norm_eps,
        window_tokens=config.max_position_embeddings,
        sliding_windows=_sliding_windows(config),
        normalises_heads=family == "qwen3",
        biased=_biased(config),
        tied=config.tie_word_embeddings,
        stored_dtype=config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32,
        rope_scale=float(scale),
        rope_frequencies=frequencies.float(),
    )


def _sliding_windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type.startswith("qwen"):
        return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
    return (config.sliding_window if config.model_type == "mistral" else None,) * int(config.num_hidden_layers)


def _biased(config: Any) -> tuple[str, ...]:
    if config.model_type == "qwen2":
        return ("q", "k", "v")
    attention = ("q", "k", "v", "o") if config.model_type != "mistral" and config.attention_bias else ()
    return attention + (("gate", "up", "down") if config.model_type == "llama" and config.mlp_bias else ())
