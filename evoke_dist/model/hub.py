"""Finds a model in a folder, in the local cache or on the Hugging Face hub. Only missing files are downloaded."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError

from evoke_client.errors import ModelError

_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt", "vocab.txt", "model.safetensors"]
_SUBFOLDERS = "[!1]*/*"  # all but an embedder's 1_Pooling
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def read_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """Returns the model's config.json, and downloads nothing else."""
    folder = _local_folder(model, revision)
    if folder is None:
        with _download_errors(model, revision):
            folder = Path(huggingface_hub.hf_hub_download(model, "config.json", revision=revision)).parent
    return read_json(folder / "config.json")


def fetch(model: str, on_download: Callable[[], None] = lambda: None, revision: str | None = None) -> Path:
    """Returns a folder with the model's config, tokenizer and weights, and downloads them if needed."""
    folder = _local_folder(model, revision)
    if folder is None or (_missing_file(folder) and not Path(model).expanduser().is_dir()):
        on_download()
        with _download_errors(model, revision):
            # The config may have been checked already, so the other files come from its commit.
            folder = folder or Path(huggingface_hub.hf_hub_download(model, "config.json", revision=revision)).parent
            huggingface_hub.snapshot_download(
                model, revision=folder.name, allow_patterns=_FILES, ignore_patterns=_SUBFOLDERS
            )
            if shards := [str(path.relative_to(folder)) for path in weight_files(folder) if not path.exists()]:
                huggingface_hub.snapshot_download(model, revision=folder.name, allow_patterns=shards)
    if missing := _missing_file(folder):
        raise ModelError(f"model {model!r} has no {missing}")
    return folder


def kv_bytes_estimate(config: dict[str, Any]) -> int:
    """Roughly one token's 16-bit KV, or 0 if the config does not say. For processes that do not load transformers."""
    text = config.get("text_config") or config
    try:
        layers = int(text["num_hidden_layers"])
        if text.get("kv_lora_rank"):
            return 2 * layers * int(text["kv_lora_rank"] + text["qk_rope_head_dim"])
        head_dim = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        return 4 * layers * int((text.get("num_key_value_heads") or text["num_attention_heads"]) * head_dim)
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
        return 0


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would read: those that the config names, or else a single file, or else shards."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    chosen = index if index.exists() and not single.exists() else single
    if named := read_json(folder / "config.json").get("transformers_weights"):
        chosen = _inside(folder, named)
    if chosen.suffix != ".json":
        return [chosen]
    shards = read_json(chosen).get("weight_map")
    if not isinstance(shards, dict):
        raise ModelError(f"cannot read {chosen}: it has no weight_map")
    return sorted({_inside(folder, name) for name in shards.values()})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_with_floats)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"cannot read {path}: it is not a JSON object")
    return content


def _inside(folder: Path, name: object) -> Path:
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise ModelError(f"the checkpoint in {folder} names {name!r}, which is not a file of that folder")
    return folder / name


def _with_floats(fields: dict[str, Any]) -> Any:
    """transformers writes an infinity as an object."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def _local_folder(model: str, revision: str | None) -> Path | None:
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise ModelError(f"model {model!r} is a folder, and has no revision {revision!r}: leave that out")
        return folder
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    except HFValidationError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def _missing_file(folder: Path) -> str | None:
    if not any((folder / name).exists() for name in _TOKENIZERS):
        return "tokenizer"
    missing = [path.name for path in weight_files(folder) if not path.exists()]
    return f"{missing[0]} (only safetensors weights are read)" if missing else None


@contextlib.contextmanager
def _download_errors(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except GatedRepoError:
        raise ModelError(f"model {model!r} is gated: accept its terms on huggingface.co and set HF_TOKEN") from None
    except HFValidationError:
        raise ModelError(f"unknown model {model!r}: it is neither a folder nor a hub name") from None
    except Exception as error:  # the hub client does not wrap the errors of its HTTP library
        reason = getattr(error, "strerror", None) or type(error).__name__
        reason = f"it is not a folder, not cached, and could not be downloaded ({reason})"
        raise ModelError(
            f"unknown model {model!r}{f' at revision {revision!r}' if revision else ''}: {reason}"
        ) from None
