"""Tokenizes tool definitions, tool calls and tool results.

The model's own chat template writes them if it can. Otherwise a prompt stands in, which docs/agents.md shows.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evoke_client.errors import InputError
from evoke_dist.api.history import ChatMessage, ToolCall
from evoke_dist.blocks.keys import Tokens
from evoke_dist.model.markups import PYTHON_CALLS, Members
from evoke_dist.model.replies import CALL_TAG, THINK_END, parse_reply
from evoke_dist.model.template import ChatTemplate, TokenizedMessage
from evoke_dist.model.translator import Translator

_STAND_IN_PROMPT = """\
You can call these tools:
<tools>
{listed}
</tools>
To call a tool, reply in this form:
{form.opening}the tool's name{form.middle}{{"a parameter": "its value"}}{form.ending}
Its result comes back in the next message. If you need no tool, answer in plain words."""
_STAND_IN_RESULTS = "Here is the result:\n{}\n\nWhat do you conclude?"
_QUESTION, _RESULT, _NAME = "QuestionProbe", "ResultProbe", "NameProbe"
_USER = {"role": "user", "content": _QUESTION}
_CALL = ToolCall("", _NAME, '{"ArgumentProbe": 1}')
_JSON_ARGUMENTS = r'\{\s*"ArgumentProbe":\s*1\s*\}'


class CallFormat(NamedTuple):
    """Calls are written as: `opening`, name, `middle`, arguments, then `between` and the next name, or `ending`."""

    opening: str
    middle: str
    ending: str
    between: str | None  # None if a message can have only one call
    is_native: bool = True
    members: Members | None = None  # how arguments are written, if not as a JSON object
    lists_tools: bool = True  # whether the template does. Otherwise the system prompt must


_STAND_IN = CallFormat(
    '<tool_call>\n{"name": "',
    '", "arguments": ',
    "}\n</tool_call>",
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    False,
    None,
    False,
)


@functools.lru_cache(64)
def call_format(template: ChatTemplate) -> CallFormat:
    """The template's own format, if it writes calls that can be parsed, and the model can be shown the tools."""
    markup, tools = template.markup, json.dumps([probe_tool(_NAME)])
    try:
        one, lists_tools = _probe_calls(template, 1), _NAME in _native_preamble(template, None, tools)
        reply = template.decode(template.rendered_tokens(one).tolist())
        if not parse_reply(Translator(markup, tools).translate(reply, True) if markup else reply, [_NAME])[1]:
            return _STAND_IN
    except Exception:  # a template can raise any exception
        return _STAND_IN
    variants = markup.members if markup else ()
    members = next((each for each in variants if _probe_member(each) in one), None)
    parts = re.compile(f"{_NAME}|{re.escape(_probe_member(members)) if members else _JSON_ARGUMENTS}")
    if len(parts.split(one)) != 3:  # no grammar for it can be made, so one has the model write JSON
        return _STAND_IN._replace(is_native=True, lists_tools=True) if markup and lists_tools else _STAND_IN
    if not lists_tools and not (markup and markup.read):
        return _STAND_IN
    opening, middle, ending = parts.split(one)
    if markup and markup.call_head:
        opening, middle = markup.call_head
    form = CallFormat(opening, middle, ending, None, True, members, lists_tools)
    with contextlib.suppress(Exception):
        _, _, between, _, _ = parts.split(_probe_calls(template, 2))
        return form._replace(between=between)
    return form


def _probe_calls(template: ChatTemplate, count: int) -> str:
    """What the model would write for this many calls, without reasoning or a token that ends the reply."""
    call = ChatMessage("assistant", "", calls=tuple(_CALL._replace(id=str(id)) for id in range(count)))
    text = _exchange(template, call, blank_results(call), is_native=True)[0].text.removeprefix(template.reply_prefix)
    for token in template.markup.end_tokens if template.markup else ():
        text = text.removesuffix(token)
    return text.rpartition(template.markup.thought[1] if template.markup else THINK_END)[2].lstrip()


def _probe_member(members: Members) -> str:
    return f"{members.before}ArgumentProbe{members.middle}1{members.after}"


def probe_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}


def blank_results(call: ChatMessage) -> list[ChatMessage]:
    return [ChatMessage("tool", "", call_id=each.id) for each in call.calls]


def preamble(template: ChatTemplate, system: str | None, tools: str | None) -> Tokens:
    return template.rendered_tokens(preamble_text(template, system, tools))


def preamble_text(template: ChatTemplate, system: str | None, tools: str | None) -> str:
    """Renders the system prompt and tools. Tools that the template puts in a user message get a message alone."""
    if not tools:
        return template.preamble_text(system)
    if (form := call_format(template)).lists_tools:
        with _template_errors():
            return _native_preamble(template, system, tools)
    return template.preamble_text(_with_tool_prompt(system, tools, form))


def exchange(template: ChatTemplate, call: ChatMessage, results: Sequence[ChatMessage]) -> list[TokenizedMessage]:
    """Tokenizes an assistant's tool calls together with their results, because the framing of each depends on all."""
    with _template_errors():
        return _exchange(template, call, results, call_format(template).is_native)


def conversation_text(
    template: ChatTemplate, system: str | None, tools: str | None, sent: Sequence[ChatMessage]
) -> str | None:
    """A whole conversation as the template renders it, with the generation prompt. None if the template refuses it."""
    form = call_format(template.undated) if tools or any(each.calls for each in sent) else _STAND_IN
    is_native = form.is_native
    system = system if form.lists_tools else _with_tool_prompt(system, tools, form)
    messages = [{"role": "system", "content": template.masked(system)}] if system else []
    for at, each in enumerate(sent):
        if each.calls:
            results = list(
                itertools.takewhile(lambda later: later.role == "tool", itertools.islice(sent, at + 1, None))
            )
            contents = [template.masked(result.text) for result in results]
            messages += (_native_messages if is_native else _stand_in_messages)(template, each, results, contents)
        elif each.role != "tool":
            messages.append({"role": each.role, "content": template.masked(each.text)})
    try:
        return template.render(
            messages, template.masked_json(tools) if tools and form.lists_tools else None, prompt=True
        )
    except Exception:  # for example, it wants the roles to alternate
        return None


def _with_tool_prompt(system: str | None, tools: str | None, form: CallFormat) -> str | None:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in json.loads(tools or "[]"))
    return "\n\n".join(filter(None, (system, _STAND_IN_PROMPT.format(listed=listed, form=form)))) if tools else system


def _native_preamble(template: ChatTemplate, system: str | None, tools: str) -> str:
    messages = [*([{"role": "system", "content": template.masked(system)}] if system else []), _USER]
    start = template.render(messages, template.masked_json(tools)).rpartition(_QUESTION)[0]
    opener = template.openers["user"]
    return start.removesuffix(opener) if start.endswith(opener) else start + template.closers["user"]


def _exchange(
    template: ChatTemplate, call: ChatMessage, results: Sequence[ChatMessage], is_native: bool
) -> list[TokenizedMessage]:
    def rendered(contents: Sequence[str]) -> str:
        messages = (_native_messages if is_native else _stand_in_messages)(template, call, results, contents)
        return template.render([_USER, *messages]).partition(_QUESTION + template.closers["user"])[2]

    probes = [f"{_RESULT}{number}x" for number in range(len(results))]
    opener, closer = template.openers["assistant"], template.closers["assistant"]
    head, *between = re.split(rf"{_RESULT}\d+x", probed := rendered(probes))
    alone = rendered([])
    called = alone if head.startswith(alone) else _through(head, closer, template)
    if len(between) != len(results) or not all(template.masked(each.name) in called for each in call.calls):
        raise ValueError("it ignores them")
    ending = between[-1] if between else ""
    if (
        is_native and template.markup and template.markup.has_results_inside and closer not in ending
    ):  # the next message is framed by itself
        ending += closer
    opener, closer = opener * called.startswith(opener), closer * called.endswith(closer)
    text = called.removeprefix(opener).removesuffix(closer)
    framed = [template.enclose("assistant", opener, text, closer, is_markup=True)]
    openers = [head[len(called) :], *between]
    for at, result in enumerate(results):  # a template may quote or escape a result
        before, after = probed.split(probes[at])
        text = rendered([*probes[:at], result.text, *probes[at + 1 :]]).removeprefix(before).removesuffix(after)
        framed.append(template.enclose("tool", openers[at], text, ending * (at == len(results) - 1)))
    return framed


def _through(head: str, closer: str, template: ChatTemplate) -> str:
    """The assistant's part of the text before the first result."""
    if closer in head or not template.markup or not template.markup.call_tags:
        return head[: head.index(closer) + len(closer)]
    tag = template.markup.call_tags[1]
    return head[: head.rindex(tag) + len(tag)]


def _native_messages(
    template: ChatTemplate, call: ChatMessage, results: Sequence[ChatMessage], contents: Sequence[str]
) -> list[dict[str, Any]]:
    # Mistral's template writes the ids, and requires 9 characters.
    ids = {it.id: it.id if len(it.id) == 9 and it.id.isalnum() else f"call{at:05}" for at, it in enumerate(call.calls)}
    functions = [
        {"name": template.masked(it.name), "arguments": template.masked_json(it.arguments)} for it in call.calls
    ]
    arguments_type = _arguments_type(template.undated)
    if arguments_type is str:
        functions = [each | {"arguments": json.dumps(each["arguments"], ensure_ascii=False)} for each in functions]
    calls = [
        {"id": ids[each.id], "type": "function", "function": function}
        for each, function in zip(call.calls, functions, strict=True)
    ]
    answers = [
        {"role": "tool", "tool_call_id": ids[result.call_id or ""], "content": content}
        for result, content in zip(results, contents, strict=False)
    ]
    reply = {"role": "assistant", "content": template.masked(call.text), "tool_calls": calls}
    if not arguments_type and template.markup is PYTHON_CALLS:
        reply = {"role": "assistant", "content": template.masked(call.text) + _python_calls(functions)}
    elif _leaves_calls_to_content(template.undated):
        reply = _stand_in_messages(template, call, (), ())[0]
    return [reply, *answers]


def _python_calls(functions: list[dict[str, Any]]) -> str:
    calls = []
    for function in functions:
        given = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in function["arguments"].items())
        calls.append(f"{function['name']}({', '.join(given)})")
    assert PYTHON_CALLS.call_tags
    return f"[{', '.join(calls)}]".join(PYTHON_CALLS.call_tags)


@functools.lru_cache(64)
def _arguments_type(template: ChatTemplate) -> type | None:
    """What a call's arguments must be given as: DeepSeek's templates take text. None if it does not write calls."""
    for arguments in (dict[str, Any](), "{}"):
        calls = [{"id": "call00000", "type": "function", "function": {"name": _NAME, "arguments": arguments}}]
        with contextlib.suppress(TypeError):
            if _NAME in template.render([_USER, {"role": "assistant", "content": "", "tool_calls": calls}]):
                return type(arguments)
    return None


@functools.lru_cache(64)
def _leaves_calls_to_content(template: ChatTemplate) -> bool:
    """SmolLM3's template tells the model to write calls between tags, but does not write those of a history."""
    return not _arguments_type(template) and CALL_TAG in template.render([_USER], [probe_tool(_RESULT)])


def _stand_in_messages(
    template: ChatTemplate, call: ChatMessage, _: Sequence[ChatMessage], contents: Sequence[str]
) -> list[dict[str, Any]]:
    opening, middle, ending, *_others = _STAND_IN
    arguments = (json.dumps(json.loads(each.arguments), ensure_ascii=False) for each in call.calls)
    calls = (f"{opening}{it.name}{middle}{own}{ending}" for it, own in zip(call.calls, arguments, strict=True))
    reply = {"role": "assistant", "content": template.masked("\n".join(filter(None, (call.text, *calls))))}
    answer = {"role": "user", "content": _STAND_IN_RESULTS.format("\n\nHere is the next result:\n".join(contents))}
    return [reply, answer] if contents else [reply]


@contextlib.contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise any exception
        raise InputError(f"this model's chat template cannot take these tools or tool calls: {error}") from None
