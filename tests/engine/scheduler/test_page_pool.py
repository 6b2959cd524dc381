from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoke_dist.blocks.summary import Summary
from evoke_dist.engine.scheduler.page_pool import Account, PagePool


@given(st.lists(st.tuples(st.integers(0, 3), st.lists(st.tuples(st.integers(1, 30), st.booleans()), max_size=6))))
def test_slots_are_never_shared_or_leaked(requests):
    pool, accounts, keys = PagePool(100), [Account() for _ in range(4)], iter(range(10_000))
    for index, allocations in requests:
        with closing(pool.lease(accounts[index], 60)) as lease:
            for count, kept in allocations:
                if count <= lease.room_tokens:
                    slots = lease.allocate(count)
                    assert len(slots) == count
                    if kept:
                        lease.keep(next(keys), Summary(1, slots), slots)
        held = np.concatenate([[], *(block.slots for account in accounts for block in account.blocks.values())])
        assert len(set(held)) == len(held) == pool.hot_tokens == sum(account.hot_tokens for account in accounts)
        assert max(account.peak_tokens for account in accounts) <= 60
        assert pool.leases == 0


def test_the_budget_cannot_be_passed():
    with closing(PagePool(100).lease(Account(), 10)) as lease, pytest.raises(RuntimeError, match="budget"):
        lease.allocate(11)


def test_a_shared_block_takes_its_slots_once_and_outlives_its_first_holder():
    pool, first, second, span = PagePool(100), Account(), Account(), Summary(1, np.zeros(40, np.int32))
    with closing(pool.lease(first, 50)) as lease, closing(pool.lease(second, 50)) as other:
        slots = lease.keep(b"key", span, lease.allocate(40))
        assert not other.share(b"key", span)
        lease.seal(b"key")
        assert other.share(b"key", span)
    assert (pool.hot_tokens, first.hot_tokens, second.hot_tokens) == (40, 40, 40)
    pool.release(first)
    assert not pool._free[slots].any()
    with closing(pool.lease(first, 100)) as lease:
        lease.allocate(100)
    assert (pool.hot_tokens, second.hot_tokens, pool._shared) == (0, 0, {})
