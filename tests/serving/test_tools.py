"""Tool calls, with templates that write them as each family's does, and a scripted model."""

import json

import pytest
import torch

from evoke_dist.engine.executor import executor
from evoke_dist.engine.kv.working_set import WorkingSet
from tests import tiny
from tests.oracle import Oracle

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALLS = {
    "qwen": '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
    "llama": '{"name": "weather", "parameters": {"city": "Oslo"}}',
    "mistral": '[{"name": "weather", "arguments": {"city": "Oslo"}}]',
}


def template(family):
    call = (
        CALLS[family]
        .replace("weather", "{{ c.function.name }}")
        .replace('{"city": "Oslo"}', "{{ c.function.arguments | tojson }}")
    )
    result = {
        "qwen": "{% if messages[loop.index0 - 1].role != 'tool' %}<|im_start|>user{% endif %}{{ '\\n' }}"
        "<result>{{ m.content }}</result>"
        "{% if loop.last or messages[loop.index].role != 'tool' %}<|im_end|>\n{% endif %}",
        "llama": "<|im_start|>ipython\n{{ m.content | tojson }}<|im_end|>\n",
        "mistral": "<|endoftext|>{{ m.content }}, for {{ m.tool_call_id | length }}<|endoftext|>",
    }[family]
    return (
        "<|im_start|>system\nBe brief.{% if tools %} Tools: {{ tools | tojson }}{% endif %}<|im_end|>\n"
        f"{{% for m in messages %}}{{% if m.role == 'tool' %}}{result}{{% else %}}<|im_start|>{{{{ m.role }}}}\n"
        f"{{{{ m.content or '' }}}}{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}<|im_end|>\n"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def called(*cities):
    calls = [
        {
            "id": f"call_{city:_>4}",
            "type": "function",
            "function": {"name": "weather", "arguments": json.dumps({"city": city})},
        }
        for city in cities
    ]
    return {"role": "assistant", "tool_calls": calls}


@pytest.mark.parametrize("family", CALLS)
def test_a_call_makes_the_round_trip_through_the_models_own_template(
    serve, tmp_path, script, sampled, monkeypatch, family
):
    folder = tiny.checkpoint(tmp_path / "model", template=template(family))
    served, oracle, messages = serve(folder), Oracle(folder), [{"role": "user", "content": tiny.text(200)}]
    unscripted = executor.sample
    script(CALLS[family])
    streamed = [chunk.choices[0].delta for chunk in served.chat(messages, 99, tools=TOOLS, stream=True)]
    script(CALLS[family])
    (choice,) = served.chat(messages, 99, tools=TOOLS).choices
    monkeypatch.setattr(executor, "sample", unscripted)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.arguments) == (
        "tool_calls",
        None,
        '{"city": "Oslo"}',
    )
    assert [(delta.content, delta.tool_calls[0].function.name) for delta in streamed] == [(None, "weather")]

    result = {"role": "tool", "tool_call_id": call.id, "content": 'It is "cold".'}
    response = served.chat([*messages, choice.message, result], tools=TOOLS)
    assert response.usage.prompt_tokens_details.cached_tokens > 200
    assert len(served.sessions()) == 2
    parallel = [
        *messages,
        called("Oslo", "Riga"),
        *(result | {"tool_call_id": id} for id in ("call_Oslo", "call_Riga")),
    ]
    sampled.clear()
    served.chat(parallel, tools=TOOLS)
    for each in parallel[1]["tool_calls"]:
        each["function"]["arguments"] = json.loads(each["function"]["arguments"])
    prompt = oracle.tokenizer.apply_chat_template(parallel, TOOLS, add_generation_prompt=True, return_dict=True)[
        "input_ids"
    ]
    torch.testing.assert_close(sampled[0], oracle.logits(prompt)[-1], atol=1e-3, rtol=0)


def test_a_result_is_never_attended_to_without_its_call(serve, tmp_path, monkeypatch):
    served, shown, extend = serve(tiny.checkpoint(tmp_path / "model", template=template("qwen"))), [], WorkingSet.extend
    messages = [{"role": "user", "content": "Go."}]
    for city, text in (("Oslo", "The zebra code is 4711."), ("Riga", tiny.text(2000))):
        messages += [called(city), {"role": "tool", "tool_call_id": f"call_{city}", "content": text}]
    monkeypatch.setattr(
        WorkingSet, "extend", lambda self, new, *a, **k: shown.append(new) or extend(self, new, *a, **k)
    )
    served.chat(messages, 1, extra={"budget": 600}, tools=TOOLS)
    assert any("Riga" in part.span.text for part in max(shown, key=len))
    response = served.chat(
        [*messages, {"role": "user", "content": "What is the zebra code?"}], extra={"budget": 600}, tools=TOOLS
    )
    recalled = "".join(block["text"] for block in response.evoke["recalled"])
    assert "4711" in recalled and "Oslo" in recalled


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"Let me look.\n{CALLS['qwen']}\n{CALLS['qwen']}", "Let me look.", 2),
        ('weather{"city": "Oslo"}weather{"city": "Riga"}', "", 2),
        (f"{CALLS['llama']}; {CALLS['llama']}", "", 2),
        ('{"name": "Oslo"}', '{"name": "Oslo"}', 0),
        (CALLS["qwen"][:30], CALLS["qwen"][:30], 0),
        ("[1] says so. ", "[1] says so. ", 0),
    ],
)
def test_only_whole_calls_of_offered_tools_are_calls_and_none_is_streamed_as_text(text, content, count):
    found, calls = tool_calls.split(text, ["weather"])
    assert (found, len(calls)) == (content, count)
    assert max(tool_calls.streamable_length(text[:end], ["weather"]) for end in range(len(text) + 1)) <= len(content)
