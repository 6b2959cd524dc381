"""A reply with a high limit leases its whole budget only once it needs it."""

import pytest

from evoke_dist.engine import session_handler
from evoke_dist.engine.scheduler.page_pool import PagePool

BUDGET = 600


@pytest.fixture
def leases(monkeypatch):
    """How many there were, each time that one was given."""
    counts = []
    lease = PagePool.lease
    monkeypatch.setattr(PagePool, "lease", lambda pool, *given: counts.append(pool.leases + 1) or lease(pool, *given))
    return counts


def test_more_of_them_run_at_once_than_their_budgets_fit_and_each_is_as_it_is_alone(start, monkeypatch, leases):
    rig = start()
    alone = rig.session(budget=BUDGET).ask("Go on.", 700, ignore_eos=True).text
    rig = start(hot_bytes=2 * BUDGET * rig.info().kv_bytes_per_token)
    monkeypatch.setattr(session_handler, "_USUAL_REPLY_TOKENS", 150)
    sessions = [rig.session(f"s{number}", budget=BUDGET) for number in range(5)]
    handles = [session.start_asking("Go on.", 700, ignore_eos=True) for session in sessions]
    assert [handle.result().text for handle in handles] == [alone] * 5
    assert max(leases) > 2
    assert rig.engine.pool.unreserved_tokens == rig.engine.pool.capacity_tokens
