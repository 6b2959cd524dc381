"""Refuses the models whose config shows that their state is not a plain KV cache, before any weights are downloaded."""

import copy
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from evoke_dist.model.architecture import Shape, cannot_run, common_fields, needs_own_code

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}
_CAUSAL_NAMES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def module_shape(model: str, config: Any, settings: dict[str, Any]) -> Shape:
    text, family = config.get_text_config(), f"its architecture is {config.model_type!r}"
    if needs_own_code(settings):
        raise cannot_run(model, "it needs custom code (trust_remote_code), which EVOKE never runs")
    named = config.architectures or ["ForCausalLM"]
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or not named[0].endswith(_CAUSAL_NAMES):
        raise cannot_run(
            model, f"it is a {(config.architectures or [config.model_type])[0]}, not a causal language model"
        )
    if getattr(text, "kv_lora_rank", None):
        raise cannot_run(model, f"{family}, which has multi-head latent attention (MLA)")
    try:
        with torch.device("meta"):
            empty = cast(Any, AutoModelForCausalLM).from_config(copy.deepcopy(config))
    except Exception as error:  # transformers raises many exception types
        raise cannot_run(model, f"{family}, and transformers cannot build it from its config ({error})") from None
    if reason := _obstacle(empty, text):
        raise cannot_run(model, f"{family}, which {reason}")
    fields, rope = common_fields(config), getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this it changes its frequencies, and stored KV would not stay valid
        fields["window_tokens"] = rope.get("original_max_position_embeddings") or text.original_max_position_embeddings
    parameters = sum(each.numel() for _, each in empty.named_parameters(remove_duplicate=False))
    return Shape(**fields, parameters=parameters, stored_bits=_stored_bits(settings.get("quantization_config")))


def _obstacle(empty: Any, text: Any) -> str | None:
    layers = empty.get_decoder()
    others = set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if any(isinstance(each, torch.nn.Conv1d) for each in layers.modules()):
        return "has state-space or convolution layers"
    if others:
        return f"has layers of type {min(others)!r}"
    if not any(name.endswith("inv_freq") for name, _ in layers.named_buffers()) and not hasattr(
        type(text), "rope_parameters"
    ):
        return "has no RoPE, so its KV cannot be given new positions"
    if not empty._supports_attention_backend:
        return "does not let its attention be replaced in transformers"
    if any(name.endswith(".sinks") for name, _ in layers.named_parameters()):
        return "has learned attention sinks"
    return "shares KV between layers" if getattr(text, "num_kv_shared_layers", 0) else None


def _stored_bits(quantization: Any) -> int:
    if not isinstance(quantization, dict):
        return 0
    groups = (quantization.get("config_groups") or {}).values()
    return int(quantization.get("bits") or next(((it.get("weights") or {}).get("num_bits") for it in groups), 0) or 8)
