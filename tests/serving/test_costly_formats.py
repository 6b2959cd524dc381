"""Schemas and regexes that are small, but would crash llguidance or keep it busy."""

import threading

import pytest

from evoke_client.api import limits
from evoke_client.errors import CancelledError, TooLargeError
from evoke_dist import sandbox
from evoke_dist.engine.generate import grammar
from tests.rig import until
from tests.serving.test_openai import said

LINKS = {f"n{at}": {"type": "array", "items": {"$ref": f"#/$defs/n{at + 1}"}, "minItems": 1} for at in range(5000)}
DEEP = {"$ref": "#/$defs/n0", "$defs": LINKS | {"n5000": {"type": "null"}}}
SLOW = "x" + "a?" * 30_000 + "b"


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def test_a_schema_that_crashes_the_compiler_is_refused_as_an_answer_or_a_tool(serve):
    served = serve()
    tool = {"type": "function", "function": {"name": "f", "parameters": DEEP, "strict": True}}
    for fields, what in (({"response_format": as_format(DEEP)}, "the schema"), ({"tools": [tool]}, "the tool 'f'")):
        refusal = served.http.post("/v1/chat/completions", json={"messages": said("Go."), **fields})
        assert refusal.status_code == 400
        assert f"compiling {what} crashed" in refusal.text
    assert served.chat(said("Go."), response_format=as_format({"const": 7})).choices[0].message.content == "7"


@pytest.mark.parametrize("bad", [{"response_format": as_format({"not": {}})}, {"logit_bias": {"9999999": 1}}])
def test_a_refused_request_prefills_nothing_and_removes_no_turn(serve, steps, bad):
    served = serve()
    named = {"X-Evoke-Session": "s"}
    served.chat(said("One.", "Yes.", "Two."), extra_headers=named)
    before = served.rig.session("s").info()
    steps.clear()
    edited = {"messages": said("Another.", "No.", "Three."), **bad}
    assert served.http.post("/v1/chat/completions", json=edited, headers=named).status_code == 400
    assert not steps
    assert served.rig.session("s").info() == before


def test_a_slow_regex_is_refused_at_the_limit(rig, monkeypatch):
    monkeypatch.setattr(limits, "GRAMMAR_SECONDS", 0.1)
    with pytest.raises(TooLargeError, match=r"compiling the regex takes longer than the limit of 0\.1 s"):
        rig.session().ask("Go.", regex=SLOW)


def test_cancelling_ends_the_compiling_and_meanwhile_others_are_served(rig, monkeypatch):
    monkeypatch.setattr(limits, "GRAMMAR_SECONDS", 600)
    monkeypatch.setattr(limits, "GRAMMAR_MEMORY_BYTES", 2 << 30)
    slow = [rig.session(f"s{number}").start_asking("Go.", regex=SLOW) for number in range(2)]
    until(lambda: len(sandbox._pool._running) == 2)
    assert rig.session().ask("Go.", regex="yes", ignore_eos=False).text == "yes"
    for handle in slow:
        handle.cancel()
        with pytest.raises(CancelledError):
            handle.result()
    until(lambda: not sandbox._pool._running, 10)


def test_costly_masks_leave_the_schedulers_loop_and_give_the_same_answer(rig, monkeypatch):
    threads, advance = [], grammar.ReplyGrammar._advance

    def recorded(self, tokens):
        threads.append(threading.current_thread().name.partition("_")[0])
        advance(self, tokens)

    monkeypatch.setattr(grammar.ReplyGrammar, "_advance", recorded)
    answers = []
    for seconds, thread in ((60, "evoke-scheduler"), (0, "evoke-grammar")):
        monkeypatch.setattr(grammar, "_LOOP_SECONDS", seconds)
        threads.clear()
        answers.append(rig.session().ask("Go.", 40, regex="[a-z]{30}", remember=False).text)
        assert set(threads[1:]) == {thread}
    assert answers[0] == answers[1] and len(answers[0]) == 30
