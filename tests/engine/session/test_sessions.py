"""What a session keeps, shares and survives."""

import dataclasses
import json
import shutil
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from evoke_client.errors import InputError, StoreFullError, UnavailableError
from evoke_dist.store import collection
from tests import tiny
from tests.rig import LIMITS

FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"
DOCUMENT = tiny.with_fact(2500, FACT)


def recalled(reply):
    return "".join(block.text for block in reply.recalled)


def test_a_source_added_again_supersedes_the_old_one(start):
    session = start().session(budget=400)
    session.add(tiny.text(1000, start=4))
    session.add(DOCUMENT, "notes")
    assert session.add(DOCUMENT, "notes").prefilled_tokens == 0
    session.add(DOCUMENT.replace("4711", "9034"), "notes")
    for restart in (False, True):
        session = start().session() if restart else session
        text = recalled(session.ask(QUESTION, remember=False))
        assert "9034" in text
        assert "4711" not in text
    session.remove("notes")
    assert "zebra" not in recalled(session.ask(QUESTION))
    with pytest.raises(InputError, match="no source named 'notes'"):
        session.remove("notes")


def test_priority_decides_between_equal_sources(rig):
    session = rig.session(budget=300)
    for name, priority in (("official", 3.0), ("draft", 1.0)):
        session.add(FACT, name, priority=priority)
    session.add(tiny.text(2000))
    assert [block.name for block in session.ask(QUESTION).recalled if block.name] == ["official"]


def test_another_session_reuses_a_document_behind_other_text(rig):
    first = rig.session("first", budget=600).add(DOCUMENT)
    second = rig.session("second", budget=1000, system="Something else.")
    second.add(tiny.text(300, start=5))
    assert first.prefilled_tokens >= first.tokens
    assert second.add(DOCUMENT).prefilled_tokens == 0
    assert second.ask(QUESTION).stats.recomputed_tokens == 0


def test_answers_do_not_depend_on_what_is_hot_or_on_unremembered_questions(start, sampled):
    def converse(name, disturb):
        session, replies = start().session(name, budget=300), []
        session.add(DOCUMENT)
        for question in (QUESTION, "What is a class?", "Which objects are mutable?", QUESTION):
            if disturb:
                session = start().session(name)
                session.ask("What does assert do?", remember=False)
            reply = session.ask(question, max_tokens=150)
            replies.append((reply.text, recalled(reply)))
        return replies, [span.usage for span in session.inner.transcript.spans.values()]

    assert converse("calm", disturb=False) == converse("disturbed", disturb=True)


def change_one_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][3, 5] += 0.001
    save_file(tensors, folder / "model.safetensors")


def change_rope(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("change", ["nothing", "weight", "rope", "dtype", "layout", "tenant"])
def test_only_the_same_computation_for_the_same_tenant_hits(start, tiny_model, tmp_path, change):
    folder = Path(shutil.copytree(tiny_model, tmp_path / "same-name"))
    start(str(folder)).session(budget=400).add(DOCUMENT)
    {"weight": change_one_weight, "rope": change_rope}.get(change, lambda _: None)(folder)
    if change == "layout":  # the same tensors, read as twice as many heads of half the width
        config = json.loads((folder / "config.json").read_text())
        config |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16}
        (folder / "config.json").write_text(json.dumps(config))
    rig = start(str(folder), dtype="bfloat16" if change == "dtype" else None)
    added = rig.session("new", budget=400, tenant="other" if change == "tenant" else "default").add(DOCUMENT)
    assert added.prefilled_tokens == 0 if change == "nothing" else added.prefilled_tokens >= added.tokens


@pytest.mark.parametrize("budget", [400, 2000])
def test_a_second_tenant_misses_in_the_hot_and_warm_tiers_too(rig, budget):
    rig.session(budget=budget, tenant="one").add(text := tiny.text(1000))
    assert rig.session("again", budget=budget, tenant="one").add(text).prefilled_tokens == 0
    added = rig.session(budget=budget, tenant="two").add(text)
    assert added.prefilled_tokens >= added.tokens


@pytest.mark.parametrize("other", ["weights", "template"])
def test_a_session_resumed_with_another_model_is_recomputed_from_its_log(start, tmp_path, other):
    start().session(budget=400).add(DOCUMENT, "doc")
    template = tiny.CHATML.replace("}}\n", "}}:") if other == "template" else tiny.CHATML
    session = start(tiny.checkpoint(tmp_path / "other", template=template, seed=1)).session()
    reply = session.ask(QUESTION)
    assert "recomputed" in session.info().notice
    assert "4711" in recalled(reply)
    assert {block.tier for block in reply.recalled} == {"recomputed"}
    assert session.info().sources == ["doc"]


def test_a_session_resumed_with_another_embedder_keeps_its_kv_and_is_searched_as_a_new_one_is(start, tmp_path):
    start().session(budget=400).add(DOCUMENT, "doc")
    rig = start(embedder=tiny.embedder(tmp_path / "other", seed=1))
    resumed = rig.session().ask(QUESTION, remember=False)
    (fresh := rig.session("fresh", budget=400)).add(DOCUMENT, "doc")
    assert resumed.stats.recomputed_tokens == 0 < resumed.stats.restored_tokens
    assert recalled(resumed) == recalled(fresh.ask(QUESTION, remember=False))
    old, new = (each.inner.transcript.source("doc").blocks for each in (rig.session(), fresh))
    np.testing.assert_allclose([each.embedding for each in old], [each.embedding for each in new], atol=2e-3)


def test_lost_blocks_are_recomputed_once_and_without_a_cascade(start, tmp_path):
    rig = start()
    rig.session(budget=400).add(tiny.with_fact(8000, FACT))
    rig.close()
    shutil.rmtree(tmp_path / "data" / "blocks")
    first = start().session().ask(QUESTION, remember=False)
    assert 0 < first.stats.recomputed_tokens <= 400
    assert first.stats.prefilled_tokens < 1500
    assert first.stats.peak_hot_tokens <= 400
    again = start().session().ask(QUESTION, remember=False)
    assert (again.text, again.stats.recomputed_tokens) == (first.text, 0)


def test_a_store_far_too_small_still_gives_exact_answers(start, sampled):
    for limits in (LIMITS, dataclasses.replace(LIMITS, warm_bytes=1 << 16, cold_bytes=1 << 16)):
        session = start(limits=limits).session(str(limits), budget=1024)
        session.add(tiny.text(700))
        session.release()
        reply = session.ask(QUESTION, max_tokens=1)
    assert reply.stats.recomputed_tokens > 500
    torch.testing.assert_close(*sampled, atol=1e-4, rtol=0)


def test_a_full_log_refuses_a_turn_and_keeps_the_rest(start):
    rig = start(limits=dataclasses.replace(LIMITS, log_bytes=1 << 16))
    session = rig.session(budget=400)
    session.add(DOCUMENT, "first")
    with pytest.raises(StoreFullError, match="log_bytes"):
        session.add(tiny.text(9000, start=2), "second")
    assert "4711" in recalled(session.ask(QUESTION, remember=False))
    assert start().session().info().sources == ["first"]


def test_a_repeated_request_is_applied_once(start):
    def run():
        session = start().session(budget=400)
        added = session.add(DOCUMENT, request_id="add")
        return added, session.ask(QUESTION, request_id="ask"), session.info().context_tokens

    assert run() == run()


def test_a_failure_between_look_up_and_load_gives_a_recompute_and_never_unfilled_pages(start, sampled, monkeypatch):
    rig = start()
    session = rig.session(budget=1024)
    session.add(tiny.text(700))
    session.ask(QUESTION, max_tokens=1, remember=False)
    session.release()
    rig.engine.pages.tensor.fill_(torch.nan)
    tiers, locate = rig.store.tiers, rig.store.tiers.locate

    def locate_then_lose_some(keys, reads_file):
        located = locate(keys, reads_file)
        for key, found in list(zip(keys, located, strict=True))[::2]:
            if found:
                tiers.warm.view(key)[:] = bytes(found[1].size_bytes)
        return located

    tiers.flush()
    monkeypatch.setattr(tiers, "locate", locate_then_lose_some)
    stats = session.ask(QUESTION, max_tokens=1).stats
    assert stats.recomputed_tokens > 0 < stats.restored_tokens
    torch.testing.assert_close(*sampled, atol=1e-4, rtol=0)


def test_collection_keeps_what_sessions_refer_to_and_takes_what_was_superseded(rig):
    session = rig.session(budget=600)
    session.add(tiny.text(3000, start=3), "notes")
    old = {block.key for block in session.inner.transcript.named["notes"].blocks}
    session.add(DOCUMENT, "notes")
    session.ask(QUESTION, max_tokens=100)
    rig.engine.store.flush(span.key for span in session.inner.transcript.spans.values())
    rig.store.tiers.flush()
    assert collection.collect(rig.pool.members, 1e-9)
    assert not rig.pool.has(list(old))
    assert all(rig.store.tiers.keeps(span.key) for span in session.inner.transcript.spans.values())
    assert rig.session("second", budget=600).add(DOCUMENT).prefilled_tokens == 0


def test_a_segment_whose_helper_fails_is_read_by_its_owner(start):
    lent = []

    def helper(call):
        lent.append(call.segment)
        (failed := Future()).set_exception(UnavailableError("the helper died"))
        return failed

    session = start(helpers=lambda: [helper]).session(budget=400)
    added = session.add(tiny.with_fact(8000, FACT))
    assert len(lent) == 1
    assert added.prefilled_tokens >= added.tokens
    assert session.ask(QUESTION).stats.recomputed_tokens == 0
