"""Tools, their calls and their results, as the model's own chat template writes them."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from evoke_dist.api.requests import Said
from evoke_dist.blocks.keys import Tokens
from evoke_dist.errors import InputError
from evoke_dist.model.template import ChatTemplate, Framed

_ASKED, _RESULT = "QuestionProbe", "ResultProbe"
_USER = {"role": "user", "content": _ASKED}


def preamble(template: ChatTemplate, system: str | None, tools: str) -> Tokens:
    """Where a template puts the tools into the first user message, they become a user message of their own."""
    messages = [*([{"role": "system", "content": template.masked(system)}] if system else []), _USER]
    with _refusals():
        start = template.render(messages, _masked_json(template, tools)).rpartition(_ASKED)[0]
        if start == template.render(messages).rpartition(_ASKED)[0]:
            raise ValueError("it ignores them")
    opener = template.openers["user"]
    return template.rendered_tokens(
        start.removesuffix(opener) if start.endswith(opener) else start + template.closers["user"]
    )


def exchange(template: ChatTemplate, call: Said, results: Sequence[Said]) -> list[Framed]:
    """An assistant's calls and the results that follow, together, since each one's framing depends on the rest."""
    ids = {each.id: f"call{number:05}" for number, each in enumerate(call.calls)}  # nine characters, as Mistral demands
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
        whole = template.render(
            [_USER, {"role": "assistant", "content": template.masked(call.text), "tool_calls": calls}, *answers]
        )
        return whole.partition(_ASKED + template.closers["user"])[2]

    probes = [f"{_RESULT}{number}x" for number in range(len(results))]
    opener, closer = template.openers["assistant"], template.closers["assistant"]
    with _refusals():
        head, *between = re.split(rf"{_RESULT}\d+x", rendered(probes))
        alone = rendered([])
        called = alone if head.startswith(alone) else head[: head.index(closer) + len(closer)]
        if len(between) != len(results) or not all(template.masked(each.name) in called for each in call.calls):
            raise ValueError("it ignores them")
        opener, closer = opener * called.startswith(opener), closer * called.endswith(closer)
        text = called.removeprefix(opener).removesuffix(closer)
        framed, openers = (
            [template.enclose("assistant", opener, text, closer, is_markup=True)],
            [head[len(called) :], *between],
        )
        for at, result in enumerate(results):  # a template may quote or escape a result
            before, after = rendered(probes).split(probes[at])
            text = rendered([*probes[:at], result.text, *probes[at + 1 :]]).removeprefix(before).removesuffix(after)
            framed.append(template.enclose("tool", openers[at], text, between[-1] * (at == len(results) - 1)))
    return framed


def _masked_json(template: ChatTemplate, text: str) -> Any:
    return json.loads(template.masked(json.dumps(json.loads(text), ensure_ascii=False)))  # escapes could hide markup


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise whatever it likes
        raise InputError(f"this model's chat template cannot take these tools or tool calls: {error}") from None
