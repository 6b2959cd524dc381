"""The Responses API as coding agents use it."""

import json
import re

import openai
import pytest

from evoke_dist.serving.dialects import responses
from evoke_dist.serving.dialects.custom_grammars import input_pattern
from tests import tiny
from tests.rig import until
from tests.serving.test_dialects import FUNCTION, REPLY, events
from tests.serving.test_openai import said
from tests.serving.test_tools import THINKING, template

EDITS = r"""
start: "BEGIN" LF edit{1,2} "END" LF?  // a comment
?edit: (add | "drop"i) " " NAME LF -> change
     | "move " ("a".."c"){2} [" \"far\""] LF
add: "+"
NAME: /[a-z\/]{1,3}/
%import common.LF
"""
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": EDITS}}
CLOCK = {"type": "namespace", "name": "clock", "description": "Time.", "tools": [{"type": "function", "name": "sleep"}]}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def create(served, items, **fields):
    return served.http.post("/v1/responses", json={"input": items, "max_output_tokens": 200} | fields)


def test_a_lark_grammar_becomes_a_pattern_unless_it_is_recursive():
    pattern = input_pattern("lark", EDITS)
    for text in ("BEGIN\n+ a/b\nEND", 'BEGIN\nDROP x\nmove ca "far"\nEND\n'):
        assert re.fullmatch(pattern, text)
    for text in ("BEGIN\nEND", "BEGIN\n+ abcd\nEND", "BEGIN\nmove ad\nEND", "begin\n+ a\nEND"):
        assert not re.fullmatch(pattern, text)
    doubling = "\n".join(f"r{at}: r{at + 1} r{at + 1}" for at in range(35))
    for other in ('start: "(" start ")" | "x"', "start: unknown", f'start: r0\n{doubling}\nr35: "x"', "%ignore WS"):
        assert input_pattern("lark", other) is None


def test_a_random_models_input_to_a_custom_tool_follows_its_grammar(serve, tmp_path):
    served = serve(tiny.checkpoint(tmp_path / "model", template=template("qwen")))
    for seed in range(3):
        choice = {"type": "custom", "name": "patch"}
        streamed = events(
            create(served, "Go.", tools=[PATCH], tool_choice=choice, temperature=1, seed=seed, stream=True)
        )
        (item,) = streamed[-1]["response"]["output"]
        assert item["type"] == "custom_tool_call" and re.fullmatch(input_pattern("lark", EDITS), item["input"])
        assert "".join(event.get("delta", "") for event in streamed) == item["input"]


@pytest.mark.parametrize(
    ("written", "expected", "output"),
    [
        (call("patch", {"input": "BEGIN\n+ a\nEND"}), {"type": "custom_tool_call", "input": "BEGIN\n+ a\nEND"}, "Ok."),
        (call("clock__sleep", {}), {"type": "function_call", "namespace": "clock", "name": "sleep"}, "Ok."),
        (
            call("shell", {"commands": ["ls"]}),
            {"type": "shell_call", "action": {"commands": ["ls"]}},
            [{"stdout": "Ok."}],
        ),
    ],
)
def test_each_kind_of_tool_makes_the_round_trip_in_one_session(serve, script, shown, written, expected, output):
    served = serve()
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH, CLOCK]}
    items = [added, *said("Go."), {"type": "configuration_update", "reasoning": {"effort": "low"}}]
    tools = [{"type": "shell"}, {"type": "web_search"}]
    script(written)
    first = create(served, items, tools=tools).json()
    (item,) = first["output"]
    assert item.items() >= expected.items() and first["evoke"]["ignored_tools"] == ["web_search"]
    thought = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"}
    result = {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": output}
    script("Done.")
    resent = create(served, [*items, thought, item, result], tools=tools).json()
    prompt = shown()
    assert resent["evoke"]["session"] == first["evoke"]["session"] and written in prompt and "Ok." in prompt
    script("Done.")
    create(served, [result], tools=tools, previous_response_id=first["id"])
    assert shown() == prompt


def test_references_stand_for_stored_items_until_their_response_is_deleted(serve, tmp_path, script, shown):
    folder = tiny.checkpoint(tmp_path / "model", template=THINKING)
    tools = [{"type": "function", "parameters": {}, **FUNCTION}]
    script(REPLY)
    first = create(serve(folder), "Go.", tools=tools).json()
    served = serve(folder)
    result = {"type": "function_call_output", "call_id": first["output"][2]["call_id"], "output": "Cold."}
    items = [*said("Go."), *({"type": "item_reference", "id": item["id"]} for item in first["output"]), result]
    assert create(served, items, tools=tools).json()["evoke"]["session"] == first["evoke"]["session"]
    assert "Let me look." in shown() and "Oslo" in shown()
    served.client.responses.delete(first["id"])
    assert "is not found" in create(served, items, tools=tools).json()["error"]["message"]


def test_a_compaction_item_stands_for_the_history_before_it(serve, script, shown):
    served = serve()
    script("We were counting crates.")
    (item,) = create(served, [*said("Count.", "One."), {"type": "compaction_trigger"}]).json()["output"]
    assert item["type"] == "compaction"
    create(served, [*said("Count."), item])
    assert "We were counting crates." in shown()


def test_a_response_is_created_before_its_turn_begins_and_events_come_while_it_waits(serve, monkeypatch):
    monkeypatch.setattr(responses, "_CREATED_SECONDS", 0.02)
    monkeypatch.setattr(responses, "_PROGRESS_SECONDS", 0.02)
    served = serve(hot_bytes=1 << 20)
    whole_tier = served.rig.info().hot_capacity_tokens
    for fields, last in (({}, "response.incomplete"), ({"sources": ["absent.txt"]}, "response.failed")):
        holder = served.rig.session(budget=whole_tier).start_asking("Go on.", 10**7, remember=False, ignore_eos=True)
        until(lambda: served.rig.info().leases)
        headers = {"X-Evoke-Session": "s"} if fields else {}
        body = {"input": "Hi.", "max_output_tokens": 2, "stream": True} | fields
        with served.http.stream("POST", "/v1/responses", json=body, headers=headers) as response:
            found = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
            early = [next(found) for _ in range(4)]
            holder.close()
            streamed = [*early, *found]
        assert [event["type"] for event in early] == ["response.created", *["response.in_progress"] * 3]
        assert streamed[-1]["type"] == last and streamed[-1]["response"]["id"] == early[0]["response"]["id"]
        assert [event["sequence_number"] for event in streamed] == list(range(len(streamed)))


def test_a_websocket_is_refused_with_the_status_that_makes_clients_fall_back(serve):
    served = serve()
    assert (
        served.http.get("/v1/responses", headers={"Connection": "Upgrade", "Upgrade": "websocket"}).status_code == 426
    )
    with pytest.raises(openai.BadRequestError, match="needs a name"):
        served.client.responses.create(model="any", input="Go.", tools=[{"type": "custom"}])
