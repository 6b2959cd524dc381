"""Checkpoints that are quantized already. transformers loads each format through its own library."""

from typing import Any

from transformers.quantizers.auto import AutoHfQuantizer
from transformers.utils.quantization_config import Mxfp4Config

from evoke_dist.model.architecture import cannot_run


def is_widened(config: Any) -> bool:
    """MXFP4 is loaded as bfloat16. To keep it, transformers would download kernels from the hub, and run them."""
    return _described(config).get("quant_method") == "mxfp4"


def stored_bits(config: Any) -> int:
    """Of the weights in memory. 0 if they are not quantized."""
    described = _described(config)
    if not described or is_widened(config):
        return 0
    groups = (described.get("config_groups") or {}).values()
    return int(described.get("bits") or next(((it.get("weights") or {}).get("num_bits") for it in groups), 0) or 8)


def loading_options(config: Any) -> dict[str, Any]:
    return {"quantization_config": Mxfp4Config(dequantize=True)} if is_widened(config) else {}


def check_library(model: str, config: Any) -> None:
    """Raises ModelError if this machine cannot load the format."""
    try:
        quantizer = AutoHfQuantizer.from_config(dict(_described(config)), pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:  # each library raises its own
        raise cannot_run(model, f"its quantized weights cannot be loaded here ({error})") from None


def _described(config: Any) -> dict[str, Any]:
    found = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", 0)
    return found if isinstance(found, dict) else {}
