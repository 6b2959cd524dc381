"""Runs in SGLang's environment: its real cache controller and host pools, with this file in place of its scheduler."""

# ruff: noqa: E402

import functools
import hashlib
import json
import sys
import threading
from array import array
from unittest import mock

import torch
import transformers

# SGLang imports torchvision for images, but its wheels need a CUDA build of torch.
transformers.utils.is_torchvision_available()  # so that transformers remembers that it is absent
for module in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):
    sys.modules[f"torchvision{module}"] = mock.MagicMock()

from sglang.srt import runtime_context
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str

from tests.engine_calls import answer_calls

SLOTS = 4096
TRAILING_PAGES = {"swa": 2, "mamba": 1}


def kv_pools(kind, dtype, page_size, layout):
    common = {"layer_num": 3, "device": "cpu", "enable_memory_saver": False}
    geometry = {"device_capacity_tokens": SLOTS, "start_layer": 0, "end_layer": 3}
    if kind == "mla":
        device = MLATokenToKVPool(SLOTS, page_size, dtype, kv_lora_rank=32, qk_rope_head_dim=8, **common)
        host = functools.partial(MLATokenToKVPoolHost, target_layer_num=3)
    else:
        device = MHATokenToKVPool(SLOTS, page_size, dtype, head_num=2, head_dim=16, enable_alt_stream=False, **common)
        host = MHATokenToKVPoolHost
    buffers = device.get_device_pool_infos()[0].buffer_info
    return device, host(buffers, 2, 0, page_size, layout, pin_memory=False, **geometry)


def mamba_pool(has_side_state):
    """With a side state, the pool does not give its pages' addresses."""
    states = MambaStateBufferInfo(
        temporal=torch.zeros(2, 16, 4, 8, 8),
        conv=(torch.zeros(2, 16, 24, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(16, 5),) if has_side_state else (),
    )
    return MambaPoolHost(states, 2, 0, device_capacity=16, pin_memory=False, layout="page_first")


def checksums(pool, slots):
    pages = (pool.get_data_page(start).view(torch.uint8) for start in slots[:: pool.page_size].tolist())
    return [hashlib.sha256(page.numpy()).hexdigest() for page in pages]


def random_pages(pool, count):
    slots = pool.alloc(count * pool.page_size)
    for start in slots[:: pool.page_size].tolist():
        page = pool.get_dummy_flat_data_page()
        page.view(torch.uint8).random_(0, 100)
        pool.set_from_flat_data_page(start, page)
    return slots


class Server:
    def __init__(self, extra, kind="mha", sides=(), dtype="bfloat16", page_size=16, layout="page_first", **others):
        """`others` has the rank, whether Mamba has a side state, and SGLang's own arguments."""
        rank = others.pop("rank", 0)
        has_side_state = others.pop("side_state", False)
        self.arguments = runtime_context.get_context().override_server_args(**others)
        self.arguments.install()
        runtime_context.get_parallel().override_permanently(tp_rank=rank, pp_rank=0, attn_dcp_rank=0)
        dtype = getattr(torch, dtype)
        device, host = kv_pools(kind, dtype, page_size, layout)
        self.pools = {"kv": host}
        if "swa" in sides:
            self.pools["swa"] = kv_pools("mha", dtype, page_size, layout)[1]
        if "mamba" in sides:
            self.pools["mamba"] = mamba_pool(has_side_state)
        entries = [PoolEntry(name, pool, device, int, name == PoolName.KV) for name, pool in self.pools.items()]
        self.controller = HybridCacheController(
            PagedTokenToKVPoolAllocator(SLOTS, page_size, dtype, "cpu", device, need_sort=False),
            HostPoolGroup(entries),
            page_size,
            tp_group=None,
            load_cache_event=threading.Event(),
            storage_backend="dynamic",
            model_name="one name",
            storage_backend_extra_config=HybridCacheController.parse_storage_backend_extra_config(json.dumps(extra))[0],
        )
        self.sides = sides
        self.page_size = page_size

    def save(self, pages, salt=None):
        """Stores random pages for a prompt, and the windows and states at its end. Returns their checksums."""
        key = self.prompt(pages, salt)
        hashes = get_storage_hash_str(key, page_size=self.page_size)
        slots = {name: random_pages(pool, TRAILING_PAGES.get(name, pages)) for name, pool in self.pools.items()}
        sides = [PoolTransfer(name, slots[name], keys=hashes[-TRAILING_PAGES[name] :]) for name in self.sides]
        self.controller.write_storage(slots["kv"], key, hashes, extra_pools=sides)
        operation = self.controller.ack_backup_queue.get()
        saved = {name: checksums(pool, slots[name]) for name, pool in self.pools.items()}
        return saved | {"kv": saved["kv"][: operation.completed_tokens // self.page_size]}

    def find(self, pages, salt=None):
        """Returns how many of a prompt's pages can be restored."""
        sides = [
            PoolTransfer(name, keys=[""] * TRAILING_PAGES[name], hit_policy=PoolHitPolicy.TRAILING_PAGES)
            for name in self.sides
        ]
        self.controller.prefetch(CacheRequestHandle("id", 0), self.prompt(pages, salt), extra_pools=sides)
        self.found = self.controller.prefetch_hit_queue.get()
        return self.found.storage_hit_count // self.page_size

    def load(self):
        """Loads what was found last. Returns the checksums of the pages that the controller reports as filled."""
        operation = self.found
        operation.host_indices = random_pages(self.pools["kv"], len(operation.hash_value))
        slots = {"kv": operation.host_indices}
        for side in operation.pool_transfers:
            side.host_indices = slots[side.name] = random_pages(self.pools[side.name], len(side.keys))
        self.controller.prefetch_buffer.put(operation)
        filled = dict.fromkeys(self.pools, 0)
        while not (ack := self.controller.ack_prefetch_queue.get()).completed_req:
            filled |= {name: count for name, count in (ack.pool_hits or {}).items() if name != "kv"}
            if ack.completed_tokens is not None:
                filled["kv"] = ack.completed_tokens // self.page_size
        return {name: checksums(pool, slots[name])[: filled[name]] for name, pool in self.pools.items()}

    def clear(self):
        return self.controller.clear_storage_backend()

    def override(self, **fields):
        """This is how SGLang records an update of its weights."""
        runtime_context.get_context().override("update", **fields)

    def stop(self):
        self.controller.detach_storage_backend()
        self.arguments.restore()

    def prompt(self, pages, salt):
        return RadixKey(array("q", range(pages * self.page_size)), cache_salt=salt)


answer_calls(Server)
