"""What goes into the keys of other engines' prefix blocks. It imports none of those engines."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from evoke_client.api.requests import check_tenant
from evoke_client.errors import InputError
from evoke_dist.blocks.keys import KeySpace, digest

_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".gguf")


def key_space(weights: str, settings: object, dtypes: object, layout: object, tenant: str) -> KeySpace:
    """The three objects are plain values, whose `repr` is the same in every process."""
    check_tenant(tenant)
    return KeySpace(weights, repr(settings), repr(dtypes), repr(layout), "opaque", tenant)


def model_fingerprint(model: str, revision: str | None, download_dir: str | None, load_format: str) -> str:
    """Hashes the weights and config of the model that an engine has loaded, from a folder or from the hub's cache."""
    folder = Path(model)
    if not folder.exists():
        with contextlib.suppress(HFValidationError):  # a URL, for example
            config = try_to_load_from_cache(model, "config.json", download_dir, revision)
            folder = Path(config).parent if isinstance(config, str) else folder
    if load_format == "dummy" or not _fingerprint(folder, _WEIGHT_FILES):
        raise InputError(
            f"EVOKE cannot tell which weights the engine runs from {model!r} with the load format {load_format!r}: "
            "load them from a local folder or from the Hugging Face hub"
        )
    return _fingerprint(folder, ("config.json", *_WEIGHT_FILES))


def adapter_fingerprint(path: str) -> str | None:
    """Hashes a LoRA adapter. Returns None if it is not a local folder."""
    return _fingerprint(Path(path), ("adapter_config.json", *_WEIGHT_FILES)) or None


def file_fingerprint(path: Path) -> str:
    return _cached_hash(path, path.stat().st_ctime_ns, path.stat().st_size)


def contexts(request: Any, block_tokens: int, generation: bytes = b"") -> list[bytes]:
    """Hashes each full block of a vLLM request's prompt, with everything in the request that affects the block's KV.

    Returns nothing if some input cannot be hashed: prompt embeddings, or a LoRA adapter that is not a local folder.
    """
    tokens, lora = request.prompt_token_ids, request.lora_request
    adapter = adapter_fingerprint(lora.lora_path) if lora else ""
    if tokens is None or request.prompt_embeds is not None or adapter is None:
        return []
    found, context = [], digest(adapter.encode(), repr(request.cache_salt).encode() + generation)
    for end in range(block_tokens, len(tokens) + 1, block_tokens):
        media = [
            (each.identifier, place.offset, place.length)
            for each in request.mm_features
            if (place := each.mm_position).offset < end and place.offset + place.length > end - block_tokens
        ]
        found.append(context := digest(context, repr((list(tokens[end - block_tokens : end]), media)).encode()))
    return found


def _fingerprint(folder: Path, endings: Sequence[str]) -> str:
    files = sorted(path for path in folder.glob("*") if path.name.endswith(tuple(endings)))
    return " ".join(map(file_fingerprint, files))


@functools.lru_cache(1024)
def _cached_hash(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
