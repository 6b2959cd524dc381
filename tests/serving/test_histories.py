"""Histories as coding agents send them, and replies that end anywhere."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evoke_dist.serving.running import Defaults
from tests import tiny
from tests.serving.test_dialects import FUNCTION, events
from tests.serving.test_openai import noted, prefilled, said
from tests.serving.test_tools import CALLS, TOOLS, called, template

CALL = CALLS["qwen"]
PICTURE = "data:image/png;base64,AAAA"
IMAGES = {
    "chat/completions": {"type": "image_url", "image_url": {"url": PICTURE}},
    "responses": {"type": "input_image", "image_url": PICTURE},
    "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
}
BROKEN = base64.b64encode(b"%PDF-1.4 and nothing more").decode()
FILES = {
    "chat/completions": {"type": "file", "file": {"filename": "a.pdf", "file_data": BROKEN}},
    "responses": {"type": "input_file", "file_id": "file-1"},
    "messages": {"type": "document", "source": {"type": "url", "url": "a.pdf"}},
}


def post(served, path, messages, **fields):
    """The body is ASCII, so that it can hold half a surrogate pair."""
    names = ("input", "max_output_tokens") if path == "responses" else ("messages", "max_tokens")
    body = json.dumps({names[0]: messages, names[1]: 2} | fields)
    return served.http.post(f"/v1/{path}", content=body, headers={"Content-Type": "application/json"})


def step(path, result):
    arguments = {"city": "\ud83d"}
    if path == "responses":
        call = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": json.dumps(arguments)}
        return [call, {"type": "function_call_output", "call_id": "c", "output": result}]
    if path == "messages":
        use = {"type": "tool_use", "id": "c", "name": "weather", "input": arguments}
        return said("", [use], [{"type": "tool_result", "tool_use_id": "c", "content": result}])[1:]
    return [called("\ud83d"), {"role": "tool", "tool_call_id": "call____\ud83d", "content": result}]


@pytest.mark.parametrize("path", IMAGES)
def test_what_cannot_be_read_becomes_a_note_unless_the_user_has_just_sent_it(serve, shown, path):
    served = serve()
    odd = {"type": "hologram", "source": "far", "content": {"text": 1}}
    parts = [{"type": "text", "text": "Half \ud83d."}, IMAGES[path], odd, FILES[path]]
    for messages in (said(parts, "No.", "Why?"), [*said("Go."), *step(path, parts)]):
        assert post(served, path, messages).status_code == 200
        assert "Half \ufffd.\n[image left out: only text can be read]\n[hologram left out]\n[file left out" in shown()
    assert post(served, path, [*said("Go."), *step(path, "Here."), *said([IMAGES[path]])]).status_code == 200
    for part in (IMAGES[path], FILES[path]):
        new = [*said("Go.", "No.", [part]), {"role": "system", "content": "Be kind."}]
        assert post(served, path, new).status_code == 400


def test_results_follow_their_calls_whatever_the_client_puts_between(serve, shown):
    served = serve()
    note = {"role": "system", "content": "A note."}
    oslo, riga = ({"role": "tool", "tool_call_id": f"call_{city}", "content": f"{city}!"} for city in ("Oslo", "Riga"))
    served.chat([*said("Go."), note | {"content": ""}, called("Oslo", "Riga"), oslo, note, riga])
    assert shown().index("Oslo!") < shown().index("Riga!") < shown().index("A note.")
    assert "user\n<|im_end|>" not in shown()
    served.chat([*said("Go."), called("Oslo", "Riga"), oslo, *said("", "Waiting.")[1:], riga])
    assert shown().index("Waiting.") < shown().index("Riga!")


def test_side_requests_leave_the_main_conversation_in_its_session_and_cached(serve, script):
    served = serve()
    messages = said("Look it up.")
    sessions = set()
    for number in range(4):
        script(CALL.replace("Oslo", f"City {number}"))
        response = served.chat(messages, 99, tools=TOOLS)
        sessions.add(response.evoke["session"])
        assert not number or prefilled(response) < 200
        (call,) = response.choices[0].message.tool_calls
        script(noted(number))
        served.chat([*messages, *said("How is it going?")], 99, tools=TOOLS)
        messages += [response.choices[0].message]
        messages += [{"role": "tool", "tool_call_id": call.id, "content": tiny.text(100, number)}]
        for side in (said("A title for: Look it up."), [*messages, *said("Summarise.")]):
            script(noted(number))
            served.chat([{"role": "system", "content": "You write summaries."}, *side], 99)
        script(noted(number))
        served.chat([*messages, *said("Summarise.")], 99, tools=TOOLS)
    (name,) = sessions
    script("Done.")
    assert served.chat(messages, tools=TOOLS).evoke["session"] == name
    assert not any("Summarise." in each.text for each in served.rig.session(name).inner.transcript.in_order())


def test_a_client_that_fills_in_a_calls_arguments_keeps_its_session(serve, script):
    served = serve()
    messages = said(tiny.text(300))
    for _ in range(3):
        script(CALL)
        response = served.chat(messages, 99, tools=TOOLS)
        (call,) = response.choices[0].message.tool_calls
        call.function.arguments = '{"city": "Oslo", "metric": true}'
        messages += [response.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Cold."}]
    assert len(served.sessions()) == 1 and prefilled(response) < 150


def test_a_reply_without_a_limit_runs_to_its_end_within_the_servers_setting(serve, script):
    served = serve()
    script(long := tiny.text(2600))
    response = served.http.post("/v1/responses", json={"input": "Go.", "budget": 512}).json()
    assert response["status"] == "completed" and response["usage"]["output_tokens"] > 2048
    assert response["output"][0]["content"][0]["text"] == long
    assert served.http.get("/v1/models").json()["data"][0]["max_model_len"] == 1 << 24
    served = serve(defaults=Defaults(policy="full", max_tokens=5))
    for path in ("chat/completions", "messages"):
        script(long)
        assert served.http.post(f"/v1/{path}", json={"messages": said("Go.")}).json()["evoke"]["generated_tokens"] == 5
    assert served.http.get("/v1/models/any").json()["max_model_len"] == 2048


def chat_reply(served, script, text, fields):
    script(text)
    (whole,) = served.http.post("/v1/chat/completions", json=fields).json()["choices"]
    script(text)
    lines = served.http.post("/v1/chat/completions", json=fields | {"stream": True}).text.splitlines()
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]

    def summed(parts, last):
        texts = ["".join(part.get(name) or "" for part in parts) for name in ("reasoning", "content")]
        calls = [call["function"] for part in parts for call in part.get("tool_calls", ())]
        return *texts, "".join(call["arguments"] for call in calls), last["finish_reason"]

    assert summed([whole["message"]], whole) == summed([chunk["delta"] for chunk in chunks], chunks[-1])
    return summed([whole["message"]], whole)


def test_streamed_and_whole_replies_agree_wherever_they_end(serve, tmp_path, script):
    served = serve(tiny.checkpoint(tmp_path / "model", template=template("qwen")))
    chat = {"messages": said("Go."), "tools": TOOLS}
    arguments = '{"city": "Oslo"}'
    assert chat_reply(served, script, f"{CALL}\nWait.", chat) == ("", "Wait.", arguments, "tool_calls")
    assert chat_reply(served, script, CALL, chat | {"stop": "Oslo"}) == ("", "", arguments[:10], "stop")
    thought = "<think>One. Two.</think>One. Two."
    assert chat_reply(served, script, thought, chat | {"stop": "Two"}) == ("One. Two.", "One. ", "", "stop")

    @settings(max_examples=12)
    @given(
        st.lists(st.sampled_from([CALL, " Wait.\n", "<think>So.</think>"]), min_size=1, max_size=3), st.integers(1, 90)
    )
    def check(parts, max_tokens):
        text = "".join(parts)
        *_, arguments, reason = chat_reply(served, script, text, chat | {"max_tokens": max_tokens})
        assert reason != "tool_calls" or arguments.endswith("}")
        body = {"messages": said("Go."), "tools": [FUNCTION | {"input_schema": {}}], "max_tokens": max_tokens}
        script(text)
        whole = served.http.post("/v1/messages", json=body).json()
        script(text)
        streamed = events(served.http.post("/v1/messages", json=body | {"stream": True}))
        opened = [event["content_block"]["type"] for event in streamed if "content_block" in event]
        assert opened == [block["type"] for block in whole["content"]]
        assert streamed[-2]["delta"]["stop_reason"] == whole["stop_reason"]

    check()


def test_text_on_both_sides_of_a_call_comes_back_as_the_same_turn(serve, tmp_path, script):
    served = serve(tiny.checkpoint(tmp_path / "model", template=template("qwen")))
    tools = [FUNCTION | {"input_schema": {}}]
    script(f"First.\n{CALL}\nThen.")
    first = post(served, "messages", said("Go."), tools=tools, max_tokens=99).json()
    assert [block["type"] for block in first["content"]] == ["text", "tool_use", "text"]
    reference = {"type": "tool_reference", "tool_name": "weather"}
    result = {"type": "tool_result", "tool_use_id": first["content"][1]["id"], "content": [reference]}
    later = post(served, "messages", said("Go.", first["content"], [result]), tools=[*tools, {"name": "web_search"}])
    assert later.json()["evoke"]["session"] == first["evoke"]["session"]
    assert later.json()["evoke"]["ignored_tools"] == ["web_search"]
