"""Every policy with every codec."""

import numpy as np
import pytest
import torch

from evoke_client.api.requests import CODECS
from evoke_client.errors import BudgetError, InputError
from evoke_dist.blocks.format import HEADER_BYTES
from evoke_dist.policies import POLICIES
from tests import tiny

FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"
BUDGET = 512
BOUNDED = [name for name, policy in POLICIES.items() if policy.bounded]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("policy", POLICIES)
def test_the_budget_holds_memory_is_freed_and_the_right_things_are_kept(start, steps, sampled, policy, codec):
    rig = start(dtype="bfloat16")
    session = rig.session(budget=BUDGET, policy=policy, codec=codec, system="You are a librarian.")
    session.add("Never forget this.", pinned=True)
    session.add(tiny.with_fact(1400, FACT), "notes")
    session.ask("Go on.", max_tokens=70)
    sampled.clear()
    reply = session.ask(QUESTION, max_tokens=1, remember=False)

    pool, inner, last = rig.engine.pool, session.inner, steps[-1][-1]
    limit = 2048 if policy == "full" else BUDGET
    assert reply.stats.context_tokens > 2.5 * BUDGET
    assert pool.hot_tokens <= reply.stats.peak_hot_tokens <= limit
    assert pool._free[limit:].all() and (~pool._free).sum() == pool.hot_tokens
    attended = {b.span for b in inner.account.blocks.values() if set(b.slots.tolist()) <= set(last.slots.tolist())}
    assert {span for message in inner.transcript.protected() for span in message.spans} <= attended
    assert any("4711" in span.text for span in attended) == (policy in ("evoke", "full"))
    assert (last.compacted is not None) == (policy in ("h2o", "epicache"))
    if last.compacted:
        pages = [page for table in last.compacted.tables for page in table.flat]
        assert len(set(pages)) == len(pages) == (last.compacted.end - last.compacted.start) * 2 * 2
    else:
        assert inner.transcript.latest(100)[-1] in attended
    assert (reply.stats.context_share == 1) == (policy == "full")
    session.release()
    assert pool.hot_tokens == 0 and pool._free.all()

    again = start(dtype="bfloat16").session().ask(QUESTION, max_tokens=1, remember=False)
    assert again.stats.recomputed_tokens == 0 < again.stats.restored_tokens
    assert torch.equal(*sampled)


def test_a_quantized_block_that_is_saved_twice_restores_as_it_was_hot(start, monkeypatch):
    rig, saves = start(dtype="bfloat16"), []
    offer = rig.engine.store.offer
    monkeypatch.setattr(rig.engine.store, "offer", lambda key, block: saves.append((key, block)) or offer(key, block))
    (session := rig.session(budget=BUDGET, codec="int4")).add(tiny.text(1400))
    pages, restored = rig.engine.pages, {}
    lengths = {span.key: len(span) for span in session.inner.transcript.spans.values()}
    saves = [(key, block) for key, block in saves if key in lengths]
    for key, block in saves:
        payload, table = memoryview(block)[HEADER_BYTES:], pages.of(np.arange(lengths[key], dtype=np.int32))
        pages.copy_in(table, payload, 0 if len(payload) == pages.payload_bytes(table, 0) else 4)
        restored.setdefault(key, set()).add(bytes(pages.copy_out(table)))
    assert len(saves) > len(restored) == sum(map(len, restored.values()))


@pytest.mark.parametrize("policy", BOUNDED)
@pytest.mark.parametrize(("template", "budget"), [(tiny.CHATML, 150), (tiny.NO_PREAMBLE, 260)], ids=["least", "bare"])
def test_the_budget_holds_through_long_messages_and_long_replies(start, tmp_path, policy, template, budget):
    rig = start(tiny.checkpoint(tmp_path / "model", template=template))
    session = rig.session(budget=budget, policy=policy)
    assert session.ask("Go on.", max_tokens=3 * budget).stats.generated_tokens == 3 * budget
    assert session.ask(tiny.text(10 * budget), max_tokens=budget).stats.generated_tokens == budget
    session.add(tiny.text(3 * budget, start=1))
    session.add("A turn.", role="assistant")
    for tokens in (budget // 4, budget // 2, budget - 40, budget):
        reply = session.ask(tiny.text(tokens, start=2), max_tokens=90, remember=tokens != budget - 40)
    assert reply.stats.context_tokens > 16 * budget
    assert budget // 2 < reply.stats.peak_hot_tokens <= budget
    assert rig.engine.pool._free[budget:].all()


@pytest.mark.parametrize("policy", ["window", "streaming"])
def test_only_window_gives_up_the_sinks(rig, steps, policy):
    session = rig.session(budget=300, policy=policy)
    session.add(tiny.text(1000))
    session.ask(QUESTION, max_tokens=1, remember=False)
    sink = session.inner.account.blocks.get(session.inner.transcript.system.spans[0].key)
    assert bool(sink and sink.slots[0] == steps[-1][-1].slots[0]) == (policy == "streaming")


def test_full_ends_at_the_window_and_the_session_can_go_on_under_another_policy(rig):
    session = rig.session(policy="full")
    session.add(tiny.text(1500))
    with pytest.raises(BudgetError, match="evicts nothing"):
        session.add(tiny.text(1500, start=1))
    reply = session.ask("Go on.", max_tokens=3000)
    assert (reply.finish_reason, reply.stats.peak_hot_tokens) == ("length", 2048)
    with pytest.raises(BudgetError, match="evicts nothing"):
        session.ask("And then?")
    assert rig.session(policy="evoke", budget=300).ask("And then?").stats.generated_tokens == 4


@pytest.mark.parametrize("policy", ["h2o", "epicache"])
def test_caches_take_new_turns_in_forget_removed_text_and_are_rebuilt_when_lost(start, sampled, policy):
    rig = start()
    session = rig.session(budget=400, policy=policy)
    whole = session.add(tiny.text(2500), "kept").prefilled_tokens
    folded = session.inner.transcript.folded
    assert session.add(tiny.text(200, start=1), "gone").prefilled_tokens < whole / 5
    assert session.inner.transcript.folded.through > folded.through
    with pytest.raises(InputError, match="cannot limit"):
        session.ask(QUESTION, sources=("kept",))
    session.remove("gone")
    session.ask(QUESTION, 1, remember=False)
    session.release()
    rig.engine.store.flush(list(rig.engine.store._queue))
    rig.store.tiers.remove(rig.store.tiers.saved_keys())
    assert start().session().ask(QUESTION, 1, remember=False).stats.recomputed_tokens > 2000
    (other := start().session("other", budget=400, policy=policy)).add(tiny.text(2500), "kept")
    other.ask(QUESTION, 1)
    for logits in sampled[1:]:
        torch.testing.assert_close(logits, sampled[0])
