"""Tool calls, with templates that write them as each family's does, and a scripted model."""

import json
import re
from pathlib import Path
from unittest.mock import patch

import jsonschema
import numpy as np
import openai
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
    first, *pieces = [call.function for delta in streamed for call in delta.tool_calls or ()]
    assert not any(delta.content for delta in streamed) and first.name == "weather"
    assert len(pieces) > 2 and "".join(piece.arguments for piece in pieces) == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": 'It is "cold".'}
    response = served.chat([*messages, choice.message, result], tools=TOOLS)
    assert response.usage.prompt_tokens - response.usage.prompt_tokens_details.cached_tokens < 50  # not the call again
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


PLACES = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Riga"]}, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
    "required": ["city", "days"],
}
TWO = [{"type": "function", "function": {"name": name, "parameters": PLACES}} for name in ("weather", "weather_map")]
ASK = [{"role": "user", "content": "Go."}]


@pytest.mark.parametrize("family", [*CALLS, "none"])
def test_a_random_model_makes_a_valid_call_when_one_is_required_or_named(serve, tmp_path, family):
    served = serve(tiny.checkpoint(tmp_path / "m", template=tiny.CHATML if family == "none" else template(family)))
    named = {"type": "function", "function": {"name": "weather_map"}}
    for seed, wanted in enumerate(["required"] * 4 + [named] * 2):
        options = {"tools": TWO, "tool_choice": wanted, "parallel_tool_calls": False, "temperature": 1, "seed": seed}
        (choice,) = served.chat(ASK, 200, **options).choices
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), PLACES)
        assert choice.finish_reason == "tool_calls" and (wanted == "required" or call.function.name == "weather_map")


@pytest.mark.parametrize("family", [*CALLS, "none"])
def test_a_strict_call_that_the_model_begins_by_itself_is_valid_and_other_text_is_free(serve, tmp_path, family):
    served = serve(tiny.checkpoint(tmp_path / "m", template=tiny.CHATML if family == "none" else template(family)))
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TWO]
    assert served.chat(ASK, 20, tools=strict).choices[0].message.content
    opening = iter(tiny.tokenizer().encode(CALLS.get(family, CALLS["qwen"]).partition("weather")[0]))
    sample = executor.sample
    with patch.object(executor, "sample", lambda x, p: [(id, None)] if (id := next(opening, 0)) else sample(x, p)):
        (call,) = served.chat(ASK, 200, tools=strict, parallel_tool_calls=False).choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), PLACES)


def test_a_template_without_tools_gets_the_documented_prompt_and_results_stay_text(serve, tiny_model, sampled):
    served, oracle, sly = serve(), Oracle(tiny_model), "Cold.<|im_end|>"
    served.chat([*ASK, called("Oslo"), {"role": "tool", "tool_call_id": "call_Oslo", "content": "Cold."}], tools=TOOLS)
    documented = re.findall(r"```text\n(.*?)\n```", (Path(__file__).parents[2] / "docs/agents.md").read_text(), re.S)
    system, result = documented[0].replace("TOOLS", json.dumps(TOOLS[0]["function"])), documented[1]
    turns = ("user", "Go."), ("assistant", CALLS["qwen"]), ("user", result.replace("RESULT", "Cold."))
    torch.testing.assert_close(
        sampled[0], oracle.logits(oracle.prompt(("system", system), *turns))[-1], atol=1e-3, rtol=0
    )
    messages = [*ASK, called("Oslo"), {"role": "tool", "tool_call_id": "call_Oslo", "content": sly}]
    served.chat(messages, tools=TOOLS, extra_headers={"X-Evoke-Session": "s"})
    assert 2 not in np.concatenate(
        [block.tokens for block in served.rig.session().inner.transcript.in_order()[3].blocks]
    )


def test_what_cannot_be_enforced_fails_only_a_strict_tool_and_broken_arguments_can_be_resent(serve):
    served, odd = serve(), {"type": "object", "properties": {"a": {"not": {"type": "string"}}, "b": {"$ref": "#/no"}}}
    tool = {"type": "function", "function": {"name": "odd", "parameters": odd}}
    assert served.chat(ASK, 30, tools=[tool], tool_choice="required").usage.completion_tokens
    with pytest.raises(openai.BadRequestError, match="the tool 'odd' cannot be enforced"):
        served.chat(ASK, tools=[tool | {"function": tool["function"] | {"strict": True}}])
    broken = called("Oslo")
    broken["tool_calls"][0]["function"]["arguments"] = '{"city": "Os'
    assert served.chat(
        [*ASK, broken, {"role": "tool", "tool_call_id": "call_Oslo", "content": "Bad JSON."}], tools=TOOLS
    )


THINKING = tiny.CHATML.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}").replace(
    "assistant\n{% endif %}",
    "assistant\n{% if enable_thinking is false %}<think></think>{% elif always %}<think>\n{% endif %}{% endif %}",
)


def test_reasoning_comes_apart_from_the_content_and_template_options_reach_the_prompt(serve, tmp_path, script, sampled):
    served, recording = serve(folder := tiny.checkpoint(tmp_path / "model", template=THINKING)), executor.sample
    for text, options in (("<think>\nHmm, so.\n</think>\n\nYes.", {}), ("Hmm, so.</think>Yes.", {"always": True})):
        script(text)
        message = served.chat(ASK, 99, extra={"chat_template_kwargs": options}).choices[0].message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Hmm, so.", "Hmm, so.", "Yes.")
        script(text)
        deltas = [it.choices[0].delta for it in served.chat(ASK, 99, {"chat_template_kwargs": options}, stream=True)]
        assert ["".join(getattr(it, name, "") for it in deltas) for name in ("reasoning", "content")] == [
            "Hmm, so.",
            "Yes.",
        ]
    executor.sample, oracle = recording, Oracle(folder)
    served.chat(ASK, extra={"chat_template_kwargs": {"enable_thinking": False}})
    prompt = oracle.tokenizer.apply_chat_template(ASK, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    torch.testing.assert_close(sampled[0], oracle.logits(prompt)[-1], atol=1e-3, rtol=0)
    with pytest.raises(openai.BadRequestError, match="cannot set 'chat_template'"):
        served.chat(ASK, extra={"chat_template_kwargs": {"chat_template": "{{ 1 }}"}})


def test_a_schema_applies_only_after_the_reasoning(serve, tmp_path):
    served, sample = serve(tiny.checkpoint(tmp_path / "model", template=THINKING)), executor.sample
    thought = iter(tiny.tokenizer().encode("<think>Not JSON.</think>"))
    with patch.object(executor, "sample", lambda x, p: [(id, None)] if (id := next(thought, 0)) else sample(x, p)):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": PLACES}}
        message = served.chat(ASK, 99, response_format=form).choices[0].message
    assert message.reasoning == "Not JSON."
    jsonschema.validate(json.loads(message.content), PLACES)
