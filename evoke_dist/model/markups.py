"""How families mark their reasoning and tool calls, where that is not `<think>` and JSON, which replies.py reads."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from evoke_dist.model import call_readers
from evoke_dist.model.replies import CALL_TAG, THINK, THINK_END


@dataclass(frozen=True)
class Members:
    """Each argument is written as `before`, its name, `middle`, its value and `after`."""

    before: str
    middle: str
    after: str = ""
    separator: str = ""
    quote: str | None = None  # around a string, which is not escaped. None if strings are JSON's, as other values are
    is_sorted: bool = False


@dataclass(frozen=True, eq=False)
class Markup:
    sign: str  # a regex that finds it in a chat template
    call_tags: tuple[str, str] | None = None
    read: Callable[[str], list[call_readers.Call]] | None = None
    members: tuple[Members, ...] = ()  # its variants. There are none if the arguments are one JSON object
    thought: tuple[str, str] = (THINK, THINK_END)
    inner_tokens: tuple[str, ...] = ()  # other tokens that its reader needs to see
    end_tokens: tuple[str, ...] = ()  # that end a reply, although the template does not close a message with them
    has_results_inside: bool = False  # whether tools' results are part of the assistant's message
    after_thought: str = ""
    answer_opening: str = ""
    call_head: tuple[str, str] | None = None  # around a tool's name, if the model differs from its template in that
    fields: dict[str, Any] | None = None  # of a response template, if the tags do not say enough

    def response_template(self) -> dict[str, Any]:
        """For transformers' ResponseParser."""
        fields = {"reasoning_content": {"open": self.thought[0], "close": self.thought[1]}, "content": {}}
        if self.call_tags:
            fields["tool_calls"] = {"open": self.call_tags[0], "close": self.call_tags[1]}
        return {"start_anchor": "\0", "fields": self.fields or fields}

    def needs(self, token: str) -> bool:
        """Whether a reply's text must keep this special token."""
        patterns = json.dumps(self.fields, ensure_ascii=False).replace("\\", "")
        return token in " ".join((*self.thought, *(self.call_tags or ()), *self.inner_tokens, patterns))


_ASSISTANT = r"(?:<\|start\|>assistant)?"
_HARMONY_FIELDS = {
    "reasoning_content": {"open_pattern": rf"{_ASSISTANT}<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
    "answer": {
        "open_pattern": rf"{_ASSISTANT}<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>",
        "close": ["<|end|>", "<|return|>"],
    },
    "tool_calls": {"open_pattern": rf"{_ASSISTANT}(?:<\|channel\|>\w+)? ?to=functions\.", "close": "<|call|>"},
    "content": {},
}
_GLM_MEMBERS = Members("<arg_key>", "</arg_key><arg_value>", "</arg_value>", quote="")
_BAR = "\uff5c"  # DeepSeek's tokens have the full-width one
PYTHON_CALLS = Markup(
    r"<\|tool_(call|list)_start\|>|List of tools: \[",
    ("<|tool_call_start|>", "<|tool_call_end|>"),
    call_readers.read_python,
    (Members("", "=", separator=", "),),
)
_MARKUPS = (
    Markup(
        "<function=.*<parameter=",
        (CALL_TAG, "</tool_call>"),
        call_readers.read_xml,
        (Members("<parameter=", ">\n", "\n</parameter>\n", quote=""),),
    ),
    Markup(
        "<arg_key>",
        (CALL_TAG, "</tool_call>"),
        call_readers.read_glm,
        (replace(_GLM_MEMBERS, middle="</arg_key>\n<arg_value>", after="</arg_value>\n"), _GLM_MEMBERS),
        inner_tokens=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        end_tokens=("<|user|>", "<|observation|>"),
    ),
    Markup(
        r"<\|tool_call>call:",
        ("<|tool_call>", "<tool_call|>"),
        call_readers.read_gemma,
        (Members("", ":", separator=",", quote=call_readers.GEMMA_QUOTE, is_sorted=True),),
        thought=("<|channel>thought\n", "<channel|>"),
        inner_tokens=(call_readers.GEMMA_QUOTE,),
        end_tokens=("<|tool_response>",),
        has_results_inside=True,
    ),
    Markup(
        r"<\|channel\|>analysis",
        ("to=functions.", "<|call|>"),
        call_readers.read_harmony,
        thought=("<|channel|>analysis<|message|>", "<|end|>"),
        end_tokens=("<|call|>",),
        after_thought="<|start|>assistant",
        answer_opening="<|channel|>final<|message|>",
        call_head=("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"),
        fields=_HARMONY_FIELDS,
    ),
    Markup(
        "tool▁sep",
        (f"<{_BAR}tool▁calls▁begin{_BAR}>", f"<{_BAR}tool▁calls▁end{_BAR}>"),
        call_readers.read_deepseek,
        inner_tokens=tuple(f"<{_BAR}tool▁{name}{_BAR}>" for name in ("call▁begin", "sep", "call▁end")),
    ),
    PYTHON_CALLS,
    Markup(
        "<function_calls>",
        ("<function_calls>", "</function_calls>"),
        call_readers.read_python_lines,
        PYTHON_CALLS.members,
    ),
    Markup(r"\[THINK\]", thought=("[THINK]", "[/THINK]")),  # Mistral's calls are JSON
)


def find_markup(source: str, response_template: dict[str, Any] | None) -> Markup | None:
    """That of a chat template, or else the one that its tokenizer describes. None if replies.py needs no help."""
    for markup in _MARKUPS:
        if re.search(markup.sign, source, re.DOTALL):
            return markup
    if response_template and CALL_TAG not in source:
        return Markup("", fields=response_template["fields"])
    return None
