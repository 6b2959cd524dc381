"""Keeps states of the recurrent layers in the store. A state is much larger than a block, so it is stored in pieces."""

from collections.abc import Sequence

import torch

from evoke_client.api.results import Tier
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.scheduler.needs import Lane, Offload
from evoke_dist.model.cache_layout import STATE_DTYPE
from evoke_dist.model.decoder import BaseDecoder, State

_PIECE_BYTES = 2 << 20


class SavedStates:
    """A state is named by its trail, which covers all that led to it."""

    def __init__(self, kv: KVManager, decoder: BaseDecoder) -> None:
        self._kv = kv
        self._decoder = decoder
        self._starts = range(0, decoder.cache.state_bytes, _PIECE_BYTES)

    async def save(self, trail: bytes, state: State) -> None:
        numbers = await Offload(Lane.CPU, lambda: self._decoder.pack_state(state).cpu())
        payload = numbers.view(torch.uint8).numpy()
        for start in self._starts:
            key = self._key(trail, start)
            self._kv.saved.append(key)
            await self._kv.store.put(key, payload[start : start + _PIECE_BYTES].tobytes())

    async def latest(self, trails: Sequence[bytes]) -> tuple[int, State] | None:
        """The last of these states that the store has whole, and its index."""
        firsts = [self._key(trail, 0) for trail in trails]
        stored = await self._kv.store.has(firsts) if firsts else set()
        for index in reversed(range(len(trails))):
            if firsts[index] in stored and (state := await self._load(trails[index])):
                return index, state
        return None

    async def _load(self, trail: bytes) -> State | None:
        starts = {self._key(trail, start): start for start in self._starts}
        numbers, arrived = torch.empty(self._decoder.cache.state_numbers, dtype=STATE_DTYPE), set[BlockKey]()
        payload = numbers.view(torch.uint8).numpy().data

        def deliver(key: BlockKey, _: Tier, piece: memoryview) -> None:
            payload[starts[key] : starts[key] + _PIECE_BYTES] = piece
            arrived.add(key)

        self._kv.reused += starts
        await self._kv.store.get(list(starts), deliver)
        if len(arrived) < len(starts):
            return None
        return await Offload(Lane.CPU, lambda: self._decoder.unpack_state(numbers.to(self._decoder.kernels.device)))

    def _key(self, trail: bytes, start: int) -> BlockKey:
        return self._kv.space.derived("state", trail, start.to_bytes(8, "little"))
