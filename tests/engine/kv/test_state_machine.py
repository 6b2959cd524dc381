"""The page pool, its leases and a store's tiers, driven together in any order."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from evoke_dist.blocks.format import pack, unpack
from evoke_dist.blocks.summary import Summary
from evoke_dist.engine.scheduler.page_pool import Account, PagePool
from evoke_dist.store.tiers.cache import TieredCache
from evoke_dist.store.tiers.cold import ColdTier
from evoke_dist.store.tiers.warm import WarmTier

CAPACITY, WARM_BYTES, COLD_BYTES, TOKEN_BYTES = 100, 20_000, 40_000, 300
BLOCKS, PICK = st.integers(1, 12), st.integers(0, 11)


def key(number):
    return bytes([number]) * 32


def span(number):
    return Summary(number, np.zeros(2 * number, np.int32))


def payload(number):
    return bytes([number]) * len(span(number)) * TOKEN_BYTES


class Tiering(RuleBasedStateMachine):
    """`pages` stands for the hot tensor: each slot holds the number of the block that was last written to it."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.pool, self.pages = PagePool(CAPACITY), np.zeros(CAPACITY, int)
        self.accounts, self.leases = [Account() for _ in range(4)], []
        self.tiers = TieredCache(WarmTier(WARM_BYTES), ColdTier(self.folder, COLD_BYTES))

    def teardown(self):
        while self.leases:
            self.end(0)
        for account in self.accounts:
            self.pool.release(account)
        self.tiers.close()
        shutil.rmtree(self.folder)
        assert (self.pool.hot_tokens, self.pool.leases, self.pool._shared, self.pool._free.all()) == (0, 0, {}, True)

    def picked(self, pick):
        return self.leases[pick % len(self.leases)]

    @rule(number=st.integers(0, 3), budget=st.integers(24, 70))
    def begin(self, number, budget):
        if all(lease.account is not self.accounts[number] for lease in self.leases):
            assert self.pool.unreserved_tokens == CAPACITY - sum(lease.budget_tokens for lease in self.leases)
            if budget <= self.pool.unreserved_tokens:
                self.leases.append(self.pool.lease(self.accounts[number], budget))

    @precondition(lambda self: self.leases)
    @rule(pick=PICK)
    def end(self, pick):
        self.leases.pop(pick % len(self.leases)).close()

    @precondition(lambda self: self.leases)
    @rule(pick=PICK, number=BLOCKS, interrupted=st.booleans())
    def need(self, pick, number, interrupted):
        """Shares the block, restores it or computes it, as a request does."""
        lease, tokens = self.picked(pick), len(span(number))
        while lease.room_tokens < tokens and lease.account.blocks:
            lease.evict(next(iter(lease.account.blocks)))
        if key(number) in lease.account.blocks or lease.room_tokens < tokens or lease.share(key(number), span(number)):
            return
        self.pages[slots := lease.allocate(tokens)] = 0
        if not interrupted:
            stored = self.tiers.read(key(number), lambda _, block: bytes(unpack(key(number), block)))
            assert stored in (None, payload(number))
            if stored is None:
                self.tiers.put(pack(key(number), payload(number)))
                assert self.tiers.stat([key(number)])[0]
            self.pages[slots] = number
            lease.keep(key(number), span(number), slots)
            lease.seal(key(number))

    @rule(number=st.integers(0, 3), block=st.none() | BLOCKS)
    def evict_from_an_idle_session(self, number, block):
        if all(lease.account is not self.accounts[number] for lease in self.leases):
            self.pool.evict(self.accounts[number], [key(block)]) if block else self.pool.release(self.accounts[number])

    @rule(number=BLOCKS, step=st.sampled_from(["cool", "remove", "locate", "stat"]))
    def tend(self, number, step):
        getattr(self.tiers, step)([key(number)])

    @rule()
    def restart_the_store(self):
        self.tiers.close()
        kept = set(self.tiers.cold.unused_for(-1))
        self.tiers = TieredCache(WarmTier(WARM_BYTES), ColdTier(self.folder, COLD_BYTES))
        assert self.tiers.verify(remove_damaged=False) == (len(kept), [])

    @invariant()
    def every_hot_block_has_its_own_pages(self):
        for account in self.accounts:
            assert all((self.pages[block.slots] == each[0]).all() for each, block in account.blocks.items())

    @invariant()
    def the_pages_add_up_and_every_limit_holds(self):
        scratch = {lease.account: lease.scratch for lease in self.leases}
        held = [[*scratch.get(a, ()), *(s for block in a.blocks.values() for s in block.slots)] for a in self.accounts]
        assert [len(set(slots)) for slots in held] == [account.hot_tokens for account in self.accounts]
        assert set().union(*held) == set(np.flatnonzero(~self.pool._free))
        assert self.pool.hot_tokens == len(set().union(*held)) and self.pool.leases == len(self.leases)
        assert all(lease.room_tokens >= 0 for lease in self.leases)
        assert self.tiers.warm.used_bytes <= WARM_BYTES and self.tiers.cold.used_bytes <= COLD_BYTES


TestTiering = Tiering.TestCase
TestTiering.settings = settings(max_examples=40, stateful_step_count=80)
