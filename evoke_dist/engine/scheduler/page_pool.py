"""The hot tier's bookkeeping. It holds no tensors, and only the scheduler's thread changes it.

A page is one token's key and value in one layer and KV head. A slot is one page in every layer and head. Blocks of any
length therefore waste nothing, and a budget in tokens is an exact number of bytes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from evoke_client.api.requests import Identity
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.blocks.summary import Summary
from evoke_dist.telemetry import journal
from evoke_dist.telemetry.counters import Counters

Slots = NDArray[np.int32]
PageIds = NDArray[np.int32]  # [rows, tokens]


@dataclass(slots=True)
class HotBlock:
    span: Summary
    slots: Slots
    sealed: bool = False  # its pages equal the stored copy and will not change, so other sessions may share them


@dataclass(slots=True)
class _SharedBlock:
    slots: Slots
    accounts: int = 1


@dataclass(eq=False)
class Account:
    """One session's hot blocks. A block that is shared with other sessions counts in full against each budget."""

    blocks: dict[BlockKey, HotBlock] = field(default_factory=dict)  # in eviction order while the session is idle
    hot_tokens: int = 0
    peak_tokens: int = 0
    owner: Identity = ("", "")
    displaced: bool = False  # whether other sessions have evicted its blocks since its last request

    def charge(self, tokens: int) -> None:
        self.hot_tokens += tokens
        self.peak_tokens = max(self.peak_tokens, self.hot_tokens)


class PagePool:
    def __init__(self, capacity_tokens: int, counters: Counters | None = None, most_leases: int | None = None) -> None:
        self._most_leases = most_leases
        self.capacity_tokens = self.unreserved_tokens = capacity_tokens
        self.hot_tokens = self.leases = 0
        self._counters = counters or Counters()
        self._free = np.ones(capacity_tokens, bool)
        self._idle: dict[Account, None] = {}  # the least recently used first
        self._shared: dict[BlockKey, _SharedBlock] = {}

    def can_lease(self, tokens: int) -> bool:
        return tokens <= self.unreserved_tokens and self.leases != self._most_leases

    def lease(self, account: Account, budget_tokens: int) -> "Lease":
        """Reserves a whole budget, which `can_lease` must allow. A request then never runs out of pages."""
        self._trim(account, budget_tokens, "budget")
        self.unreserved_tokens -= budget_tokens
        self.leases += 1
        self._idle.pop(account, None)
        account.displaced = False
        return Lease(self, account, budget_tokens)

    def release(self, account: Account) -> None:
        """Evicts every block of an idle account."""
        self._trim(account, 0, "released")
        self._idle.pop(account, None)

    def evict(self, account: Account, keys: Iterable[BlockKey]) -> int:
        """Evicts these blocks of an idle account, for an operator. Returns how many of them held text."""
        evicted = sum(self._evict(account, key, "asked") for key in account.blocks.keys() & keys)
        if not account.blocks:
            self._idle.pop(account, None)
        return evicted

    def _allocate(self, account: Account, count: int) -> Slots:
        while (lacking := self.hot_tokens + count - self.capacity_tokens) > 0:
            oldest = next(iter(self._idle))  # one exists, because every lease stays within its reservation
            if self._trim(oldest, oldest.hot_tokens - lacking, "pool") and not oldest.displaced:
                oldest.displaced = True
                with journal.request_context("", *oldest.owner):
                    journal.log_event(
                        "evicted", "its blocks are leaving the hot tier, because other sessions need the room"
                    )
            if not oldest.blocks:
                del self._idle[oldest]
        # The lowest free slots come first, so that runs stay long and memory that is not needed is never touched.
        first = int(self._free.argmax())
        slots = (first + np.flatnonzero(self._free[first : self.hot_tokens + count])[:count]).astype(np.int32)
        self._free[slots] = False
        self.hot_tokens += count
        account.charge(count)
        return slots

    def _deallocate(self, account: Account, slots: Slots) -> None:
        self._free[slots] = True
        self.hot_tokens -= len(slots)
        account.hot_tokens -= len(slots)

    def _trim(self, account: Account, tokens: int, reason: str) -> int:
        evicted = 0
        while account.hot_tokens > tokens and account.blocks:
            evicted += self._evict(account, next(iter(account.blocks)), reason)
        return evicted

    def _evict(self, account: Account, key: BlockKey, reason: str | None) -> bool:
        """Returns whether the metrics count it. They do not count framing, or a block dropped without a reason."""
        block, shared = account.blocks.pop(key), self._shared.get(key)
        if shared and shared.slots is block.slots and shared.accounts > 1:
            shared.accounts -= 1
            account.hot_tokens -= len(block.slots)
        else:
            if shared and shared.slots is block.slots:
                del self._shared[key]
            self._deallocate(account, block.slots)
        if counts := bool(reason) and not block.span.framing:
            self._counters.add(f"evictions/{reason}")
        return counts


class Lease:
    """One request's right to use an account, up to a budget."""

    def __init__(self, pool: PagePool, account: Account, budget_tokens: int) -> None:
        self._pool, self.account, self.budget_tokens = pool, account, budget_tokens
        self.scratch: set[int] = set()  # allocated slots that belong to no block

    @property
    def room_tokens(self) -> int:
        return self.budget_tokens - self.account.hot_tokens

    def try_to_grow(self, budget_tokens: int) -> bool:
        more = budget_tokens - self.budget_tokens
        if more > self._pool.unreserved_tokens:
            return False
        self._pool.unreserved_tokens -= more
        self.budget_tokens = budget_tokens
        return True

    def allocate(self, count: int) -> Slots:
        if count > self.room_tokens:
            raise RuntimeError(f"{count} more tokens would exceed the budget of {self.budget_tokens}")
        slots = self._pool._allocate(self.account, count)
        self.scratch.update(slots.tolist())
        return slots

    def free(self, slots: Slots) -> None:
        self.scratch.difference_update(slots.tolist())
        self._pool._deallocate(self.account, slots)

    def keep(self, key: BlockKey, span: Summary, slots: Slots) -> Slots:
        """Turns filled slots into a block that outlives the lease. If the key is already hot, that copy is used."""
        if key in self.account.blocks:
            self.free(slots)
            self.account.blocks[key].span = span
        else:
            self.scratch.difference_update(slots.tolist())
            self.account.blocks[key] = HotBlock(span, slots)
        return self.account.blocks[key].slots

    def seal(self, key: BlockKey) -> None:
        """Promises that the block's pages will not change again, so that other sessions can share them."""
        self.account.blocks[key].sealed = True
        self._pool._shared.setdefault(key, _SharedBlock(self.account.blocks[key].slots))

    def share(self, key: BlockKey, span: Summary) -> bool:
        """Uses another session's pages for this block. Returns False if no session has it hot."""
        if (shared := self._pool._shared.get(key)) is None or len(span) > self.room_tokens:
            return False
        shared.accounts += 1
        self.account.blocks[key] = HotBlock(span, shared.slots, sealed=True)
        self.account.charge(len(span))
        return True

    def evict(self, key: BlockKey) -> None:
        self._pool._evict(self.account, key, "budget")

    def keep_only(self, order: Iterable[BlockKey]) -> None:
        """Drops all other blocks. If other sessions need room later, these are evicted in the given order."""
        kept = {key: self.account.blocks[key] for key in order}
        for key in self.account.blocks.keys() - kept.keys():
            self._pool._evict(self.account, key, None)
        self.account.blocks = kept

    def close(self) -> None:
        """Frees the scratch slots and the reservation. The account's blocks stay hot until their room is needed."""
        self.free(np.array(list(self.scratch), np.int32))
        self._pool.unreserved_tokens += self.budget_tokens
        self._pool.leases -= 1
        if self.account.blocks:
            self._pool._idle[self.account] = None
