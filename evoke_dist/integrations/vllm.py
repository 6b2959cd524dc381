"""A vLLM V1 KV connector that stores prompts' prefix blocks in the store pool. See docs/engines.md.

vLLM creates one instance in its scheduler, which looks blocks up, and one in each worker, which loads and saves them.
"""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from evoke_client.errors import InputError
from evoke_dist.blocks.keys import BlockKey, KeySpace
from evoke_dist.integrations.prefixes import contexts
from evoke_dist.integrations.remote_pool import DEFAULT_URL, RemotePool
from evoke_dist.integrations.vllm_workers import Handshake, check_version, worker_space

Block = tuple[int, bytes]  # vLLM's block id, and the block's prefix hash

_NEEDS_OFFLOADING = (
    "EvokeConnector needs a model whose layers all keep their whole KV cache. For a hybrid or sliding-window model, "
    'set "kv_connector": "OffloadingConnector" and "kv_connector_module_path": '
    '"evoke_dist.integrations.vllm_offloading", and add --kv-offloading-size GIB'
)


@dataclass
class Transfers(base.KVConnectorMetadata):
    loads: dict[str, list[Block]] = field(default_factory=dict)  # by request id
    saves: list[Block] = field(default_factory=list)


class EvokeConnector(base.KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        check_version("EvokeConnector", oldest=(0, 35))
        super().__init__(vllm_config, role, kv_cache_config)
        self._config, self._cache_config = vllm_config, kv_cache_config
        transfer, groups = vllm_config.kv_transfer_config, kv_cache_config.kv_cache_groups
        parallel = vllm_config.parallel_config
        if transfer.kv_load_failure_policy != "recompute":
            raise InputError('EvokeConnector needs "kv_load_failure_policy": "recompute", since any block may be lost')
        if len(groups) != 1 or groups[0].manager_config.manager_cls is not FullAttentionManager:
            raise InputError(_NEEDS_OFFLOADING)
        context_parallel = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
        if vllm_config.speculative_config or context_parallel:
            raise InputError("EvokeConnector supports neither speculative decoding nor context parallelism")
        self._block_tokens: int = groups[0].block_size
        self._pool = RemotePool(transfer.get_from_extra_config("url", DEFAULT_URL))
        self._spaces: list[KeySpace] = []  # the scheduler holds every worker's; a worker holds its own
        self._contexts: dict[str, list[bytes]] = {}  # by request id
        self._first_block: dict[str, int] = {}  # by request id, the index of the first block to load
        self._loaded: set[str] = set()  # a request loads only once, so that a damaged block cannot stall it forever
        self._next = Transfers()
        self._layers: list[torch.Tensor] = []  # each [blocks, ...]
        self._failed: set[int] = set()
        self._generation = b""  # random after a reset, so that no earlier block is found
        self._fetcher = ThreadPoolExecutor(4, "evoke-load")
        self._fetching: dict[str, Future[dict[int, bytearray | None]]] = {}  # by request id

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        """Any layout will do. But vLLM asks this before it fails on a hybrid itself, with no word of what to use."""
        if vllm_config.model_config.is_hybrid:
            raise InputError(_NEEDS_OFFLOADING)

    def shutdown(self) -> None:
        self._fetcher.shutdown()
        self._pool.close()

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Handshake]) -> None:
        self._spaces = [each.space for each in metadata.values()]

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        """Loads are asynchronous, because vLLM cannot undo a forward pass that ran on blocks that failed to load."""
        id, size = request.request_id, self._block_tokens
        if id not in self._contexts:
            self._contexts[id] = contexts(request, size, self._generation)
        if not self._spaces or id in self._loaded or num_computed_tokens % size:
            return 0, False
        first = self._first_block[id] = num_computed_tokens // size
        end = (request.num_tokens - 1) // size  # the last token is always computed
        wanted = [{space.prefix(each) for space in self._spaces} for each in self._contexts[id][first:end]]
        stored = self._pool.has([key for keys in wanted for key in keys])
        count = next((at for at, keys in enumerate(wanted) if not keys <= stored), len(wanted))
        return count * size, count > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._loaded.add(id := request.request_id)
            placed = list(zip(blocks.get_block_ids()[0], self._contexts[id], strict=False))
            self._next.loads[id] = placed[self._first_block[id] :][: num_external_tokens // self._block_tokens]

    def build_connector_meta(self, scheduler_output: Any) -> Transfers:
        transfers, self._next, cached = self._next, Transfers(), scheduler_output.scheduled_cached_reqs
        computed = {each.req_id: each.num_computed_tokens for each in scheduler_output.scheduled_new_reqs}
        for id, before in (computed | dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))).items():
            after = before + scheduler_output.num_scheduled_tokens[id]
            completed = slice(before // self._block_tokens, after // self._block_tokens)
            if found := self._contexts.get(id, [])[completed]:
                transfers.saves += zip(self._kv_cache_manager.get_block_ids(id)[0][completed], found, strict=False)
        return transfers

    def reset_cache(self) -> bool:
        """vLLM calls this when its weights have changed in memory, where the keys' fingerprint cannot see it."""
        self._generation = os.urandom(16)
        self._contexts = {id: [] for id in self._contexts}  # their KV may be from either weights
        return True

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._contexts.pop(request.request_id, None)
        self._first_block.pop(request.request_id, None)
        self._loaded.discard(request.request_id)
        return False, None

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        names = sorted(kv_caches)
        self._layers = [kv_caches[name].unflatten(0, (self._cache_config.num_blocks, -1)) for name in names]
        shapes = [(name, layer.shape[1:], layer.stride()[2:]) for name, layer in zip(names, self._layers, strict=True)]
        self._spaces = [worker_space(self._config, (self._cache_config.kv_cache_layout, self._block_tokens, shapes))]

    def get_handshake_metadata(self) -> Handshake:
        return Handshake(self._spaces[0])

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        for request_id, blocks in self._get_connector_metadata().loads.items():
            wanted = {self._spaces[0].prefix(context): id for id, context in blocks}
            self._fetching[request_id] = self._fetcher.submit(self._fetch, wanted)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """Copies the blocks that have arrived into the KV cache. Steps go on while the others are on their way."""
        received = {id for id, fetching in self._fetching.items() if fetching.done()}
        for id in received:
            self._load(self._fetching.pop(id).result())
        return None, received

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed = self._failed, set()
        return failed

    def wait_for_save(self) -> None:
        """Copies the blocks now. They are written to the stores in the background."""
        for id, context in self._get_connector_metadata().saves:
            payload = torch.cat([layer[id].flatten().view(torch.uint8) for layer in self._layers])
            self._pool.save(self._spaces[0].prefix(context), payload.cpu().numpy().data)

    def _fetch(self, wanted: dict[BlockKey, int]) -> dict[int, bytearray | None]:
        """Returns the payloads by vLLM's block id."""
        payloads = {key: bytearray(sum(layer[0].nbytes for layer in self._layers)) for key in wanted}
        filled = self._pool.read_into({key: [memoryview(payload)] for key, payload in payloads.items()})
        return {id: payloads[key] if key in filled else None for key, id in wanted.items()}

    @torch.inference_mode()
    def _load(self, payloads: dict[int, bytearray | None]) -> None:
        sizes = [layer[0].nbytes for layer in self._layers]
        for id, payload in payloads.items():
            if payload is None:
                self._failed.add(id)
                continue
            pieces = torch.frombuffer(payload, dtype=torch.uint8).to(self._layers[0].device).split(sizes)
            for layer, piece in zip(self._layers, pieces, strict=True):
                layer[id] = piece.view(layer.dtype).view(layer.shape[1:])

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing to do: all layers of a block are loaded before the forward pass."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **_: Any) -> None:
        """Nothing to do: all layers of a block are saved after the forward pass."""
