"""Parses tool calls in a reply, in Qwen's, Llama 3's or Mistral's format. The reply has no special tokens."""

import json
import re
import uuid
from collections.abc import Collection
from typing import Any

from evoke_dist.api.requests import ToolCall

_TAG = "<tool_call>"
_SEPARATORS = re.compile(r"(?:\s|;|</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)*")
_NAMED = re.compile(r"([\w.-]+)(?:\[ARGS\])?(?=\{)")  # Mistral's newer format


def streamable_length(text: str, names: Collection[str]) -> int:
    """The length of the prefix of a partial reply that cannot belong to a tool call, and so is safe to stream."""
    if not names:
        return len(text)
    start = text.lstrip()
    call_starts = ("{", "[", "<|python_tag|>", *(f"{name}{after}" for name in names for after in "{["))
    if any(start.startswith(each) or each.startswith(start) for each in call_starts):
        return 0
    if (at := text.find(_TAG)) < 0:
        at = next((len(text) - size for size in range(len(_TAG), 0, -1) if text.endswith(_TAG[:size])), len(text))
    return len(text[:at].rstrip())


def split(text: str, names: Collection[str]) -> tuple[str, list[ToolCall]]:
    """Splits a reply into text and tool calls. If any call is malformed or unknown, the whole reply is text."""
    at = content_end = streamable_length(text, names)
    calls: list[ToolCall] = []
    try:
        while (at := _skip_separators(text, at)) < len(text):
            named = _NAMED.match(text, at)
            value, at = json.JSONDecoder().raw_decode(text, named.end() if named else at)
            found = [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
            calls += [_parse_call(each, names) for each in found]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return text, []
    return (text[:content_end], calls) if calls else (text, [])


def _skip_separators(text: str, at: int) -> int:
    match = _SEPARATORS.match(text, at)
    return match.end() if match else at


def _parse_call(fields: dict[str, Any], names: Collection[str]) -> ToolCall:
    arguments = fields.get("arguments", fields.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if fields["name"] not in names or not isinstance(arguments, dict):
        raise ValueError("not a call")
    return ToolCall(f"call_{uuid.uuid4().hex[:24]}", fields["name"], json.dumps(arguments, ensure_ascii=False))
