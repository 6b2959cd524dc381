"""Each family's tool calls and reasoning, on its real chat template as the trl package has it."""

import functools
import json
import random
import re

import jsonschema
import pytest

from evoke_client.api.requests import Question
from evoke_client.errors import InputError
from evoke_dist.api.history import ChatMessage, ToolCall, ToolChoice
from evoke_dist.model import tools
from evoke_dist.model.detokenizer import Detokenizer
from evoke_dist.model.grammar_rules import tried_rules
from evoke_dist.model.grammars import GrammarCompiler
from evoke_dist.model.replies import ReplyParser, parse_reply
from evoke_dist.model.template import ChatTemplate
from evoke_dist.model.translator import Translator
from tests.serving.test_real_templates import tokenizer_with

NAMES = [
    "qwen3_5_think",
    "qwen3_5_nothink",
    "qwen3_coder",
    "qwen3_vl",
    "nemotron_3_nano",
    "glm4moe",
    "glm4_7",
    "gptoss",
]
NAMES += ["gemma4", "gemma4_v10", "lfm2", "lfm2_2_5_v3", "deepseekv3_v4", "deepseekv3_v5", "mistral_medium_3_5"]
NAMES += ["olmo3_instruct"]
PLACE = {"type": "object", "properties": {"row": {"type": "integer", "minimum": 0, "maximum": 9}}, "required": ["row"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "maxLength": 40},
        "day": {"type": "string", "format": "date"},
        "digits": {"type": "string", "pattern": "^[0-9]{2}$"},
        "is-dry": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/place"},
        "size": {"enum": ["1", "large", 2]},
        "tags": {"type": "array", "items": {"enum": ["a, b:", "c"]}, "maxItems": 2},
    },
    "required": ["code", "place", "size"],
    "additionalProperties": False,
    "$defs": {"place": PLACE},
}
ARGUMENTS = {"code": "  if a['é'] < \"b\":\n\tpass\n", "digits": "12", "is-dry": True, "note": None}
ARGUMENTS |= {"place": {"row": 3}, "size": "1", "tags": ["a, b:", "c"]}
TOOLS = json.dumps(
    [
        {"type": "function", "function": {"name": "edit-file", "description": "Edits.", "parameters": SCHEMA}},
        tools.probe_tool("stop"),
    ]
)
KINDS = ("reasoning", "content", "arguments")
CALLS = (ToolCall("a", "edit-file", json.dumps(ARGUMENTS)), ToolCall("b", "stop", "{}"))


@functools.cache
def template_of(name, is_special=True):
    return ChatTemplate(name, tokenizer_with(name, is_special))


@functools.cache
def compiler_of(template):
    return GrammarCompiler(template.tokenizer, template.tokenizer.get_vocab_size(), template.end_tokens)


def reply_of(template, tokens, prompt_end=""):
    """The pieces of text that an engine sends for these tokens."""
    translator = template.markup and Translator(template.markup, TOOLS)
    if translator:
        translator.begin(prompt_end, False)
    detokenizer = Detokenizer(template.reply_tokenizer, (), translator=translator)
    return [*(detokenizer.push(id) for id in tokens if id not in template.end_tokens), detokenizer.finish()]


def parsed(pieces):
    """The reasoning, the content and the calls. A stream and the whole text must agree."""
    parser, names = ReplyParser(["edit-file", "stop"]), ["edit-file", "stop"]
    deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish()
    reasoning, content, arguments = ("".join(it.text for it in deltas if it.kind == kind) for kind in KINDS)
    whole, calls = parse_reply("".join(pieces), names)
    assert (content, arguments) == (whole, "".join(given for _, given in calls))
    return reasoning, content, [(name, json.loads(given)) for name, given in calls]


def written(template, calls):
    """The tokens that the template has for these calls after its generation prompt."""
    message = ChatMessage("assistant", "", calls=calls)
    text = tools.exchange(template, message, tools.blank_results(message))[0].text
    return template.rendered_tokens(text.removeprefix(template.reply_prefix).rpartition("</think>")[2]).tolist()


@pytest.mark.parametrize("name", NAMES)
def test_calls_that_a_template_writes_are_parsed_back(name):
    template = template_of(name)
    form = tools.call_format(template)
    assert form.is_native and "Edits." in tools.preamble_text(template, None, TOOLS)
    calls = CALLS if form.between else CALLS[:1]
    assert bool(form.between) == (name != "gptoss")
    expected = [(call.name, json.loads(call.arguments)) for call in calls]
    assert parsed(reply_of(template, written(template, calls))) == ("", "", expected)
    cut = "".join(reply_of(template, written(template, CALLS[:1])[:-25]))
    parser = ReplyParser(["edit-file"])
    assert parser.finish(cut)[0].kind == "content" or parser.is_call_cut


@pytest.mark.parametrize(
    ("name", "is_special"), [*((name, True) for name in NAMES), *((name, False) for name in ("glm4_7", "qwen3_coder"))]
)
def test_whatever_a_grammar_allows_is_a_call_that_follows_its_schema(name, is_special):
    template, chosen = template_of(name, is_special), random.Random(0)
    compiler, choice = compiler_of(template), ToolChoice(required=True, name="edit-file", strict=("edit-file",))
    draft = compiler.draft(Question("?"), template, TOOLS, choice)
    compiled = compiler.compile(draft, tried_rules(draft.formats)[0])
    opened = template.opens_reasoning
    for _ in range(4):
        matcher, tokens = compiled.deep_copy(), template.rendered_tokens("Hm.</think>" * opened).tolist()
        assert matcher.consume_tokens(tokens)
        while not matcher.is_accepting():
            allowed = [id for id, bias in enumerate(matcher.compute_logit_bias()) if bias]
            closing = [id for id in allowed if template.is_special(id)] if len(allowed) > 500 else []
            tokens.append(chosen.choice(closing if closing and chosen.random() < 0.2 else allowed))
            assert matcher.consume_token(tokens[-1]) and len(tokens) < 999
        _, content, [(called, arguments)] = parsed(
            ["<think>" * opened, *reply_of(template, tokens, "<think>" * opened)]
        )
        assert (content, called) == ("", "edit-file")
        jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe", "glm4_7", "gemma4_v10"])
@pytest.mark.parametrize("strict", [(), ("edit-file",)])
def test_a_grammar_allows_calls_as_the_template_writes_them(name, strict):
    template, arguments = (
        template_of(name),
        {"code": "a <b>\n", "digits": "07", "is-dry": False, "place": {"row": 3}, "size": 2},
    )
    compiler = compiler_of(template)
    draft = compiler.draft(Question("?"), template, TOOLS, ToolChoice(strict=strict))
    text = template.tokenizer.decode(
        written(template, (CALLS[0]._replace(arguments=json.dumps(arguments)), CALLS[1])), False
    )
    text = "</think>" * template.opens_reasoning + "Well." + text.replace("{row:3}", '{"row": 3}')
    matcher = compiler.compile(draft, tried_rules(draft.formats)[0]).deep_copy()
    assert matcher.consume_tokens(
        [it for it in template.rendered_tokens(text).tolist() if it not in template.end_tokens]
    )
    assert matcher.is_accepting()


def test_a_tool_without_arguments_can_be_required():
    template = template_of("qwen3_coder")
    compiler = compiler_of(template)
    draft = compiler.draft(Question("?"), template, TOOLS, ToolChoice(required=True, name="stop"))
    matcher = compiler.compile(draft, tried_rules(draft.formats)[0]).deep_copy()
    assert matcher.consume_tokens(written(template, CALLS[1:])) and matcher.is_accepting()


def test_a_strict_schema_that_a_format_cannot_hold_is_refused():
    template, listed = template_of("glm4_7"), TOOLS.replace('"additionalProperties": false', '"minProperties": 4')
    with pytest.raises(InputError, match=r"'edit-file' cannot be enforced.*minProperties"):
        compiler_of(template).draft(Question("?"), template, listed, ToolChoice(strict=("edit-file",)))


HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("name", "prompt_end", "text", "content", "calls"),
    [
        ("gptoss", "", f"{HARMONY}final<|message|>Use to=functions.stop<|return|>", "Use to=functions.stop", []),
        ("gptoss", "", f"{HARMONY}commentary to=functions.stop <|constrain|>json<|message|>{{}}", "", [("stop", {})]),
        ("gemma4", "", "<|channel>thought\nHm.<channel|>So.<|tool_call>call:stop{}<tool_call|>", "So.", [("stop", {})]),
        ("gemma4", "<|channel>thought\n", "Hm.<channel|>So.", "So.", []),
        ("mistral_medium_3_5", "", "[THINK]Hm.[/THINK]So.", "So.", []),
        ("glm4_7", "", "<think>Hm.</think><tool_call>stop</tool_call>So.", "So.", [("stop", {})]),
        ("glm4_7", "", "<think>Hm.</think><tool_call>other</tool_call>", "<tool_call>other</tool_call>", []),
    ],
)
def test_reasoning_is_told_from_the_answer(name, prompt_end, text, content, calls):
    template = template_of(name)
    assert parsed(reply_of(template, template.rendered_tokens(text).tolist(), prompt_end)) == ("Hm.", content, calls)


def test_a_tokenizers_own_response_template_reads_a_format_that_is_not_known():
    tokenizer = tokenizer_with("qwen3_coder")
    tokenizer.chat_template = re.sub("(</?)tool_call>", r"\1use>", tokenizer.chat_template).replace(
        "<function=", "<do="
    )
    member = r"<parameter=(?P<key>[^>]+)>\n(?P<value>.*?)\n</parameter>"
    call = {"open_pattern": r"<use>\n<do=(?P<name>[^>]+)>", "close": "</use>", "repeats": True, "content": "xml-inline"}
    call |= {"content_args": {"tag_pattern": member}}
    call |= {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": call, "content": {}}}
    template, arguments = ChatTemplate("other", tokenizer), {"code": "7", "is-dry": True}
    assert tools.call_format(template).is_native
    tokens = written(template, (CALLS[0]._replace(arguments=json.dumps(arguments)),))
    assert parsed(reply_of(template, tokens)) == ("", "", [("edit-file", arguments)])
