"""Reads a model's config, and decides whether the compact decoder or transformers' modules run it."""

from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from evoke_dist.model.architecture import Shape, cannot_run, compact_architecture, is_compact


def read_architecture(model: str, settings: dict[str, Any]) -> Shape:
    """Raises ModelError if the config shows that the model cannot be run exactly."""
    if not isinstance(family := settings.get("model_type"), str) or family not in CONFIG_MAPPING:
        raise cannot_run(model, f"its architecture is {family!r}, which transformers does not have")
    if settings.get("rope_interleaved"):
        raise cannot_run(model, "its RoPE is interleaved, which transformers ignores in this architecture")
    try:
        config: Any = AutoConfig.for_model(**settings)
        if is_compact(config, settings):
            return compact_architecture(config)
    except Exception as error:  # transformers raises many exception types
        raise cannot_run(model, f"its config is not valid ({error})") from None
    from evoke_dist.model.modules.config import module_shape  # imports most of transformers

    return module_shape(model, config, settings)
