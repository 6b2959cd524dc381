"""The state of a hybrid's recurrent layers, through drafts, batches, cancellations, losses and the budget's end."""

import threading

import pytest
import torch

from evoke_client.api.requests import Question, SessionOptions
from evoke_client.errors import CancelledError
from evoke_dist.api import internal
from evoke_dist.api.history import ChatMessage, History
from evoke_dist.engine.kv import saved_states
from evoke_dist.engine.kv.working_set import WorkingSet
from evoke_dist.model.loading import load_model
from tests import tiny
from tests.model.families import checkpoint
from tests.model.test_families import FACT, QUESTION, assert_exact
from tests.oracle import Oracle
from tests.serving.test_real_templates import tokenizer_with

PLAIN = {"regex": "[a-z]{12}"}  # a reply that is rendered as it was written


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder)


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


def assert_first_logits(sampled, expected):
    torch.testing.assert_close(sampled[0], expected, atol=2e-3, rtol=0)


def test_rejected_drafts_leave_no_trace(start, model, oracle, sampled, steps):
    text = tiny.text(150)
    options = {"logit_bias": tuple((token, 50) for token in (100, 101, 102)), "temperature": 2.0, "seed": 1}
    plain = start(model).session("plain").ask(text, 70, remember=False, **options)
    session = start(model, draft_tokens=7).session("drafted")
    steps.clear()
    assert session.ask(text, 70, **options).text == plain.text
    assert sum(len(each.tokens) == 1 for step in steps for each in step) > 75  # some guesses were wrong
    sampled.clear()
    session.ask("And?", 1)
    assert_exact(sampled, oracle, ("user", text), ("assistant", plain.text), ("user", "And?"))


def test_sessions_in_one_batch_keep_their_own_states(start, model, oracle, steps):
    rig, texts = start(model), [tiny.text(120 + 60 * number, number) for number in range(3)]
    sessions = [rig.session(str(number)) for number in range(3)]
    asking = [session.start_asking(text, 12, ignore_eos=False) for session, text in zip(sessions, texts, strict=True)]
    assert [each.result().text for each in asking] == [oracle.greedy(oracle.prompt(("user", it)), 12) for it in texts]
    assert max(map(len, steps)) > 1
    steps.clear()
    replying = sessions[0].start_asking("Go on.", 60)  # beside a reply, a prefill is split
    sessions[1].add(document := tiny.text(600, 4))
    replying.result()
    assert any(each.carry.start for step in steps for each in step)
    history = [("user", texts[1]), ("assistant", asking[1].result().text), ("user", document), ("user", "Why?")]
    assert sessions[1].ask("Why?", 6, ignore_eos=False).text == oracle.greedy(oracle.prompt(*history), 6)


def test_a_cancelled_turn_leaves_no_trace(start, model, oracle, sampled):
    (session := start(model).session()).add(document := tiny.text(100))
    began = threading.Event()
    asking = session.start_asking("Go on.", 1000, emit=lambda event: isinstance(event, str) and began.set())
    assert began.wait(30)
    asking.cancel()
    with pytest.raises(CancelledError):
        asking.result()
    sampled.clear()
    assert session.ask("What?", 3).stats.prefilled_tokens < 30
    assert_exact(sampled, oracle, ("user", document), ("user", "What?"))


def test_a_resent_history_resumes_from_its_last_turn_and_an_edited_one_from_the_preamble(start, model, oracle, sampled):
    def chat(name, *turns):
        messages = tuple(ChatMessage(*turn) for turn in turns)
        history = History(messages, tuple(each.key for each in messages), system)
        sampled.clear()
        reply = rig.engine.submit(
            internal.Chat(SessionOptions(name), history, Question(turns[-1][1], 12, **PLAIN))
        ).result()
        assert_first_logits(sampled, oracle.logits(oracle.prompt(("system", system), *turns))[-1])
        return reply.reply

    rig, system, first = start(model), tiny.text(200, 3), ("user", tiny.text(100))
    answer = chat("one", first).text
    rig = start(model)
    assert chat("two", first, ("assistant", answer), ("user", "Why?")).stats.prefilled_tokens < 30
    assert chat("three", ("user", "Why?")).stats.prefilled_tokens < 30


def test_a_reply_whose_reasoning_the_template_drops_is_taken_back_without_running_its_question_again(
    start, tmp_path, sampled, steps
):
    folder = checkpoint(tmp_path, "qwen3_5", vocab_size=1152)
    tokenizer_with("qwen3_5_think").save_pretrained(folder)
    session, text = start(folder).session(), tiny.text(200).strip()
    answer = session.ask(text, 8).text
    assert sum(len(each.tokens) for step in steps for each in step) < 260
    sampled.clear()
    assert session.ask("Why?", 3).stats.prefilled_tokens < 30
    assert_exact(sampled, Oracle(folder), ("user", text), ("assistant", answer), ("user", "Why?"))


def test_a_state_that_lacks_a_piece_is_computed_again(start, model, oracle, sampled, monkeypatch):
    monkeypatch.setattr(saved_states, "_PIECE_BYTES", 1000)
    (session := start(model).session()).add(document := tiny.text(300))
    key = saved_states.SavedStates._key
    monkeypatch.setattr(saved_states.SavedStates, "_key", lambda own, trail, at: key(own, trail, at + (at == 2000)))
    stats = session.ask("What?", 3, remember=False).stats
    assert stats.prefilled_tokens > 300 and stats.recomputed_tokens == 0
    assert_exact(sampled, oracle, ("user", document), ("user", "What?"))
    assert session.ask("What?", 3).stats.prefilled_tokens < 30
    assert_exact(sampled, oracle, ("user", document), ("user", "What?"))


def test_the_tail_is_bounded_and_the_longest_is_a_fresh_prefill(start, model, oracle, sampled, monkeypatch):
    prompts, extend = [], WorkingSet.extend

    async def recorded(attended, *arguments, **named):
        output = await extend(attended, *arguments, **named)
        prompts.append(attended.tokens.tolist())
        return output

    start(model).session(budget=1024, policy="window").add(tiny.with_fact(2000, FACT), "notes")
    monkeypatch.setattr(WorkingSet, "extend", recorded)
    errors, prefilled = [], []
    for replay_tokens in (0, 100, 1024):
        session = start(model, replay_tokens=replay_tokens).session()
        sampled.clear()
        stats = session.ask(QUESTION, 1, remember=False).stats
        session.ask(QUESTION, 1, remember=False)
        assert torch.equal(*sampled) and not stats.recomputed_tokens  # cold or hot
        errors.append(float((sampled[0] - oracle.logits(prompts[-1])[-1]).abs().max()))
        prefilled.append(stats.prefilled_tokens)
    assert errors[2] < 2e-3 < min(errors[:2])
    assert prefilled[0] < prefilled[1] <= prefilled[0] + 100 < prefilled[2]


def test_a_long_text_is_read_once_for_all_sessions_and_its_longer_version_is_stored_whole(start, model):
    rig, rows = start(model), "".join(f"{number},keeper {number},code {number * 7}\n" for number in range(80))
    text = f"id,name,code\n{rows}"
    assert rig.session("one", budget=600).add(text, "rows.csv").prefilled_tokens > 600
    assert rig.session("two", budget=600).add(text, "rows.csv").prefilled_tokens == 0
    (session := rig.session("three", budget=600)).add(text + rows.upper()[:500], "rows.csv")
    keys = [block.key for block in session.inner.transcript.named["rows.csv"].blocks]
    assert rig.pool.has(keys) == set(keys)


def test_a_reply_may_outgrow_the_budget(start, model):
    (session := start(model, draft_tokens=3).session(budget=256)).add(tiny.text(400))
    stats = session.ask("Go on.", 260).stats
    assert stats.generated_tokens == 260 and stats.peak_hot_tokens <= 256
    assert session.ask("And?").stats.generated_tokens == 4


def test_requests_wait_if_their_states_would_not_fit(start, folder, steps):
    rig = start(folder, hot_bytes=200_000)
    assert rig.engine.model.most_requests == 1
    sessions = [rig.session(str(number)) for number in range(2)]
    for asking in [session.start_asking("Hello", 8) for session in sessions]:
        assert asking.result().stats.generated_tokens == 8
    assert max(map(len, steps)) == 1
