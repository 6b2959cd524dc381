"""The parts of the vLLM connector that do not import vLLM: prefix hashes, and the client of the store pool."""

import functools
import json
import logging
import threading
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evoke_dist.blocks.keys import digest
from evoke_dist.documents.files import hash_files
from evoke_dist.engine.kv.write_behind import WriteBehindStore
from evoke_dist.store.members import Roster
from evoke_dist.store.pool import StorePool

_REFRESH_SECONDS = 10.0
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".gguf")
_log = logging.getLogger(__name__)


class RemotePool(WriteBehindStore):
    """The store pool behind an `evoke serve` URL. While that is unreachable, the last known stores are used."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._url, self._pool, self._stop = url.rstrip("/"), StorePool(Roster({})), threading.Event()
        super().__init__(self._pool, prefetch_bytes=0)
        self._refresh()
        threading.Thread(target=self._refresh_periodically, name="evoke-roster", daemon=True).start()

    def close(self) -> None:
        self._stop.set()
        super().close()

    def _refresh_periodically(self) -> None:
        while not self._stop.wait(_REFRESH_SECONDS):
            self._refresh()

    def _refresh(self) -> None:
        try:
            request = urllib.request.Request(f"{self._url}/stores", headers=self._headers)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5) as reply:
                self._pool.update(Roster(**json.load(reply)))
        except (OSError, ValueError, TypeError) as error:
            cause = error.read().decode(errors="replace") if isinstance(error, urllib.error.HTTPError) else error
            _log.warning("cannot get the list of stores from EVOKE at %s: %s", self._url, cause)


def contexts(request: Any, block_tokens: int, generation: bytes = b"") -> list[bytes]:
    """Hashes each full block of a vLLM request's prompt, with everything in the request that affects the block's KV.

    Returns nothing if some input cannot be hashed: prompt embeddings, or a LoRA adapter that is not a local folder.
    """
    tokens, lora = request.prompt_token_ids, request.lora_request
    adapter = fingerprint(Path(lora.lora_path), ("adapter_config.json", *_WEIGHT_FILES)) if lora else ""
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


def fingerprint(folder: Path, endings: Sequence[str] = _WEIGHT_FILES) -> str | None:
    """Hashes the contents of a folder's weight files. Returns None if it has none."""
    files = sorted(path for path in folder.glob("*") if path.name.endswith(tuple(endings)))
    return " ".join(_cached_hash(path, path.stat().st_ctime_ns, path.stat().st_size) for path in files) or None


@functools.lru_cache(1024)
def _cached_hash(path: Path, *_version: int) -> str:
    return hash_files([path])
