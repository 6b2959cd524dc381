"""Rewrites a reply from its family's markup into `<think>` and JSON calls, as it is generated.

So stop strings, the log and every API deal with one form. A call is written once it is whole, since only then are its
arguments' types known. One that is cut, or cannot be read, stays as the model wrote it.
"""

import functools
import json
from typing import Any

from evoke_dist.model.call_readers import Call, typed
from evoke_dist.model.markups import Markup
from evoke_dist.model.replies import CALL_TAG, THINK, THINK_END

_REASONING = ("reasoning_content", "thinking")  # as response templates name it


class Translator:
    def __init__(self, markup: Markup, tools: str | None) -> None:
        from transformers.utils.chat_parsing import ResponseParser  # only an engine imports transformers

        self._markup = markup
        self._tools = tools
        listed = json.loads(tools) if tools and not markup.read else None  # by which transformers casts arguments
        self._parser: ResponseParser | None = ResponseParser(markup.response_template(), prefix="", tools=listed)
        self._call = ""  # the text of the call that is open
        self._pending = ""
        self._has_output = False
        self._shows_reasoning = True

    def begin(self, prompt_end: str, has_grammar: bool) -> None:
        """A prompt may begin the reasoning. If it does so with `<think>`, grammars and the reply's text know that."""
        opening = self._markup.thought[0]
        if not prompt_end.rstrip().endswith(opening.rstrip()):
            return
        if opening == THINK:
            self.translate(opening, is_last=False)
        elif not has_grammar:
            self._pending = self.translate(opening, is_last=False)

    def translate(self, piece: str, is_last: bool) -> str:
        if not self._parser:
            return piece
        written, self._pending = [self._pending], ""
        try:
            written += [self._written(event, is_cut=False) for event in self._parser.feed(piece)]
            if is_last:
                written += [self._written(event, is_cut=True) for event in self._parser.finalize()[1]]
        except ValueError:  # a tokenizer's own response template has failed on a call
            self._parser = None
            return "".join(written) + self._call + piece
        return "".join(written)

    def _written(self, event: dict[str, Any], is_cut: bool) -> str:
        if event["field"] == "tool_calls":
            text = self._of_call(event, is_cut)
        elif event["field"] in _REASONING:
            text = self._of_reasoning(event, is_cut)
        else:
            text = event.get("text", "")
        self._has_output |= bool(text.strip())
        return text

    def _of_reasoning(self, event: dict[str, Any], is_cut: bool) -> str:
        """Only a reply's start can be reasoning. Later on, `<think>` is text, and other reasoning is left out."""
        if event["type"] == "region_open":
            self._shows_reasoning = not self._has_output or self._markup.thought[0] == THINK
        marks = {"region_open": THINK, "region_close": "" if is_cut else THINK_END}
        return marks.get(event["type"], event.get("text", "")) if self._shows_reasoning else ""

    def _of_call(self, event: dict[str, Any], is_cut: bool) -> str:
        if event["type"] != "region_close":
            self._call += event.get("text", "")
            return ""
        opening, closing = self._markup.call_tags or ("", "")
        text = opening + self._call + ("" if is_cut else closing)
        self._call = ""
        try:
            calls = self._markup.read(text) if self._markup.read else _parsed_calls(event["value"])
            written = "".join(map(self._as_json, calls))
            written.encode()  # fails on half a surrogate pair
        except (ValueError, KeyError, TypeError, RecursionError):
            return text
        return written or text

    def _as_json(self, call: Call) -> str:
        """Raises KeyError if there is no such tool."""
        arguments, parameters = call.arguments, self._parameters[call.name]
        if any(members.quote == "" for members in self._markup.members):
            arguments = {name: typed(text, name, parameters) for name, text in arguments.items()}
        fields = json.dumps({"name": call.name, "arguments": arguments}, ensure_ascii=False, allow_nan=False)
        return f"{CALL_TAG}\n{fields}\n</tool_call>"

    @functools.cached_property
    def _parameters(self) -> dict[str, dict[str, Any]]:
        functions = (tool["function"] for tool in json.loads(self._tools or "[]"))
        return {function["name"]: function.get("parameters") or {} for function in functions}


def _parsed_calls(value: Any) -> list[Call]:
    functions = (each["function"] for each in (value if isinstance(value, list) else [value]))
    return [Call(function["name"], function["arguments"]) for function in functions]
