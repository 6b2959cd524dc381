"""Finds a model in a folder, in the local cache or on the hub. The hub is asked only for what is missing."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError

from evoke_dist.errors import ModelError

_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt", "vocab.txt", "model*.safetensors"]
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def read_config(model: str) -> dict[str, Any]:
    """The model's config.json. Nothing else is downloaded."""
    folder = _local(model) or _download(
        model, lambda: Path(huggingface_hub.hf_hub_download(model, "config.json")).parent
    )
    return read_json(folder / "config.json")


def fetch(model: str, on_download: Callable[[], None] = lambda: None) -> Path:
    """A folder that holds the model's config, tokenizer and weights."""
    folder = _local(model)
    if folder is None or (_lacks(folder) and not Path(model).expanduser().is_dir()):
        on_download()
        folder = _download(
            model, lambda: Path(huggingface_hub.snapshot_download(model, allow_patterns=_FILES, ignore_patterns="*/*"))
        )
    if lacking := _lacks(folder):
        raise ModelError(f"model {model!r} has no {lacking}")
    return folder


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"cannot read {path}: it is not a JSON object")
    return content


def _local(model: str) -> Path | None:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json")
    except HFValidationError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def _lacks(folder: Path) -> str | None:
    if not any((folder / name).exists() for name in _TOKENIZERS):
        return "tokenizer"
    missing = [path.name for path in weight_files(folder) if not path.exists()]
    return f"{missing[0]} (only safetensors weights are read)" if missing else None


def _download(model: str, download: Callable[[], Path]) -> Path:
    try:
        return download()
    except GatedRepoError:
        raise ModelError(f"model {model!r} is gated: accept its terms on huggingface.co and set HF_TOKEN") from None
    except HFValidationError:
        raise ModelError(f"unknown model {model!r}: it is neither a folder nor a hub name") from None
    except Exception as error:  # the hub's client lets its transport's own errors through
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise ModelError(
            f"unknown model {model!r}: it is not a folder, not cached, and could not be downloaded ({reason})"
        ) from None
