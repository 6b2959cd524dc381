"""Finds the system prompt and each tool in a rendered preamble, so that a long one can be recalled in parts."""

import itertools
import json
import operator
import re
from typing import Any

from evoke_dist.documents.formats import find_outline
from evoke_dist.documents.outline import Outline, Section
from evoke_dist.model import tools as tool_text
from evoke_dist.model.template import ChatTemplate, TokenizedMessage

SYSTEM_TITLE = "system prompt"  # a tool's section has the tool's name as its title, and the template's text has none
_MAX_OPENER_TOKENS = 16
_FIRST_LINE_CHARACTERS = 400
_LEAST_REST_CHARACTERS = 80  # a tool with less than this after its first line is one section
_PUNCTUATION = re.compile(r"(?:\\n|[^\w\s])+")
_PROBES = ("FirstToolProbe", "OtherToolProbe")


def split_preamble(template: ChatTemplate, system: str | None, tools: str | None) -> tuple[TokenizedMessage, Outline]:
    """The message's header is the start of the template's own text, which holds the attention sinks."""
    text, sections = tool_text.preamble_text(template, system, tools), list[Section]()
    if system and (start := text.find(written := template.masked(system).strip())) >= 0:
        inner = (section.shifted(start) for section in find_outline(written, None).sections)
        sections += Section(start, start, start + len(written), SYSTEM_TITLE), *inner
    if tools:
        sections += _tool_sections(template, text, [tool["function"] for tool in json.loads(tools)])
    sections.sort(key=lambda section: (section.start, -section.end))
    before = template.rendered_tokens(text[: sections[0].start if sections else None].rstrip(" "))
    framed = template.rendered_message(text, min(max(len(before), 1), _MAX_OPENER_TOKENS))
    shifted = (section.shifted(len(framed.text) - len(text)) for section in sections)
    return framed, Outline(tuple(shifted), first_line=None)


def _tool_sections(template: ChatTemplate, text: str, tools: list[dict[str, Any]]) -> list[Section]:
    """Two probe tools show what the template writes before each tool's name, and after the last tool."""
    probed = tool_text.preamble_text(template, None, json.dumps([tool_text.probe_tool(name) for name in _PROBES]))
    head, rest = probed.split(_PROBES[0], 1)
    between, tail = rest.split(_PROBES[1], 1)
    lead = head[len(head) - _common_length(head[::-1], between[::-1]) :]
    after = tail[_common_length(between, tail) :]
    found, at = list[tuple[int, dict[str, Any]]](), 0
    for tool in tools:
        if (start := text.find(lead + _in_json(template.masked(tool["name"])), at)) >= 0:
            found.append((start, tool))
            at = start + len(lead)
    end = text.rfind(after[:16], at)  # a template may go on with the system prompt
    ends = [*(start for start, _ in found[1:]), end if end >= 0 else len(text)]
    sections = []
    for (start, tool), end in zip(found, ends, strict=False):
        cut = start + _head_length(template, text[start:end], tool)
        edges = (start, cut, end) if end - cut >= _LEAST_REST_CHARACTERS else (start, end)
        sections += [Section(left, left, right, tool["name"], whole=True) for left, right in itertools.pairwise(edges)]
    return sections


def _head_length(template: ChatTemplate, written: str, tool: dict[str, Any]) -> int:
    """Of a tool's text up to the end of its description's first line. That is shown even when the rest is not."""
    line = tool.get("description", "").strip().partition("\n")[0][:_FIRST_LINE_CHARACTERS]
    length = 0
    for text in map(template.masked, (tool["name"], line)):
        form = _in_json(text) if _in_json(text) in written[length:] else text
        if form not in written[length:]:
            return min(length + len(text) + _LEAST_REST_CHARACTERS, len(written))
        length = written.index(form, length) + len(form)
    punctuation = _PUNCTUATION.match(written, length)  # one token may hold it together with the line's end
    return punctuation.end() if punctuation else length


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _common_length(text: str, other: str) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, text, other)))
