"""Splits a reply into reasoning, content and tool calls. A whole reply is parsed as a stream of one piece.

It reads calls in Qwen's, Llama 3's and Mistral's formats. A reply's text has no special tokens but MARKS.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

import regex

THINK = "<think>"
THINK_END = "</think>"
CALL_TAG = "<tool_call>"
MARKS = frozenset({THINK, THINK_END, CALL_TAG, "</tool_call>"})

_CALL_MARK = r"(?:<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)"
_OPENING = rf"\s*(?:{_CALL_MARK}\s*)*(?:\[\s*)?"
# A call whose name does not come first is read once its object is whole.
_OBJECT_START = regex.compile(
    rf'\s*(?:{_CALL_MARK}\s*)+(?:\[\s*)?(?P<brace>\{{)|{_OPENING}(?P<brace>\{{)\s*"(?:name|type|arguments|parameters)"'
)
_AFTER_CALL = regex.compile(r'[\s,;}\]]+|</tool_call>|"(?:id|type)":\s*"[\w-]*"')
_JSON_MARKS = re.compile(r'\\.?|["{}\x00-\x1f]', re.DOTALL)

Kind = Literal["reasoning", "content", "call", "arguments"]


class Delta(NamedTuple):
    """The text of a `call` is the tool's name. `arguments` continue the last call, and add up to a JSON object."""

    kind: Kind
    text: str


class ReplyParser:
    """A call is streamed from the moment that its name is known. What only looks like a call is content.

    Each state is a method that takes what it can from `_rest`. It decides only on text that no later piece can
    change, or at the reply's end, so every split of a reply gives the same result.
    """

    def __init__(self, tool_names: Collection[str]) -> None:
        self._names = frozenset(tool_names)
        name = f"(?P<name>{'|'.join(map(regex.escape, sorted(self._names)))})"
        json_head = rf'\{{\s*"name"\s*:\s*"{name}"\s*,\s*"(?:arguments|parameters)"\s*:\s*'
        self._head = regex.compile(rf"{_OPENING}(?:{json_head}|{name}(?:\[ARGS\])?)\{{")
        self._state: Callable[[], None] = self._start
        self._rest = ""  # not parsed yet
        self._deltas: list[Delta] = []
        self._fed_characters = 0
        self._is_ended = False
        self._object = _JsonObject()
        self._held = ""  # of an object that may be a call
        self._separator = ""  # between the content before a call and the content after it
        self._has_content = False
        self._has_call = False
        self.has_reasoning = False
        self.answer_start: int | None = None  # the index of the first character after the reasoning, once it is known
        self.is_call_cut = False  # whether the reply ended inside a call's arguments

    def feed(self, piece: str) -> list[Delta]:
        self._rest += piece
        self._fed_characters += len(piece)
        self._deltas = []
        before = None
        while before != (self._state, len(self._rest)):
            before = (self._state, len(self._rest))
            self._state()
        return self._deltas

    def finish(self, piece: str = "") -> list[Delta]:
        self._is_ended = True
        return self.feed(piece)

    def _start(self) -> None:
        text = self._rest.lstrip()
        if text.startswith(THINK):
            self._rest = text.removeprefix(THINK)
            self.has_reasoning = True
            self._state = self._before_reasoning
        elif self._is_ended or not THINK.startswith(text):
            self._begin_answer()

    def _before_reasoning(self) -> None:
        self._rest = self._rest.lstrip()
        if self._rest:
            self._state = self._reasoning

    def _reasoning(self) -> None:
        self._emit("reasoning", self._take_before(THINK_END))
        text = self._rest.lstrip()
        if text.startswith(THINK_END):
            self._rest = text.removeprefix(THINK_END)
            self._state = self._after_reasoning

    def _after_reasoning(self) -> None:
        self._rest = self._rest.lstrip()
        if self._rest:
            self._begin_answer()

    def _begin_answer(self) -> None:
        self.answer_start = self._fed_characters - len(self._rest)
        self._state = self._possible_call if self._names else self._plain_content

    def _plain_content(self) -> None:
        self._emit("content", self._take(len(self._rest)))

    def _content(self) -> None:
        self._emit("content", self._take_before(CALL_TAG))
        if self._rest.lstrip().startswith(CALL_TAG):
            self._state = self._possible_call
        elif self._is_ended and not self._has_call:
            self._plain_content()  # the white space at its end

    def _possible_call(self) -> None:
        """Llama's and Mistral's calls have no tag, so one may also begin the answer, or follow another call."""
        head = self._head.match(self._rest, partial=not self._is_ended)
        if head and head.partial:
            return
        if head:
            self._take(head.end() - 1)
            self._begin_call(head["name"])
            return
        start = _OBJECT_START.match(self._rest, partial=not self._is_ended)
        if start and start.partial:
            return
        if start:
            self._held = self._take(start.start("brace"))
            self._object = _JsonObject()
            self._state = self._whole_object
            return
        if self._rest.lstrip().startswith(CALL_TAG):
            self._emit("content", self._take(self._rest.index(CALL_TAG) + len(CALL_TAG)))
        self._state = self._content

    def _begin_call(self, name: str) -> None:
        self._emit("call", name)
        self._object = _JsonObject()
        self._state = self._arguments

    def _arguments(self) -> None:
        length, text = self._object.read(self._rest)
        self._take(length)
        self._emit("arguments", text)
        if self._object.is_closed:
            self._state = self._after_call
        elif self._is_ended:
            self.is_call_cut = True

    def _whole_object(self) -> None:
        length, _ = self._object.read(self._rest)
        self._held += self._take(length)
        if not self._object.is_closed and not self._is_ended:
            return
        call = _as_call(self._held[self._held.index("{") :], self._names)
        if call:
            self._emit("call", call[0])
            self._emit("arguments", call[1])
            self._state = self._after_call
        else:
            self._emit("content", self._held)
            self._state = self._content

    def _after_call(self) -> None:
        """Drops what closes a call, even if it is cut."""
        closing = _AFTER_CALL.match(self._rest, partial=True)
        if not closing:
            self._state = self._possible_call
        elif not closing.partial:
            self._take(closing.end())

    def _emit(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind == "content":
            text = self._separator + text
            self._separator = ""
            self._has_content = True
        elif kind == "call":
            self._separator = "\n" if self._has_content else ""
            self._has_call = True
        self._deltas.append(Delta(kind, text))

    def _take(self, length: int) -> str:
        taken = self._rest[:length]
        self._rest = self._rest[length:]
        return taken

    def _take_before(self, tag: str) -> str:
        """Takes the text before the tag, or before what may become it, but not the white space at its end."""
        end = self._rest.find(tag)
        if end < 0:
            sizes = () if self._is_ended else range(1, len(tag))
            end = len(self._rest) - max((size for size in sizes if self._rest.endswith(tag[:size])), default=0)
        return self._take(len(self._rest[:end].rstrip()))


class ReasoningSplitter:
    """Tells a reply's reasoning, with its tags, from its answer, and changes neither."""

    def __init__(self, first_piece: str) -> None:
        """`first_piece` is the reply's beginning, which the prompt holds."""
        self._parser = ReplyParser(())
        self._parser.feed(first_piece)
        self._released_characters = len(first_piece)
        self._held = ""

    def split(self, piece: str, is_last: bool) -> tuple[str, str]:
        """Returns the new reasoning and the new answer. It holds back text that may be the start of either."""
        parser = self._parser
        if parser.answer_start is not None:
            return "", piece
        (parser.finish if is_last else parser.feed)(piece)
        text = self._held + piece
        self._held = ""
        if parser.answer_start is not None:
            cut = parser.answer_start - self._released_characters
            return text[:cut], text[cut:]
        if parser.has_reasoning:
            self._released_characters += len(text)
            return text, ""
        self._held = text
        return "", ""


class _JsonObject:
    """Finds the end of an object that comes in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = False
        self.is_closed = False

    def read(self, text: str) -> tuple[int, str]:
        """Returns how much of the text belongs to it, and that text with the line breaks in strings escaped."""
        pieces = []
        copied = 0
        end = len(text)
        for mark in _JSON_MARKS.finditer(text):
            if mark[0] == "\\":  # the escaped character is still to come
                end = mark.start()
            elif mark[0] == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string and mark[0] < " ":
                pieces += [text[copied : mark.start()], json.dumps(mark[0])[1:-1]]
                copied = mark.end()
            elif not self._is_in_string and mark[0] in ("{", "}"):
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    self.is_closed = True
                    end = mark.end()
                    break
        return end, "".join(pieces) + text[copied:end]


def parse_reply(text: str, tool_names: Collection[str]) -> tuple[str, list[tuple[str, str]]]:
    """Returns a whole reply's content, and each call's name and arguments, which need not be valid JSON."""
    content = ""
    calls: list[tuple[str, str]] = []
    for delta in ReplyParser(tool_names).finish(text):
        if delta.kind == "content":
            content += delta.text
        elif delta.kind == "call":
            calls.append((delta.text, ""))
        elif delta.kind == "arguments":
            calls[-1] = (calls[-1][0], calls[-1][1] + delta.text)
    return content, calls


def _as_call(text: str, names: Collection[str]) -> tuple[str, str] | None:
    try:
        fields = json.loads(text, strict=False)
        arguments = fields.get("arguments", fields.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments, strict=False)
        if fields["name"] not in names or not isinstance(arguments, dict):
            return None
        written = json.dumps(arguments, ensure_ascii=False)
        written.encode()  # fails on half a surrogate pair
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return fields["name"], written
