import pytest

from evoke_client.api import calls, limits
from evoke_client.errors import BusyError, QuotaError, TooLargeError
from evoke_dist.api import internal
from tests import tiny


@pytest.mark.parametrize("refusal", [TooLargeError, QuotaError])
def test_a_session_at_its_limit_or_quota_refuses_more_and_loses_nothing(start, monkeypatch, refusal):
    if refusal is TooLargeError:
        monkeypatch.setattr(limits, "SESSION_TOKENS", 1000)
    rig = start(quotas_bytes={"default": 1_100_000} if refusal is QuotaError else {})
    session = rig.session(budget=300)
    session.add(tiny.text(800), "first")
    before, prefilled = session.info().context_tokens, rig.info().prefilled_tokens
    with pytest.raises(refusal):
        session.add(tiny.text(800, 1))
    assert rig.info().prefilled_tokens == prefilled
    with pytest.raises(refusal):
        session.ask("Go on.", 400)
    session.release()
    assert (session.info().context_tokens, session.ask("Well?", 400, remember=False).stats.generated_tokens) == (
        before,
        400,
    )
    session.add(tiny.text(700, 1), "first")
    session.remove("first")
    session.add(tiny.text(600, 2))


def test_a_tenants_stored_bytes_outlast_a_restart_and_go_with_its_sessions(start):
    rig = start()
    rig.session(tenant="a").add(tiny.text(500))
    stored = rig.pool.stored_bytes("a")
    assert (stored / rig.session(tenant="a").info().context_tokens, rig.pool.stored_bytes("b")) == (
        pytest.approx(1050, abs=25),
        0,
    )
    rig = start()
    assert rig.pool.stored_bytes("a") == stored
    rig.session(tenant="a").call(calls.Delete)
    assert rig.pool.stored_bytes("a") == 0


def test_an_engines_full_queue_refuses_at_once(rig, monkeypatch):
    session = rig.session(budget=300)
    monkeypatch.setattr(limits, "QUEUED_REQUESTS", 2)
    running = [session.start_asking("Go on.", 10**6) for _ in range(2)]
    with pytest.raises(BusyError, match="limit"):
        session.info()
    for handle in running:
        handle.close()
    assert session.info().turns == 0


@pytest.mark.parametrize("policy", ["evoke", "streaming", "h2o"])
def test_a_source_that_is_pinned_later_is_hot_from_then_on_and_after_a_restart(start, policy):
    session = start().session(budget=500, policy=policy)
    session.add("The ferry leaves at noon.", "ferry")
    session.add(tiny.text(1500))
    session.call(internal.Pin, "ferry", True)
    (session := start().session()).ask("Why?")
    assert session.inner.transcript.named["ferry"].blocks[0].key in session.inner.account.blocks
    session.call(internal.Pin, "ferry", False)
    assert session.ask("Why?").stats.peak_hot_tokens <= 500 and not session.inner.transcript.pinned
