"""Learns a model's shape from its config, or refuses the model, before any weights are downloaded."""

import copy
from typing import Any

import torch
from transformers.cache_utils import get_layer_types_and_kwargs

from evoke_dist.model.architecture import Shape, cannot_run, common_fields, needs_own_code
from evoke_dist.model.cache_layout import CacheLayout
from evoke_dist.model.modules.hollow import make_runnable
from evoke_dist.model.modules.probe import UnsupportedError, frequencies_of, kept_pages, probe_layers
from evoke_dist.model.modules.quantized import is_widened, stored_bits
from evoke_dist.model.modules.recurrent import Mixers
from evoke_dist.model.modules.text_model import text_model_class

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_RECURRENT_LAYERS = {"conv", "linear_attention", "hybrid", "hybrid_sliding"}
_CAUSAL_NAMES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def module_shape(model: str, config: Any, settings: dict[str, Any]) -> Shape:
    if needs_own_code(settings):
        raise cannot_run(model, "it needs custom code (trust_remote_code), which EVOKE never runs")
    kind, named = text_model_class(config), config.architectures or ["ForCausalLM"]
    if not kind or config.is_encoder_decoder or not named[0].endswith(_CAUSAL_NAMES):
        raise cannot_run(
            model, f"it is a {(config.architectures or [config.model_type])[0]}, not a causal language model"
        )
    family = f"its architecture is {config.model_type!r}"
    try:
        return _shape(kind, config)
    except UnsupportedError as error:
        raise cannot_run(model, f"{family}, which {error}") from None
    except Exception as error:  # transformers raises many exception types
        reason = f"transformers cannot run it from its config ({type(error).__name__}: {error})"
        raise cannot_run(model, f"{family}, and {reason}") from error


def _shape(kind: Any, config: Any) -> Shape:
    own, text = copy.deepcopy(config), config.get_text_config()
    with torch.device("meta"):
        empty = kind._from_config(
            own if isinstance(own, kind.config_class) else own.get_text_config(),
            dtype="float32",
            attn_implementation="eager",
        )
    kinds = set(get_layer_types_and_kwargs(text)[0])
    _check_layers(empty, kinds)
    fields, rope = common_fields(config), getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this it changes its frequencies, and stored KV would not stay valid
        fields["window_tokens"] = rope.get("original_max_position_embeddings") or text.original_max_position_embeddings
    if is_widened(config) and config.dtype is None:
        fields["stored_dtype"] = torch.bfloat16
    make_runnable(empty)
    mixers = Mixers(empty)
    layers = probe_layers(empty, mixers, fields["vocabulary"], fields["window_tokens"], torch.device("cpu"))
    if kinds & _RECURRENT_LAYERS and not mixers.state_numbers:
        raise UnsupportedError("has recurrent layers that keep their state in a way of their own")
    if (
        not mixers.state_numbers
        and not any(map(frequencies_of, empty.modules()))
        and not hasattr(type(text), "rope_parameters")
    ):
        raise UnsupportedError("has no RoPE, so its KV cannot be given new positions")
    return Shape(
        **fields,
        cache=CacheLayout.of(kept_pages(layers), mixers.state_numbers),
        query_width=sum(layer.query_width for layer in layers),
        parameters=sum(each.numel() for _, each in empty.named_parameters(remove_duplicate=False)),
        stored_bits=stored_bits(config),
    )


def _check_layers(empty: Any, kinds: set[str]) -> None:
    if others := kinds - _ATTENTION_LAYERS - _RECURRENT_LAYERS - {"dummy"}:
        raise UnsupportedError(f"has layers of type {min(others)!r}")
    if kinds <= {"conv", "linear_attention", "dummy"}:
        raise UnsupportedError("has no attention layers, and so no KV to recall")
    if not empty.get_decoder()._can_set_attn_implementation():
        raise UnsupportedError("does not let its attention be replaced in transformers")
