"""Finds the system prompt and each tool in a rendered preamble, so that a long one can be recalled in parts."""

import itertools
import json
import operator

from evoke_dist.documents.formats import find_outline
from evoke_dist.documents.outline import Outline, Section
from evoke_dist.model import tools as tool_text
from evoke_dist.model.template import ChatTemplate, TokenizedMessage

SYSTEM_TITLE = "system prompt"  # a tool's section has the tool's name as its title, and the template's text has none
_MAX_OPENER_TOKENS = 16
_PROBES = ("FirstToolProbe", "OtherToolProbe")


def split_preamble(template: ChatTemplate, system: str | None, tools: str | None) -> tuple[TokenizedMessage, Outline]:
    """The message's header is the start of the template's own text, which holds the attention sinks."""
    text, sections = tool_text.preamble_text(template, system, tools), list[Section]()
    if system and (start := text.find(written := template.masked(system).strip())) >= 0:
        inner = (section.shifted(start) for section in find_outline(written, None).sections)
        sections += Section(start, start, start + len(written), SYSTEM_TITLE), *inner
    if tools:
        sections += _tool_sections(template, text, [tool["function"]["name"] for tool in json.loads(tools)])
    sections.sort(key=lambda section: (section.start, -section.end))
    before = template.rendered_tokens(text[: sections[0].start if sections else None].rstrip(" "))
    framed = template.rendered_message(text, min(max(len(before), 1), _MAX_OPENER_TOKENS))
    shifted = (section.shifted(len(framed.text) - len(text)) for section in sections)
    return framed, Outline(tuple(shifted), first_line=None)


def _tool_sections(template: ChatTemplate, text: str, names: list[str]) -> list[Section]:
    """Two probe tools show what the template writes before each tool's name, and after the last tool."""
    probed = tool_text.preamble_text(template, None, json.dumps([tool_text.probe_tool(name) for name in _PROBES]))
    head, rest = probed.split(_PROBES[0], 1)
    between, tail = rest.split(_PROBES[1], 1)
    lead = head[len(head) - _common_length(head[::-1], between[::-1]) :]
    after = tail[_common_length(between, tail) :]
    found, at = list[tuple[int, str]](), 0
    for name in names:
        if (start := text.find(lead + json.dumps(template.masked(name), ensure_ascii=False)[1:-1], at)) >= 0:
            found.append((start, name))
            at = start + len(lead)
    end = text.rfind(after[:16], at)  # a template may go on with the system prompt
    ends = [*(start for start, _ in found[1:]), end if end >= 0 else len(text)]
    return [Section(start, start, end, name, whole=True) for (start, name), end in zip(found, ends, strict=False)]


def _common_length(text: str, other: str) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, text, other)))
