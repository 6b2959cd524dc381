"""The store pool as a secondary tier of vLLM's KV offloading. It runs in vLLM's scheduler.

vLLM copies chunks between its workers and its CPU tier. This tier copies them between there and the stores.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from vllm.v1.kv_offload.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.base import LookupResult, Medium
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from evoke_dist.blocks.keys import BlockKey, KeySpace, digest
from evoke_dist.integrations.remote_pool import Pieces, RemotePool


@dataclass
class _Transfer:
    job: Any
    chunks: dict[BlockKey, bytes]  # vLLM's key for each of ours
    moved: Future[set[BlockKey]]


class _Lookups(AsyncLookupManager):
    def __init__(self, pool: RemotePool) -> None:
        self._pool = pool
        super().__init__("evoke")

    def batch_lookup(self, keys: list[BlockKey], req_context: Any) -> list[bool]:
        stored = self._pool.has(keys)
        return [key in stored for key in keys]


class EvokeTier(SecondaryTierManager):
    """vLLM tells a tier only the model's name, so the connector in vllm_offloading.py supplies the rest of the key."""

    medium = Medium.STORAGE

    def __init__(self, offloading_spec: Any, parent_ctx: Any, url: str, **others: Any) -> None:
        super().__init__(offloading_spec, parent_ctx, **others)
        config = offloading_spec.config
        parallel = config.parallel
        ranks = (parallel.world_size, parallel.pcp_size, parallel.dcp_size, config.replicated_layout)
        self._layout = repr((config.groups, config.cache, config.canonical_layout, ranks, self.block_size_bytes))
        self._memory = parent_ctx.kv_view.cast("B")
        self._pool = RemotePool(url)
        self._lookups = _Lookups(self._pool)
        self._readers = ThreadPoolExecutor(4, "evoke-load")
        self._writers = ThreadPoolExecutor(2, "evoke-save")
        self._transfers: list[_Transfer] = []
        self._adapters: dict[str, bytes] = {}  # by request id; a request that is not here neither loads nor saves

    def set_spaces(self, spaces: Sequence[KeySpace], generation: bytes) -> None:
        """A chunk holds the KV of all workers, so its key covers each one's key space."""
        self._space = spaces[0]
        self._context = digest(self._layout.encode(), generation, *(space.prefix(b"") for space in spaces))

    def admit(self, request_id: str, adapter: str) -> None:
        self._adapters[request_id] = adapter.encode()

    def lookup(self, key: bytes, req_context: Any) -> Any:
        if req_context.req_id not in self._adapters:
            return LookupResult.MISS
        found = self._lookups.lookup(self._key(key, req_context), req_context)
        if found is None:
            return LookupResult.RETRY
        return LookupResult.HIT if found else LookupResult.MISS

    def submit_load(self, job_metadata: Any) -> None:
        self._submit(job_metadata)

    def submit_store(self, job_metadata: Any) -> None:
        self._submit(job_metadata)

    def get_finished_jobs(self) -> Iterable[Any]:
        finished = [transfer for transfer in self._transfers if transfer.moved.done()]
        for transfer in finished:
            self._transfers.remove(transfer)
        return [self._result(transfer) for transfer in finished]

    def drain_jobs(self) -> None:
        wait([transfer.moved for transfer in self._transfers])

    def on_schedule_end(self, context: Any) -> None:
        self._lookups.flush()

    def on_request_finished(self, req_context: Any) -> None:
        self._lookups.cleanup(req_context.req_id)
        self._adapters.pop(req_context.req_id, None)

    def shutdown(self) -> None:
        self._lookups.shutdown()
        self._readers.shutdown()
        self._writers.shutdown()
        self._pool.close()
        self._memory.release()

    def _key(self, chunk: bytes, req_context: Any) -> BlockKey:
        return self._space.prefix(digest(self._context, self._adapters[req_context.req_id], chunk))

    def _submit(self, job: Any) -> None:
        chunks = {}
        blocks: dict[BlockKey, Pieces] = {}
        if job.req_context.req_id in self._adapters and job.materialize():
            for chunk, row in zip(job.keys, job.chunk_ids.tolist(), strict=True):
                key = self._key(chunk, job.req_context)
                chunks[key] = chunk
                blocks[key] = [self._memory[row * self.block_size_bytes : (row + 1) * self.block_size_bytes]]
        if job.is_promotion:
            moved = self._readers.submit(self._pool.read_into, blocks)
        else:
            moved = self._writers.submit(self._pool.write_from, blocks)
        self._transfers.append(_Transfer(job, chunks, moved))

    def _result(self, transfer: _Transfer) -> Any:
        moved = transfer.moved.result()
        missing = transfer.chunks.keys() - moved
        self._lookups.mark_present(moved)
        self._lookups.mark_miss(missing)  # or vLLM would ask for them again at every step
        loaded = [transfer.chunks[key] for key in moved] if missing and transfer.job.is_promotion else None
        moved_bytes = len(moved) * self.block_size_bytes
        return JobResult(transfer.job.job_id, not missing, successful_keys=loaded, transfer_bytes=moved_bytes)
