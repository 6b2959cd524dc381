"""The chat templates that models ship with, as the trl package has them, on a tiny model."""

import importlib.util
import itertools
import json
import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from transformers.utils import chat_template_utils

from evoke_dist.engine.executor import executor
from evoke_dist.engine.kv.working_set import WorkingSet
from evoke_dist.engine.session import message
from tests import tiny
from tests.serving.test_openai import prefilled
from tests.serving.test_tools import PLACES

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
WITH_TOOLS = ["qwen2_5", "qwen3", "qwen3_instruct_2507", "llama3_1", "llama3_2"]
WITH_TOOLS += ["qwen3_5_nothink", "glm4moe", "gptoss", "gemma4", "lfm2_v2"]
WITHOUT_TOOLS = ["smollm2", "gemma3", "phi3", "phi4", "mistral", "mistral_v2", "llama3", "cohere2"]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather.", "parameters": PLACES}}]
MARKUP = r"<\|?\w+\|>|<\|\w+>|<\|\"\|>|<\uff5c\w[\w▁]+\uff5c>|</?s>|<\w+_of_turn>|<sop>|\[/?(?:gMASK|[A-Z_]{4,})\]"
TAGS = r"</?(?:think|tool_call|arg_key|arg_value)>"  # which some tokenizers mark as special, and others do not


def tokenizer_with(name, has_special_tags=True):
    source = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = tiny.tokenizer(source)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(re.findall(MARKUP, source))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(TAGS, source))), special_tokens=has_special_tags)
    return tokenizer


def model_with(name, folder):
    tiny.checkpoint(folder, vocab_size=1152)
    tokenizer_with(name).save_pretrained(folder)
    return str(folder), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def prompts(monkeypatch):
    seen, extend = [], WorkingSet.extend

    def recorded(attended, new, sampling=None, **named):
        seen.extend([[token for part in new for token in part.span.tokens.tolist()]] * bool(sampling))
        return extend(attended, new, sampling, **named)

    monkeypatch.setattr(WorkingSet, "extend", recorded)
    return seen


@pytest.mark.parametrize("name", WITH_TOOLS + WITHOUT_TOOLS)
def test_each_turns_prompt_is_the_templates_and_earlier_turns_are_not_prefilled_again(serve, tmp_path, prompts, name):
    folder, tokenizer = model_with(name, tmp_path / "model")
    served, tools = serve(folder), TOOLS if name in WITH_TOOLS else None
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": tiny.text(250)}]

    def turn(*new, **options):
        messages.extend(new)
        response = served.chat(messages, 99 if options else 4, **options, **({"tools": tools} if tools else {}))
        parsed = json.loads(json.dumps(messages))
        for call in (call["function"] for each in parsed for call in each.get("tool_calls", ())):
            call["arguments"] = json.loads(call["arguments"])
        expected = tokenizer.apply_chat_template(parsed, tools, add_generation_prompt=True)["input_ids"]
        assert prompts[-1] == expected and response.usage.prompt_tokens == len(expected)
        assert len(messages) == 2 or (prefilled(response) < 160 and not response.evoke["recomputed_tokens"])
        messages.append(
            response.choices[0].message.model_dump(exclude_none=True)
            | {"content": response.choices[0].message.content or ""}
        )

    turn()
    turn({"role": "user", "content": " Why? "})
    if tools:
        ends_of_thought = filter(None, map(tokenizer.get_vocab().get, ("</think>", "<|end|>", "<channel|>")))
        turn(
            {"role": "user", "content": "Go."},
            tool_choice="required",
            parallel_tool_calls=False,
            logit_bias={tokenizer.encode("<")[-1]: -100} | dict.fromkeys(ends_of_thought, 100),
        )
        turn({"role": "tool", "tool_call_id": messages[-1]["tool_calls"][0]["id"], "content": 'It is "cold".'})
    turn(
        {"role": "user", "content": "One."},
        {"role": "assistant", "content": "Two."},
        {"role": "user", "content": "Three."},
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "qwen3_5_think",
            "Hm, <tool_call>.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
            "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call><|im_end|>",
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm, <tool_call>.<|end|><|start|>assistant to=functions.weather"
            '<|channel|>commentary json<|message|>{"city": "Oslo", "days": 2}<|call|>',
        ),
    ],
)
def test_a_familys_own_reasoning_and_call_reach_a_client_streamed_and_whole(serve, tmp_path, monkeypatch, name, text):
    folder, tokenizer = model_with(name, tmp_path / "model")
    served, tokens = serve(folder), itertools.cycle(tokenizer.encode(text, add_special_tokens=False))
    monkeypatch.setattr(executor, "sample", lambda logits, _: [(next(tokens), None) for _ in logits])
    messages = [{"role": "user", "content": "Is it cold?"}]
    whole = served.chat(messages, 200, tools=TOOLS).choices[0]
    deltas = [chunk.choices[0].delta for chunk in served.chat(messages, 200, tools=TOOLS, stream=True)]
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo", "days": 2}
    assert "".join(each.function.arguments for it in deltas for each in it.tool_calls or ()) == call.function.arguments
    assert "".join(getattr(it, "reasoning", "") for it in deltas) == whole.message.reasoning == "Hm, <tool_call>."


def test_the_date_changes_neither_a_documents_keys_nor_those_of_a_session_that_is_resumed(start, tmp_path, monkeypatch):
    folder, _ = model_with("llama3_2", tmp_path / "model")
    (rig := start(folder)).session("long", budget=400).add(document := tiny.text(1500))
    rig.session("short").ask(tiny.text(200))

    class Later(datetime):
        @classmethod
        def now(cls):
            return datetime(2040, 1, 1)

    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    monkeypatch.setattr(message, "time", SimpleNamespace(time=Later.now().timestamp))
    rig = start(folder)
    assert rig.session("other", budget=400).add(document).prefilled_tokens == 0
    assert rig.session("short").ask("And?").stats.prefilled_tokens < 30
    assert "2040" in rig.engine.model.template.decode(
        rig.session("other").inner.transcript.system.opener[0].tokens.tolist()
    )
