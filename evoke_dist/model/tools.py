"""Tokenizes tool definitions, tool calls and tool results with the model's own chat template."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from evoke_dist.api.requests import ChatMessage
from evoke_dist.blocks.keys import Tokens
from evoke_dist.errors import InputError
from evoke_dist.model.template import ChatTemplate, TokenizedMessage

_QUESTION, _RESULT = "QuestionProbe", "ResultProbe"
_USER = {"role": "user", "content": _QUESTION}


def preamble(template: ChatTemplate, system: str | None, tools: str) -> Tokens:
    """Tokenizes the system prompt and tools. Tools that the template puts in a user message get a message alone."""
    messages = [*([{"role": "system", "content": template.masked(system)}] if system else []), _USER]
    with _template_errors():
        start = template.render(messages, _masked_json(template, tools)).rpartition(_QUESTION)[0]
        if start == template.render(messages).rpartition(_QUESTION)[0]:
            raise ValueError("it ignores them")
    if start.endswith(opener := template.openers["user"]):
        return template.rendered_tokens(start.removesuffix(opener))
    return template.rendered_tokens(start + template.closers["user"])


def exchange(template: ChatTemplate, call: ChatMessage, results: Sequence[ChatMessage]) -> list[TokenizedMessage]:
    """Tokenizes an assistant's tool calls together with their results, because the framing of each depends on all."""
    ids = {each.id: f"call{number:05}" for number, each in enumerate(call.calls)}  # Mistral requires 9 characters
    calls = [
        {
            "id": ids[each.id],
            "type": "function",
            "function": {"name": template.masked(each.name), "arguments": _masked_json(template, each.arguments)},
        }
        for each in call.calls
    ]

    def rendered(contents: Sequence[str]) -> str:
        answers = [
            {"role": "tool", "tool_call_id": ids[result.call_id or ""], "content": content}
            for result, content in zip(results, contents, strict=False)
        ]
        reply = {"role": "assistant", "content": template.masked(call.text), "tool_calls": calls}
        return template.render([_USER, reply, *answers]).partition(_QUESTION + template.closers["user"])[2]

    probes = [f"{_RESULT}{number}x" for number in range(len(results))]
    opener, closer = template.openers["assistant"], template.closers["assistant"]
    with _template_errors():
        head, *between = re.split(rf"{_RESULT}\d+x", rendered(probes))
        alone = rendered([])
        called = alone if head.startswith(alone) else head[: head.index(closer) + len(closer)]
        if len(between) != len(results) or not all(template.masked(each.name) in called for each in call.calls):
            raise ValueError("it ignores them")
        opener, closer = opener * called.startswith(opener), closer * called.endswith(closer)
        text = called.removeprefix(opener).removesuffix(closer)
        framed = [template.enclose("assistant", opener, text, closer, is_markup=True)]
        openers = [head[len(called) :], *between]
        for at, result in enumerate(results):  # a template may quote or escape a result
            before, after = rendered(probes).split(probes[at])
            text = rendered([*probes[:at], result.text, *probes[at + 1 :]]).removeprefix(before).removesuffix(after)
            framed.append(template.enclose("tool", openers[at], text, between[-1] * (at == len(results) - 1)))
    return framed


def _masked_json(template: ChatTemplate, text: str) -> Any:
    """Re-serialises the JSON before masking it, because a JSON escape could hide a special token."""
    return json.loads(template.masked(json.dumps(json.loads(text), ensure_ascii=False)))


@contextlib.contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise any exception
        raise InputError(f"this model's chat template cannot take these tools or tool calls: {error}") from None
