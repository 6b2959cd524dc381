"""The hot tier's bookkeeping. It holds no tensors.

A page is one token's key and value in one layer and KV head, and a slot is one page in each of them. Blocks of any
length therefore waste nothing, and a budget in tokens is exactly a number of bytes.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from evoke_dist.api.requests import Identity
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.blocks.summary import Summary
from evoke_dist.errors import UnavailableError
from evoke_dist.telemetry import journal
from evoke_dist.telemetry.counters import Tally

Slots = NDArray[np.int32]


@dataclass(slots=True)
class HotBlock:
    span: Summary
    slots: Slots
    settled: bool = False  # its pages are just what the store would give back, so other sessions may use them


@dataclass(slots=True)
class _Shared:
    slots: Slots
    accounts: int = 1


@dataclass(eq=False)
class Account:
    """One session's share of the pool. A block that it shares with others counts in full against its budget."""

    blocks: dict[BlockKey, HotBlock] = field(default_factory=dict)  # while idle, the first is the first to go
    hot_tokens: int = 0
    peak_tokens: int = 0
    owner: Identity = ("", "")
    displaced: bool = False  # by other sessions, since its last request


class PagePool:
    def __init__(self, capacity_tokens: int, tally: Tally | None = None) -> None:
        self.capacity_tokens = capacity_tokens
        self.hot_tokens = 0
        self.tally = tally or Tally()
        self._free = np.ones(capacity_tokens, bool)
        self._changed = threading.Condition()
        self._reserved: dict[Account, int] = {}
        self._idle: OrderedDict[Account, None] = OrderedDict()  # the least recently leased first
        self._shared: dict[BlockKey, _Shared] = {}
        self._queue: deque[object] = deque()

    @property
    def leases(self) -> int:
        return len(self._reserved)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @contextmanager
    def lease(self, account: Account, budget_tokens: int, timeout_seconds: float) -> Iterator["Lease"]:
        """Reserves a whole budget, first come first served, so that a request never runs short once it has begun."""
        ticket = object()

        def admitted() -> bool:
            return self._queue[0] is ticket and sum(self._reserved.values()) + budget_tokens <= self.capacity_tokens

        with self._changed:
            self._queue.append(ticket)
            try:
                if not self._changed.wait_for(admitted, timeout_seconds):
                    raise UnavailableError(
                        f"the hot tier had no room for {budget_tokens} tokens in {timeout_seconds:g} s"
                    )
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()
            self._trim(account, budget_tokens, "budget")
            self._reserved[account] = budget_tokens
            self._idle.pop(account, None)
            account.displaced = False
        lease = Lease(self, account, budget_tokens)
        try:
            yield lease
        finally:
            with self._changed:
                lease.free(np.array(list(lease.scratch), np.int32))
                del self._reserved[account]
                if account.blocks:
                    self._idle[account] = None
                self._changed.notify_all()

    def release(self, account: Account) -> None:
        """Evicts all of an idle account."""
        with self._changed:
            self._trim(account, 0, "released")
            self._idle.pop(account, None)

    def evict(self, account: Account, keys: Iterable[BlockKey]) -> int:
        """On an operator's word, from an idle account. Returns the number of blocks of text."""
        with self._changed:
            evicted = sum(self._evict(account, key, "asked") for key in account.blocks.keys() & keys)
            if not account.blocks:
                self._idle.pop(account, None)
            return evicted

    def _take(self, account: Account, count: int) -> Slots:
        with self._changed:
            while (lacking := self.hot_tokens + count - self.capacity_tokens) > 0:
                oldest = next(iter(self._idle))  # there is one, since every lease stays within its reservation
                if self._trim(oldest, oldest.hot_tokens - lacking, "pool") and not oldest.displaced:
                    oldest.displaced = True
                    with journal.about("", *oldest.owner):
                        journal.tell("evicted", "its blocks are leaving the hot tier, which other sessions need")
                if not oldest.blocks:
                    del self._idle[oldest]
            # The lowest slots first: runs stay long, and memory that was never needed is never touched.
            slots = np.flatnonzero(self._free[: self.hot_tokens + count])[:count].astype(np.int32)
            self._free[slots] = False
            self.hot_tokens += count
            account.hot_tokens += count
            account.peak_tokens = max(account.peak_tokens, account.hot_tokens)
            return slots

    def _give(self, account: Account, slots: Slots) -> None:
        with self._changed:
            self._free[slots] = True
            self.hot_tokens -= len(slots)
            account.hot_tokens -= len(slots)

    def _trim(self, account: Account, tokens: int, reason: str) -> int:
        evicted = 0
        while account.hot_tokens > tokens and account.blocks:
            evicted += self._evict(account, next(iter(account.blocks)), reason)
        return evicted

    def _evict(self, account: Account, key: BlockKey, reason: str | None) -> bool:
        """Whether it counts as an eviction: framing does not, nor what nobody would use again."""
        with self._changed:
            block, shared = account.blocks.pop(key), self._shared.get(key)
            if shared and shared.slots is block.slots and shared.accounts > 1:
                shared.accounts -= 1
                account.hot_tokens -= len(block.slots)
            else:
                if shared and shared.slots is block.slots:
                    del self._shared[key]
                self._give(account, block.slots)
        if counts := bool(reason) and not block.span.framing:
            self.tally.add(f"evictions/{reason}")
        return counts


class Lease:
    """One request's hold on an account. Slots that it has not made into blocks are freed when it ends."""

    def __init__(self, pool: PagePool, account: Account, budget_tokens: int) -> None:
        self._pool = pool
        self.account = account
        self.budget_tokens = budget_tokens
        self.scratch: set[int] = set()

    @property
    def room_tokens(self) -> int:
        return self.budget_tokens - self.account.hot_tokens

    def allocate(self, count: int) -> Slots:
        if count > self.room_tokens:
            raise RuntimeError(f"{count} more tokens would pass the budget of {self.budget_tokens}")
        slots = self._pool._take(self.account, count)
        self.scratch.update(slots.tolist())
        return slots

    def free(self, slots: Slots) -> None:
        self.scratch.difference_update(slots.tolist())
        self._pool._give(self.account, slots)

    def keep(self, key: BlockKey, span: Summary, slots: Slots) -> Slots:
        """Makes filled slots a block that outlives the lease. If the key is hot already, that copy serves."""
        if key in self.account.blocks:
            self.free(slots)
            self.account.blocks[key].span = span
        else:
            self.scratch.difference_update(slots.tolist())
            self.account.blocks[key] = HotBlock(span, slots)
        return self.account.blocks[key].slots

    def settle(self, key: BlockKey) -> None:
        """The block's pages will not change again."""
        with self._pool._changed:
            self.account.blocks[key].settled = True
            self._pool._shared.setdefault(key, _Shared(self.account.blocks[key].slots))

    def borrow(self, key: BlockKey, span: Summary) -> bool:
        """Shares the pages of another session that has the block hot, if there is one."""
        account = self.account
        with self._pool._changed:
            if (shared := self._pool._shared.get(key)) is None or len(span) > self.room_tokens:
                return False
            shared.accounts += 1
            account.blocks[key] = HotBlock(span, shared.slots, settled=True)
            account.hot_tokens += len(span)
            account.peak_tokens = max(account.peak_tokens, account.hot_tokens)
            return True

    def evict(self, key: BlockKey) -> None:
        self._pool._evict(self.account, key, "budget")

    def leave(self, order: Iterable[BlockKey]) -> None:
        """Keeps only these blocks. If other sessions need the room, they go in this order."""
        kept = {key: self.account.blocks[key] for key in order}
        for key in self.account.blocks.keys() - kept.keys():
            self._pool._evict(self.account, key, None)
        self.account.blocks = kept
