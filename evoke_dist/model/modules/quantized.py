"""Checkpoints that are quantized already."""

from typing import Any


def stored_bits(quantization: Any) -> int:
    if not isinstance(quantization, dict):
        return 0
    groups = (quantization.get("config_groups") or {}).values()
    return int(quantization.get("bits") or next(((it.get("weights") or {}).get("num_bits") for it in groups), 0) or 8)
