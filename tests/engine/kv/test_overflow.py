"""Sessions that outgrow their budget."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from evoke_client.errors import BudgetError
from evoke_dist.engine.kv.working_set import WorkingSet
from tests import tiny
from tests.oracle import Oracle, Shadow

FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"


def recalls(reply, text="4711"):
    return any(text in block.text for block in reply.recalled)


@pytest.mark.parametrize("policy", ["evoke", "streaming"])
@pytest.mark.parametrize(("family", "template"), [("llama", tiny.CHATML), ("qwen3", tiny.NO_PREAMBLE)])
def test_logits_after_eviction_and_restore_match_an_independent_reference(
    start, tmp_path, monkeypatch, sampled, policy, family, template
):
    folder = tiny.checkpoint(tmp_path / "model", family, template)
    shadow = Shadow(Oracle(folder), monkeypatch)
    start(folder).session(budget=400, policy=policy).add(tiny.with_fact(3000, FACT))
    reply = start(folder).session().ask(QUESTION, remember=False)
    assert reply.stats.context_tokens > 2048  # past the model's window
    assert reply.stats.restored_tokens > 0 == reply.stats.recomputed_tokens
    assert recalls(reply) == (policy == "evoke")
    torch.testing.assert_close(sampled[0], shadow.logits, atol=1e-3, rtol=0)


def test_1000_rounds_of_eviction_and_restore_leave_keys_unchanged(start):
    rig = start(dtype="bfloat16")
    session = rig.session(budget=256)
    session.add(tiny.with_fact(1000, FACT))
    inner, seen, pages = session.inner, set(), rig.engine.pages
    key = next(span.key for span in inner.transcript.spans.values() if "4711" in span.text)
    for round in range(1000):
        rig.engine.pool.release(inner.account)
        reply = session.ask("So, " * (round % 7) + QUESTION, max_tokens=1, remember=False)
        assert reply.stats.restored_tokens > 0 == reply.stats.recomputed_tokens
        seen.add(bytes(pages.copy_out(pages.of(inner.account.blocks[key].slots))))
    assert len(seen) == 1


def test_only_the_question_is_prefilled_and_tiers_are_reported(start):
    session = start().session(budget=512)
    session.add(tiny.with_fact(4000, FACT), "doc")

    def tier():
        reply = session.ask(QUESTION, remember=False)
        assert reply.stats.prefilled_tokens < 60
        return next((block.name, block.tier) for block in reply.recalled if "4711" in block.text)

    assert (tier(), tier()) == (("doc", "warm"), ("doc", "hot"))
    session = start().session()
    assert tier() == ("doc", "cold")


def test_a_long_reply_gives_up_filler_then_recalls_then_itself(rig, monkeypatch):
    session = rig.session(budget=512, policy="evoke(recall_again=false)")
    session.add("Never forget this.", pinned=True)
    session.add(tiny.with_fact(3000, FACT))
    dropped, drop = [], WorkingSet.drop
    monkeypatch.setattr(WorkingSet, "drop", lambda self, gone: dropped.extend(gone) or drop(self, gone))
    reply = session.ask("What is the zebra code?", max_tokens=1000, remember=False)
    recalled = {block.text for block in reply.recalled if not block.is_filler}
    kinds = [2 if not p.span.text else int(p.span.text in recalled) for p in dropped if not p.span.framing]
    assert kinds == sorted(kinds)
    assert set(kinds) == {0, 1, 2}
    assert not any("Never forget" in part.span.text or "What is the zebra" in part.span.text for part in dropped)


@pytest.mark.parametrize(
    ("remember", "form"), [(True, "{0}\n\n{1}"), (False, "{1}\n\n{0}"), (False, "{0} {1} Be brief.")]
)
def test_a_fact_in_the_middle_of_a_message_of_ten_budgets_is_recalled(rig, remember, form):
    session = rig.session(budget=512)
    assert recalls(session.ask(form.format(tiny.with_fact(5600, FACT), QUESTION), remember=remember))
    assert recalls(session.ask(QUESTION)) == remember


def test_pinned_text_and_the_system_prompt_never_leave(rig):
    session = rig.session(budget=400, system="You are a librarian.")
    session.add(tiny.text(100, start=3), "rules", pinned=True)
    protected = {span.key for message in session.inner.transcript.protected() for span in message.spans}
    session.add(tiny.text(3000))
    assert protected <= session.inner.account.blocks.keys()
    session.ask(QUESTION, max_tokens=500)
    assert protected <= session.inner.account.blocks.keys()


def test_a_budget_too_small_or_too_large_is_refused_and_nothing_changes(rig):
    session = rig.session(budget=256)
    before = session.info().context_tokens
    with pytest.raises(BudgetError, match=r"budget of 256 tokens is too small.*pinned text"):
        session.add(tiny.text(200), pinned=True)
    with pytest.raises(BudgetError, match="window of 2048"):
        rig.session(budget=4096)
    assert (session.info().context_tokens, session.info().budget) == (before, 256)


def test_memory_grows_only_by_the_summaries(rig):
    session = rig.session(budget=256)
    session.add(tiny.text(3000))
    tracemalloc.start()
    added = session.add(tiny.text(20_000, start=1))
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/store/*")])
    tracemalloc.stop()
    assert sum(trace.size for trace in held.traces) / added.tokens < 100
    assert rig.engine.pool._free[256:].all()  # the rest of the hot tier was never touched


def test_sessions_share_a_small_hot_tier_and_answer_as_they_would_alone(start):
    def converse(rig, index, name):
        session = rig.session(name, budget=300)
        session.add(tiny.with_fact(900, FACT, start=index))
        return [session.ask(question, 12).text for question in (QUESTION, "And then?")]

    roomy = start()
    alone = [converse(roomy, index, f"alone {index}") for index in range(6)]
    crowded = start(hot_bytes=700 * roomy.info().kv_bytes_per_token)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda index: converse(crowded, index, f"crowded {index}"), range(6))) == alone
    assert crowded.info().hot_tokens <= 700
