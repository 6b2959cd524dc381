"""Splits a reply into reasoning, content and tool calls, as a whole or while it is generated.

It reads calls in Qwen's, Llama 3's and Mistral's formats. A reply's text has no special tokens but MARKS.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple

import regex

THINK, THINK_END = "<think>", "</think>"
CALL_TAG = "<tool_call>"
MARKS = frozenset({THINK, THINK_END, CALL_TAG, "</tool_call>"})

_SEPARATORS = r"(?:\s|;|</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)*"
_NAMED = r"(?P<name>[\w.-]+)(?:\[ARGS\])?(?=\{)"  # Mistral's newer format
# What comes before a call's arguments, if its name comes first. The first part is the end of the call before it.
_HEAD = regex.compile(
    rf'(?:\s*(?:,\s*"id":\s*"\w*"\s*)?\}}\s*,?)?{_SEPARATORS}(?:\[\s*)?'
    rf'(?:\{{\s*"name":\s*"(?P<name>[^"]*)",\s*"(?:arguments|parameters)":\s*(?=\{{)|{_NAMED})'
)
_JSON_MARKS = re.compile(r'\\.?|["{}]', re.DOTALL)


class Delta(NamedTuple):
    """The text of a `call` is the tool's name. `arguments` continue the last call."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class ReplyParser:
    """Content never has a part of a tool call in it. A call is streamed from the moment that its name is known."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self._names = tool_names
        named = "".join(rf"|{regex.escape(name)}[{{\[]" for name in tool_names)
        self._call_start = regex.compile(
            rf'\s*(?:(?:\[\s*)?\{{\s*"(?:name|type|arguments|parameters)"|\[TOOL_CALLS\]|<\|python_tag\|>{named})'
        )
        self._state: Callable[[], Iterator[Delta]] = self._start
        self._rest = ""  # not parsed yet
        self._calls_text = ""  # everything after the content
        self._streamed_calls = self._depth = 0
        self._in_string = self._is_trimmed = False
        self.has_whole_calls = False  # known after `finish`

    def feed(self, piece: str) -> list[Delta]:
        self._rest += piece
        self._calls_text += piece * bool(self._calls_text)
        return self._advance()

    def finish(self, piece: str = "") -> list[Delta]:
        """If any call is malformed or unknown, those that have not been streamed yet are content."""
        self._rest += piece
        self._calls_text += piece * bool(self._calls_text)
        deltas = self._advance(until=(self._call_head, self._arguments))
        if self._state == self._reasoning:
            return deltas + [Delta("reasoning", self._rest.strip())] * bool(self._rest.strip())
        calls = _whole_calls(self._calls_text, self._names)
        self.has_whole_calls = bool(calls)
        if self._state == self._arguments:
            deltas += self._arguments()
        for name, arguments in calls[self._streamed_calls :]:
            deltas += Delta("call", name), Delta("arguments", arguments)
        return deltas + [Delta("content", self._rest)] * bool(self._rest and not calls and not self._streamed_calls)

    def _advance(self, until: Collection[object] = ()) -> list[Delta]:
        deltas, state = list[Delta](), None
        while self._state != state and self._state not in until:
            state = self._state
            deltas += (delta for delta in state() if delta.text)
        return deltas

    def _take(self, length: int) -> str:
        taken, self._rest = self._rest[:length], self._rest[length:]
        return taken

    def _start(self) -> Iterator[Delta]:
        if (text := self._rest.lstrip()).startswith(THINK):
            self._rest, self._state, self._is_trimmed = text.removeprefix(THINK), self._reasoning, True
        elif not THINK.startswith(text):
            self._state = self._first_content
        yield from ()

    def _reasoning(self) -> Iterator[Delta]:
        self._trim()
        yield Delta("reasoning", self._take(_length_before(self._rest, THINK_END)))
        if (text := self._rest.lstrip()).startswith(THINK_END):
            self._rest, self._state, self._is_trimmed = text.removeprefix(THINK_END), self._first_content, True

    def _first_content(self) -> Iterator[Delta]:
        """Llama's and Mistral's calls have no tag, and are the whole reply."""
        self._trim()
        found = self._call_start.match(self._rest, partial=True) if self._names else None
        if self._rest and not found:
            self._state = self._content
        elif found and not found.partial:
            self._calls_text, self._state = self._rest, self._call_head
        yield from ()

    def _content(self) -> Iterator[Delta]:
        yield Delta("content", self._take(_length_before(self._rest, CALL_TAG) if self._names else len(self._rest)))
        if self._rest.lstrip().startswith(CALL_TAG):
            self._calls_text, self._state = self._rest, self._call_head

    def _call_head(self) -> Iterator[Delta]:
        found = _HEAD.match(self._rest, partial=True)
        if found and not found.partial and found["name"] in self._names:
            self._take(found.end())
            self._streamed_calls, self._state = self._streamed_calls + 1, self._arguments
            yield Delta("call", found["name"])
        elif not found or not found.partial:
            self._state = lambda: iter(())  # only `finish` can tell what this is

    def _arguments(self) -> Iterator[Delta]:
        end = len(self._rest)
        for mark in _JSON_MARKS.finditer(self._rest):
            self._in_string ^= mark[0] == '"'
            self._depth += 0 if self._in_string else {"{": 1, "}": -1}.get(mark[0], 0)
            if mark[0] == "\\":  # the escaped character is still to come
                end = mark.start()
            elif not self._depth:
                end, self._state = mark.end(), self._call_head
                break
        yield from [Delta("arguments", self._take(end))] * bool(end)

    def _trim(self) -> None:
        if self._is_trimmed:
            self._rest = self._rest.lstrip()
            self._is_trimmed = not self._rest


def parse_reply(text: str, tool_names: Collection[str]) -> tuple[str, list[tuple[str, str]]]:
    """Returns a whole reply's content, and each call's name and arguments."""
    deltas = ReplyParser(tool_names).finish(text)
    names, arguments = ([delta.text for delta in deltas if delta.kind == kind] for kind in ("call", "arguments"))
    return "".join(delta.text for delta in deltas if delta.kind == "content"), list(zip(names, arguments, strict=True))


def _length_before(text: str, tag: str) -> int:
    """The length of the text before the tag, or before what may become it, without white space at its end."""
    if (at := text.find(tag)) < 0:
        at = next((len(text) - size for size in range(len(tag), 0, -1) if text.endswith(tag[:size])), len(text))
    return len(text[:at].rstrip())


def _whole_calls(text: str, names: Collection[str]) -> list[tuple[str, str]]:
    calls, at = list[tuple[str, str]](), 0
    try:
        while (at := regex.match(_SEPARATORS, text, pos=at).end()) < len(text):
            named = regex.match(_NAMED, text, pos=at)
            value, at = json.JSONDecoder().raw_decode(text, named.end() if named else at)
            found = [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
            calls += [_parse_call(each, names) for each in found]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []
    return calls


def _parse_call(fields: dict[str, Any], names: Collection[str]) -> tuple[str, str]:
    arguments = fields.get("arguments", fields.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if fields["name"] not in names or not isinstance(arguments, dict):
        raise ValueError("not a call")
    (text := json.dumps(arguments, ensure_ascii=False)).encode()  # fails on half a surrogate pair
    return fields["name"], text
