"""Chooses the class that transformers loads a checkpoint as, less a multimodal wrapper's other parts."""

import logging
from typing import Any

from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING


def text_model_class(config: Any) -> Any:
    """None if transformers has no model that generates text from this config."""
    if config.get_text_config() is config or type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    logging.getLogger("transformers.modeling_utils").disabled = True  # it would warn of each missing part
    wrapper: Any = MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]

    def build(model: Any, *arguments: Any, **named: Any) -> None:
        wrapper.__init__(model, *arguments, **named)
        removed = _keep_only(model, {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()})
        model.all_tied_weights_keys = {
            target: source
            for target, source in model.all_tied_weights_keys.items()
            if not target.startswith(removed) and not source.startswith(removed)
        }

    # transformers finds a class's renamed tensors and its source by these two names.
    return type(wrapper.__name__, (wrapper,), {"__init__": build, "__module__": wrapper.__module__})


def _keep_only(module: nn.Module, kept: set[nn.Module], path: str = "") -> tuple[str, ...]:
    """Removes the other modules before they have weights, so that their tensors are not loaded. Returns their paths."""
    removed: tuple[str, ...] = ()
    for name, child in list(module.named_children()):
        if kept.isdisjoint(child.modules()):
            setattr(module, name, None)
            removed += (f"{path}{name}.",)
        elif child not in kept:
            removed += _keep_only(child, kept, f"{path}{name}.")
    return removed
