"""Copies pages between one of SGLang's host pools and the store pool."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span

from evoke_client.errors import InputError
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.integrations.remote_pool import Pieces, RemotePool

_FORMAT = ("layout", "storage_format_tag", "dtype", "temporal_dtype", "size_per_token", "start_layer", "end_layer")


class HostPages:
    """A page is copied in place if the pool gives its addresses, and otherwise through a flat tensor."""

    def __init__(self, host_pool: Any, stores: RemotePool) -> None:
        self._pool = host_pool
        self._stores = stores
        self._page_slots: int = l3_page_span(host_pool)
        try:
            self._in_place = host_pool.get_page_buffer_meta(torch.arange(self._page_slots)) is not None
        except (NotImplementedError, ValueError):  # SGLang has no other way to say so
            self._in_place = False

    @property
    def layout(self) -> list[object]:
        """Everything about the pool that decides what a page's bytes mean."""
        attributes = [getattr(self._pool, name, None) for name in _FORMAT]
        return [type(self._pool).__name__, self._page_slots, self._in_place, *attributes]

    def read(self, keys: Sequence[BlockKey], slots: torch.Tensor) -> list[bool]:
        """Returns whether each page was filled. The others are not touched."""
        starts = self._starts(keys, slots)
        if self._in_place:
            filled = self._stores.read_into(dict(zip(keys, self._pieces(slots), strict=True)))
        else:
            pages = {key: self._pool.get_dummy_flat_data_page() for key in keys}
            filled = self._stores.read_into({key: [bytes_of(page)] for key, page in pages.items()})
            for key, start in zip(keys, starts, strict=True):
                if key in filled:
                    self._pool.set_from_flat_data_page(start, pages[key])
        return [key in filled for key in keys]

    def write(self, keys: Sequence[BlockKey], slots: torch.Tensor) -> list[bool]:
        """Returns whether the stores have each page."""
        starts = self._starts(keys, slots)
        if self._in_place:
            pages = self._pieces(slots)
        else:
            pages = [[bytes_of(self._pool.get_data_page(start).contiguous())] for start in starts]
        stored = self._stores.write_from(dict(zip(keys, pages, strict=True)))
        return [key in stored for key in keys]

    def _starts(self, keys: Sequence[BlockKey], slots: torch.Tensor) -> list[int]:
        if len(slots) != len(keys) * self._page_slots:
            raise InputError(f"SGLang gave {len(slots)} host slots for {len(keys)} pages of {self._page_slots}")
        return slots[:: self._page_slots].tolist()

    def _pieces(self, slots: torch.Tensor) -> list[Pieces]:
        """SGLang lists the same number of buffers for each page. A buffer may itself be a list of runs of bytes."""
        addresses, sizes = self._pool.get_page_buffer_meta(slots)
        runs = [_memory(*run) for run in zip(_flat(addresses), _flat(sizes), strict=True)]
        pages = len(slots) // self._page_slots
        return [runs[page * len(runs) // pages : (page + 1) * len(runs) // pages] for page in range(pages)]


def bytes_of(page: torch.Tensor) -> memoryview:
    """Shares the memory of a contiguous tensor."""
    return page.view(-1).view(torch.uint8).numpy().data


def _memory(address: int, size_bytes: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size_bytes).from_address(address)).cast("B")


def _flat(buffers: Sequence[int | Sequence[int]]) -> list[int]:
    return [number for buffer in buffers for number in (buffer if isinstance(buffer, Sequence) else [buffer])]
