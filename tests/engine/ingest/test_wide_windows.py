"""Reading at a budget whose prompts are long enough to need a wide window."""

import pytest
import torch

from evoke_dist.bench import corpus
from evoke_dist.engine.ingest import widening
from tests import tiny
from tests.oracle import Oracle, Shadow

BUDGET, FACT, QUESTION = 1536, "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"
PARAGRAPHS = corpus.paragraphs(0, 4000, lambda text: len(tiny.tokenizer().encode(text)))
TEXT = "\n\n".join(PARAGRAPHS)
EDITED = "\n\n".join([*PARAGRAPHS[:2], FACT, *PARAGRAPHS[3:]])


def test_a_text_is_shared_and_an_edit_reads_only_what_changed(start):
    rig = start()
    session = rig.session(budget=BUDGET)
    first = session.add(TEXT, "notes")
    assert first.tokens <= first.prefilled_tokens < 1.05 * first.tokens
    (other := rig.session("other", budget=BUDGET + 100, system="Be kind.")).add(tiny.text(50))
    assert other.add(TEXT, "notes").prefilled_tokens == 0
    assert 0 < session.add(EDITED, "notes").prefilled_tokens < first.tokens / 10
    reply = start().session().ask(QUESTION, remember=False, echo=True)
    assert FACT in reply.prompt and reply.stats.recomputed_tokens == 0


def test_a_long_prompt_matches_the_reference_and_repairs_little(start, tiny_model, monkeypatch, sampled):
    shadow = Shadow(Oracle(tiny_model), monkeypatch)
    session = start().session(budget=1700)
    session.add(EDITED[: len(EDITED) * 2 // 3], "notes")
    reply = session.ask("What does the reference say of the last topic?", remember=False)
    torch.testing.assert_close(sampled[0], shadow.logits, atol=1e-3, rtol=0)
    assert reply.stats.prefilled_tokens < 0.15 * 1700 + 40


def test_a_narrowly_read_text_gets_the_new_kv_once(start):
    rig = start()
    rig.session(budget=600).add(TEXT, "notes")
    assert rig.session(budget=1000).ask(QUESTION, remember=False).stats.recomputed_tokens == 0
    session = rig.session(budget=BUDGET)
    first = session.ask(QUESTION, remember=False)
    assert first.stats.recomputed_tokens > 3000
    (fresh := rig.session("fresh", budget=BUDGET)).add(TEXT, "notes")
    keys = [[block.key for block in each.inner.transcript.named["notes"].blocks] for each in (session, fresh)]
    assert keys[0] == keys[1]
    again = start().session().ask(QUESTION, remember=False)
    assert (again.text, again.stats.recomputed_tokens) == (first.text, 0)


def test_one_question_reads_only_so_much_again(rig, monkeypatch):
    monkeypatch.setattr(widening, "_BUDGETS_A_QUESTION", 1)
    for name, text in (("a", TEXT), ("b", "\n\n".join(PARAGRAPHS[::-1]))):
        rig.session(budget=600).add(text, name)
    session = rig.session(budget=BUDGET)
    assert session.ask("Summarise.", 1, scope="all").stats.recomputed_tokens == pytest.approx(4000, rel=0.3)


def ask_about_the_middle(rig, policy):
    """Returns whether each block in view was prefilled again, by its text."""
    middle = len(PARAGRAPHS) // 3
    paragraphs = [*PARAGRAPHS[:middle], FACT, *PARAGRAPHS[middle:]]
    session = rig.session(budget=1800, policy=policy)
    session.add("\n\n".join(paragraphs), "notes")
    reply = session.ask(QUESTION, 1, remember=False)
    assert reply.stats.prefilled_tokens < 0.15 * 1800 + 40
    return {block.text: block.tier == "recomputed" for block in reply.recalled}


def test_the_beginning_and_a_best_match_far_from_the_question_are_prefilled_again(rig):
    is_fresh = ask_about_the_middle(rig, "evoke(placement=time)")
    assert any(list(is_fresh.values())[:3])
    assert [fresh for text, fresh in is_fresh.items() if "4711" in text] == [True]
    assert sum(is_fresh.values()) < len(is_fresh) / 4


def test_a_best_match_next_to_the_question_keeps_its_kv(rig):
    is_fresh = ask_about_the_middle(rig, "evoke")
    assert [fresh for text, fresh in is_fresh.items() if "4711" in text] == [False]


def test_the_marks_of_a_long_prompt_are_computed_after_its_text(rig, steps):
    session = rig.session(budget=1800)
    session.add(TEXT, "notes")
    steps.clear()
    reply = session.ask("Which attribute names are special?", 1, remember=False, echo=True)
    mark = tiny.tokenizer().encode("\n[...]\n")
    depths = [each.positions[0] for step in steps for each in step if each.tokens.tolist() == mark]
    assert reply.prompt.count("[...]") > 1 and len(depths) == 1 and depths[0] > 1400
