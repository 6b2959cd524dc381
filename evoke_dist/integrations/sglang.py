"""A storage backend for SGLang's HiCache, on the store pool. docs/engines.md shows how to enable it.

SGLang creates one instance in each rank. It hashes each page's tokens, salt and media itself, and calls the backend
from its own background threads.
"""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import sglang
import torch
from sglang.srt import runtime_context
from sglang.srt.arg_groups.fields.model import Model
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.page_interleave import PageInterleaveHostPool

from evoke_client.api.requests import DEFAULT_TENANT
from evoke_client.errors import InputError
from evoke_dist.blocks.keys import BlockKey, KeySpace, digest
from evoke_dist.integrations.prefixes import adapter_fingerprint, file_fingerprint, key_space, model_fingerprint
from evoke_dist.integrations.remote_pool import DEFAULT_URL, RemotePool
from evoke_dist.integrations.sglang_pages import HostPages, bytes_of

_TESTED_SGLANG = "1.0"
# Every other setting of the model goes into the key, so that one that SGLang adds later cannot cause a wrong hit.
_WHERE_WEIGHTS_ARE = ("model_path", "revision", "download_dir", "engine_info_", "remote_", "weight_")
_log = logging.getLogger(__name__)


class EvokeStorage(HiCacheStorage):
    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _: Any = None) -> None:
        if not sglang.__version__.startswith(f"{_TESTED_SGLANG}."):
            _log.warning("EvokeStorage was tested with SGLang %s, and this is %s", _TESTED_SGLANG, sglang.__version__)
        self._config = storage_config
        model = runtime_context.get_model()
        self._server = os.environ.get("SGLANG_RUN_ID") or os.urandom(16).hex()  # the same in the ranks of a node
        self._weights = model_fingerprint(model.model_path, model.revision, model.download_dir, model.load_format)
        self._settings = _settings(self._server)
        self._clears = 0
        self._pages: dict[str, HostPages] = {}  # by the host pool's name
        self._spaces: dict[str, KeySpace] = {}
        self._stores = RemotePool(storage_config.extra_config.get("url", DEFAULT_URL))

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if isinstance(host_pool, PageInterleaveHostPool):
            raise InputError("EvokeStorage does not support --enable-kv-cache-sharding")
        config = self._config
        name = str(host_pool_name)
        # With MLA, one rank writes what all of them read. But recurrent states and MHA drafts still differ by rank.
        is_mha_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA) and isinstance(host_pool, MHATokenToKVPoolHost)
        is_shared = config.is_rank_replicated and name != PoolName.MAMBA and not is_mha_draft
        ranks = (None if is_shared else config.tp_rank, config.pp_rank, config.attn_cp_rank)
        sizes = (config.tp_size, config.pp_size, config.attn_cp_size)
        self._pages[name] = HostPages(host_pool, self._stores)
        is_zero_copy = bool(config.extra_config.get("interface_v1"))  # the plain methods order a page's bytes otherwise
        layout = (sglang.__version__, name, self._pages[name].layout, is_zero_copy, ranks, sizes)
        tenant = config.extra_config.get("tenant", DEFAULT_TENANT)
        dtypes = config.model_name  # SGLang ends it with the KV's true dtype, which for FP8 is not the pool's
        self._spaces[name] = key_space(self._weights, self._settings, dtypes, layout, tenant)

    def clear(self) -> None:
        """Other servers keep their pages. This one finds none that were stored before."""
        self._clears += 1

    def close(self) -> None:
        self._stores.close()

    # Look-ups

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return _leading(self._stored(PoolName.KV, keys))

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        """Finds the prefixes at which every pool can resume. A window or a state needs only a prefix's last pages."""
        keys = keys[: self.batch_exists(keys)]
        lengths = list(range(1, len(keys) + 1))
        restorable = set(lengths)
        hits = {PoolName.KV: len(keys)}
        for transfer in pool_transfers or []:
            stored = self._stored(transfer.name, keys)
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                usable = lengths[: _leading(stored)]
            elif transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                window = max(1, len(transfer.keys or []))
                usable = [length for length in lengths if all(stored[max(0, length - window) : length])]
            else:
                raise InputError(f"EvokeStorage does not support the hit policy {transfer.hit_policy}")
            hits[transfer.name] = max(usable, default=0)
            restorable.intersection_update(usable)
        return PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    # Pages in the host pools

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._pages[PoolName.KV].read(self._keys(PoolName.KV, keys), host_indices)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._pages[PoolName.KV].write(self._keys(PoolName.KV, keys), host_indices)

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._transfer(transfers, HostPages.read)

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._transfer(transfers, HostPages.write)

    def _transfer(self, transfers: list[Any], move: Callable[..., list[bool]]) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {transfer.name: [] for transfer in transfers}
        for each in transfers:
            if each.keys:
                results[each.name] += move(self._pages[each.name], self._keys(each.name, each.keys), each.host_indices)
        return results

    # Pages as tensors

    def get(self, key: str, target_location: torch.Tensor, target_sizes: Any = None) -> torch.Tensor | None:
        return self.batch_get([key], [target_location])[0]

    def batch_get(
        self, keys: list[str], target_locations: list[torch.Tensor], target_sizes: Any = None
    ) -> list[torch.Tensor | None]:
        pages = list(zip(self._keys(PoolName.KV, keys), target_locations, strict=True))
        filled = self._stores.read_into({key: [bytes_of(page)] for key, page in pages})
        return [page if key in filled else None for key, page in pages]

    def set(self, key: str, value: torch.Tensor, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def batch_set(
        self, keys: list[str], values: list[torch.Tensor], target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        pages = zip(self._keys(PoolName.KV, keys), values, strict=True)
        blocks = {key: [bytes_of(page.contiguous())] for key, page in pages}
        return len(self._stores.write_from(blocks)) == len(blocks)

    def _stored(self, pool: str, pages: Sequence[str]) -> list[bool]:
        keys = self._keys(pool, pages)
        stored = self._stores.has(keys)
        return [key in stored for key in keys]

    def _keys(self, pool: str, pages: Sequence[str]) -> list[BlockKey]:
        """Once its weights have changed in memory, where the fingerprint cannot see it, a server shares no pages."""
        overrides = runtime_context.get_context().overrides_log()
        changes = self._clears + sum("model_path" in fields or "weight_version" in fields for _, fields in overrides)
        generation = f"{self._server} {changes}" if changes else ""
        return [self._spaces[pool].prefix(digest(generation.encode(), page.encode())) for page in pages]


def _settings(server: str) -> dict[str, object]:
    model = runtime_context.get_model()
    settings = {
        name: getattr(model, name) for name in Model.__struct_fields__ if not name.startswith(_WHERE_WEIGHTS_ARE)
    }
    if model.quantization_param_path:
        settings["quantization_param_path"] = file_fingerprint(Path(model.quantization_param_path))
    kernels = runtime_context.get_exec().kernel
    settings["attention"] = (kernels.attention_backend, kernels.prefill_attention_backend)
    # SGLang's hashes name these adapters by their paths. One that is loaded later gets a random id.
    lora = runtime_context.get_lora()
    adapters = lora.lora_paths if lora.enable_lora else []
    settings["adapters"] = [adapter_fingerprint(adapter.lora_path) or server for adapter in adapters]
    return settings


def _leading(flags: list[bool]) -> int:
    return flags.index(False) if False in flags else len(flags)
