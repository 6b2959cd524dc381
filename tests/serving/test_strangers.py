"""Callers who share an API key and an app's opening must get nothing of each other's."""

import itertools

import pytest

from evoke_dist.serving.access import Access
from evoke_dist.serving.server import HttpServer, Listening
from tests import tiny
from tests.rig import Rig
from tests.serving.conftest import Direct, openai_client
from tests.serving.test_openai import noted, prefilled, said

OPENING = [tiny.text(150), "Welcome.", tiny.text(150, 1), "Go ahead.", tiny.text(150, 2), "I am listening."]
WITHIN, OVER = {"budget": 2000}, {"budget": 384}
budgets = pytest.mark.parametrize("budget", [WITHIN, OVER], ids=["within", "over"])


def chat_of(city, *texts):
    return [{"role": "system", "content": f"The customer lives in {city}."}, *said(*texts)]


def probe(client, messages, extra):
    """The first token's alternatives, the reply, and its session."""
    response = client.chat.completions.create(
        model="any", messages=messages, max_tokens=4, extra_body=extra, logprobs=True, top_logprobs=10
    )
    (choice,) = response.choices
    top = {tuple(each.bytes): each.logprob for each in choice.logprobs.content[0].top_logprobs}
    return top, choice.message.content, response.evoke["session"]


@pytest.fixture
def check_alone(tmp_path, tiny_model, tiny_embedder):
    """Checks that a request gets what it would from a server that nobody has used. Returns its session."""
    numbers = itertools.count()

    def check_alone(served, messages, extra):
        rig = Rig(tmp_path / f"unused-{next(numbers)}", tiny_model, tiny_embedder)
        server = HttpServer(Direct(rig).submit, Access(), Listening(port=0))
        try:
            alone = probe(openai_client(server.url), messages, extra)
        finally:
            server.close()
            rig.close()
        top, text, session = probe(served.client, messages, extra)
        assert top == pytest.approx(alone[0], abs=1e-4) and text == alone[1]
        return session

    return check_alone


@pytest.fixture
def talk(script, monkeypatch):
    """Has the model give these replies. Returns the turns and their session."""

    def talk(served, city, questions, replies, extra):
        texts = []
        for question, reply in zip(questions, replies, strict=True):
            script(reply)
            response = served.chat(chat_of(city, *texts, question), 200, extra)
            texts += [question, response.choices[0].message.content]
        monkeypatch.undo()
        return texts, response.evoke["session"]

    return talk


@budgets
@pytest.mark.parametrize("restarts", [False, True])
def test_a_stock_opening_carries_nothing_from_the_caller_before(serve, check_alone, budget, restarts):
    served = serve()
    first = served.client.responses.create(
        model="any", input=chat_of("Lisbon", *OPENING, "Where?"), max_output_tokens=4, extra_body=budget
    )
    served = serve() if restarts else served
    for messages in (
        chat_of("Oslo", *OPENING, "Where?"),
        chat_of("Lisbon", *OPENING, "Where?"),  # it looks like regenerating
        chat_of("Lisbon", *OPENING[2:], "Where am I?"),  # it looks like a trim
        chat_of("Bergen", *OPENING, "Where?", first.output_text, "And?"),  # the usual reply to the opening
    ):
        assert check_alone(served, messages, budget) != first.evoke["session"]
    later = served.client.responses.create(
        model="any", input="And?", previous_response_id=first.id, max_output_tokens=4
    )
    assert later.evoke["session"] == first.evoke["session"] and later.usage.input_tokens > first.usage.input_tokens


@budgets
@pytest.mark.parametrize(
    "replies", [["OK", "OK.", "Noted."], [tiny.text(120, 3), "OK", "OK"], [noted(0)] * 3], ids=["short", "one", "same"]
)
def test_replies_that_anybody_could_guess_prove_nothing(serve, talk, check_alone, budget, replies):
    served = serve()
    texts, own = talk(served, "Lisbon", OPENING[::2], replies, budget)
    assert check_alone(served, chat_of("Lisbon", *texts[2:], "Where?"), budget) != own
    assert check_alone(served, chat_of("Oslo", *texts, "Where?"), budget) != own
    assert served.chat(chat_of("Lisbon", *texts, "Where?"), extra=budget).evoke["session"] == own


@budgets
def test_replies_to_public_turns_prove_nothing_about_what_came_after_them(serve, talk, check_alone, budget):
    served = serve()
    questions = [*OPENING[::2], "My code is 4711.", tiny.text(150, 3)]
    texts, own = talk(served, "Lisbon", questions, [noted(0), noted(1), noted(2), "OK", "Fine."], budget)
    assert check_alone(served, chat_of("Oslo", *texts[:6], "Where?"), budget) != own
    assert check_alone(served, chat_of("Lisbon", *texts[:6], *texts[8:], "What is my code?"), budget) != own


def test_a_session_whose_kv_saw_another_system_prompt_is_not_continued_without_proof(serve, check_alone):
    served = serve()
    first = served.chat(chat_of("Lisbon", *OPENING, "Where?"), extra=WITHIN)
    own, texts = first.evoke["session"], [*OPENING, "Where?", first.choices[0].message.content, "And?"]
    named = served.chat(chat_of("Oslo", *texts), extra=WITHIN, extra_headers={"X-Evoke-Session": own})
    assert prefilled(named) < 60
    assert check_alone(serve(), chat_of("Oslo", *texts, named.choices[0].message.content, "So?"), WITHIN) != own


def test_callers_who_got_the_same_replies_keep_apart(serve, talk, check_alone):
    served, replies = serve(), [noted(0), noted(1), noted(2)]
    texts, first = talk(served, "Lisbon", OPENING[::2], replies, WITHIN)
    _, second = talk(served, "Oslo", OPENING[::2], replies, WITHIN)
    assert first != second
    assert check_alone(served, chat_of("Oslo, at noon", *texts, "Where?"), WITHIN) not in (first, second)
    assert check_alone(served, chat_of("Oslo", *texts[2:], "When?"), WITHIN) not in (first, second)
    assert served.chat(chat_of("Oslo", *texts, "Why?"), extra=WITHIN).evoke["session"] == second


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key"])
def test_another_user_or_key_never_has_the_session(serve, talk, check_alone, field):
    served = serve()
    texts, own = talk(served, "Lisbon", OPENING[::2], map(noted, range(3)), WITHIN | {field: "ada"})
    served = serve()
    assert check_alone(served, chat_of("Oslo", *texts, "Where?"), WITHIN | {field: "bob"}) != own
    assert served.chat(chat_of("Lisbon", *texts, "Where?"), extra=WITHIN).evoke["session"] != own
    moved = served.chat(chat_of("Porto", *texts, "Where?"), extra=WITHIN | {field: "ada"})
    assert moved.evoke["session"] == own and prefilled(moved) < 60


def test_a_cache_key_is_proof_enough(serve):
    served, keyed = serve(), {"prompt_cache_key": "chat 7"}
    first = served.chat(chat_of("Lisbon", *OPENING, "Where?"), 1, keyed)
    later = served.chat(chat_of("Oslo", *OPENING[2:], "Where?", first.choices[0].message.content, "And?"), 1, keyed)
    assert later.evoke["session"] == first.evoke["session"] and prefilled(later) < 60


def test_a_history_does_not_lead_to_a_sessions_sources(serve, check_alone):
    served = serve()
    first = served.chat(chat_of("Lisbon", "Hello."), extra=WITHIN)
    served.rig.session(first.evoke["session"]).add("My code is 4711.", "notes")
    messages = chat_of("Lisbon", "Hello.", first.choices[0].message.content, "What is my code?")
    assert check_alone(served, messages, WITHIN) != first.evoke["session"]


def test_a_server_with_an_old_view_of_a_session_does_not_hand_it_to_a_stranger(serve, check_alone):
    served = serve()
    first = served.chat(chat_of("Lisbon", *OPENING, "Where?"), extra=WITHIN)
    own, texts = first.evoke["session"], [*OPENING, "Where?", first.choices[0].message.content]
    replica = HttpServer(Direct(served.rig).submit, Access(), Listening(port=0))
    body = {"messages": chat_of("Lisbon", *texts, "My code is 4711."), "max_tokens": 2}
    assert served.http.post(f"{replica.url}/v1/chat/completions", json=body).json()["evoke"]["session"] == own
    replica.close()
    assert check_alone(served, chat_of("Lisbon", *texts, "What is my code?"), WITHIN) != own
    assert "My code is 4711." in [turn.text for turn in served.rig.session(own).inner.transcript.in_order()]
