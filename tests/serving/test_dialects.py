"""The Responses and Messages APIs. tests/clients runs their own clients against a real model."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests import tiny
from tests.serving.test_openai import said
from tests.serving.test_tools import CALLS, PLACES, THINKING

REPLY = f"<think>Hmm.</think>Let me look.\n{CALLS['qwen']}"
FUNCTION = {"name": "weather", "description": "The weather."}


def events(response):
    lines = [line.partition(": ") for line in response.text.splitlines() if line]
    found = [json.loads(data) for field, _, data in lines if field == "data"]
    assert [event["type"] for event in found] == [name for field, _, name in lines if field == "event"]
    return found


def test_the_three_dialects_give_one_conversation_the_same_prompt_reply_and_cache(serve):
    served, call = serve(), {"name": "weather", "arguments": '{"city":"Oslo"}'}
    chat = served.chat(
        [
            {"role": "system", "content": "Be kind."},
            *said(question := tiny.text(200)),
            {
                "role": "assistant",
                "content": "Wait.",
                "tool_calls": [{"id": "a", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "Cold."},
        ],
        tools=[{"type": "function", "function": FUNCTION | {"parameters": PLACES}}],
    )
    items = [*said(question, "Wait."), {"type": "function_call", "call_id": "b", **call}]
    response = served.client.responses.create(
        model="any",
        instructions="Be kind.",
        input=[*items, {"type": "function_call_output", "call_id": "b", "output": "Cold."}],
        tools=[{"type": "function", "parameters": PLACES, **FUNCTION}, {"type": "web_search"}],
        max_output_tokens=6,
    )
    used = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "Cold."}]}
    body = {
        "system": [{"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}}],
        "messages": said(question, [{"type": "text", "text": "Wait."}, used], [result]),
        "tools": [FUNCTION | {"input_schema": PLACES}],
    }
    message = served.http.post("/v1/messages", json=body | {"max_tokens": 6}).json()
    assert chat.choices[0].message.content == response.output_text == message["content"][0]["text"]
    assert (response.status, message["stop_reason"]) == ("incomplete", "max_tokens")
    counted, usage = served.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"], message["usage"]
    assert chat.usage.prompt_tokens == response.usage.input_tokens == counted
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == counted
    assert min(usage["cache_read_input_tokens"], response.usage.input_tokens_details.cached_tokens) > 300


def test_streams_open_and_close_a_block_for_reasoning_text_and_each_call(serve, tmp_path, script):
    served = serve(tiny.checkpoint(tmp_path / "model", template=THINKING))
    script(REPLY)
    with served.client.responses.stream(
        model="any", input="Go.", tools=[{"type": "function", "parameters": {}, **FUNCTION}]
    ) as stream:
        numbers = [event.sequence_number for event in stream]
        thought, text, call = stream.get_final_response().output
    assert (thought.content[0].text, text.content[0].text, call.arguments) == (
        "Hmm.",
        "Let me look.",
        '{"city": "Oslo"}',
    )
    assert numbers == list(range(len(numbers)))
    body = {"messages": said("Go."), "tools": [FUNCTION | {"input_schema": {}}], "max_tokens": 99}
    script(REPLY)
    whole = served.http.post("/v1/messages", json=body).json()
    assert [block["type"] for block in whole["content"]] == ["thinking", "text", "tool_use"]
    script(REPLY)
    streamed = events(served.http.post("/v1/messages", json=body | {"stream": True}))
    marks = [(it["type"], it.get("index")) for it in streamed if it["type"] != "content_block_delta"]
    blocks = [(f"content_block_{mark}", index) for index in range(3) for mark in ("start", "stop")]
    assert marks == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert (
        json.loads("".join(it.get("delta", {}).get("partial_json", "") for it in streamed))
        == whole["content"][2]["input"]
    )
    assert streamed[-2]["delta"]["stop_reason"] == whole["stop_reason"] == "tool_use"
    script("One. Two.")
    stopped = served.http.post("/v1/messages", json={"messages": said("Go."), "stop_sequences": ["Tw"]}).json()
    assert (stopped["content"][0]["text"], stopped["stop_reason"], stopped["stop_sequence"]) == (
        "One. ",
        "stop_sequence",
        "Tw",
    )


def test_a_previous_response_is_a_session_that_outlasts_a_restart_and_forks(serve):
    def create(text, previous=None, **named):
        previous_id = previous.id if previous else openai.omit
        return served.client.responses.create(
            model="any", input=text, previous_response_id=previous_id, max_output_tokens=6, **named
        )

    served, system = serve(), {"role": "system", "content": "Be kind."}
    second = create("Two.", first := create([system, *said(tiny.text(300))]))
    served = serve()
    third = create("Three.", second)
    assert (
        third.usage.input_tokens - third.usage.input_tokens_details.cached_tokens < 20 and len(served.sessions()) == 1
    )
    assert served.client.responses.retrieve(first.id).output == first.output
    with ThreadPoolExecutor(3) as threads:
        branches = list(threads.map(lambda previous: create("Other.", previous), (first, third, third)))
    history = [tiny.text(300), first.output_text]
    later = [*history, "Two.", second.output_text, "Three.", third.output_text]
    for branch, texts in zip(branches, (history, later, later), strict=True):
        resent = served.chat([system, *said(*texts, "Other.")])
        assert (branch.output_text, branch.usage.input_tokens) == (
            resent.choices[0].message.content,
            resent.usage.prompt_tokens,
        )
        assert create("More.", branch).usage.input_tokens > branch.usage.input_tokens
    served.client.responses.delete(second.id)
    for gone in (second, create("Unkept.", store=False), first.model_copy(update={"id": "resp_\u00e9"})):
        with pytest.raises(openai.NotFoundError):
            served.client.responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as refused:
            create("More.", gone)
        assert refused.value.code == "previous_response_not_found"


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("responses", {"input": []}, "must have"),
        ("responses", {"input": [{"type": "function_call_output", "output": "x"}]}, "call_id"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ("responses", {"input": said([{"type": "input_image"}])}, "input_image"),
        ("responses", {"input": said([{"type": "input_file", "file_id": "x"}])}, "file ids"),
        ("responses", {"input": "Hi", "background": True}, "background"),
        ("messages", {"messages": said([{"type": "image", "source": {"type": "url"}}])}, "image"),
        ("messages", {"messages": said([{"type": "tool_result"}])}, "tool_use_id"),
        ("messages", {"messages": said([{"type": "text", "text": 1}])}, "messages.0.content.0.text"),
    ],
)
def test_bad_input_is_named(serve, path, body, cause):
    response = serve().http.post(f"/v1/{path}", json=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
    assert response.json()["error"]["type"] == "invalid_request_error"
