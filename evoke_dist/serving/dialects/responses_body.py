"""The request of OpenAI's Responses API."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Required

from fastapi import Request
from pydantic import Field
from typing_extensions import TypedDict

from evoke_dist.api import limits
from evoke_dist.api.history import ChatMessage
from evoke_dist.errors import InputError
from evoke_dist.serving.backend import Defaults
from evoke_dist.serving.chat import ChatRequest
from evoke_dist.serving.dialects.fields import ANY_OBJECT, Body, Chatting, Items, Json, warn_once
from evoke_dist.serving.files import FileReader
from evoke_dist.serving.history import SYSTEM_ROLES, Offer, Tool, tool_call
from evoke_dist.serving.stored_replies import StoredReply

_TEXTS = ("input_text", "output_text", "text", "refusal")


class Part(TypedDict, total=False):
    type: Required[str]
    text: str
    refusal: str
    filename: str | None
    file_data: str | None


class Item(TypedDict, total=False):
    type: str
    role: Literal["system", "developer", "user", "assistant"]
    content: Items[Part] | str | None
    call_id: str
    name: str
    arguments: str
    output: Items[Part] | str


class ToolBody(TypedDict, total=False):
    type: Required[str]
    name: str
    description: str | None
    parameters: Json | None
    strict: bool | None


class NamedTool(Body):
    type: Literal["function"]
    name: str


class Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    content: Json | None = Field(alias="schema", default=None)
    strict: bool | None = None


class Text(Body):
    harmless = ("verbosity",)
    format: Format = Format()


class Reasoning(Body):
    harmless = ("summary", "generate_summary")
    effort: str | None = None


class ResponsesBody(Chatting):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"background": (False,), "conversation": (), "prompt": ()}
    harmless = ("model", "service_tier", "truncation", "stream_options")
    input: Items[Item] | str
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int = 2048
    tools: Items[ToolBody] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = Field(default_factory=list)
    top_logprobs: int = 0
    metadata: Json = Field(default_factory=dict)
    user: Any = None

    def translate(
        self, request: Request, defaults: Defaults, files: FileReader, previous: StoredReply | None
    ) -> tuple[ChatRequest, list[str]]:
        """Also returns the system messages that a later response inherits. `instructions` are not among them."""
        given = list(self._messages(files))
        own = [each.text for _, each in itertools.takewhile(lambda each: each[1].role in SYSTEM_ROLES, given)]
        system = own or (previous.system if previous else [])
        first = [ChatMessage("system", text) for text in (self.instructions or "", *system)]
        first += [previous.message] if previous else []
        if len(given) == len(own):
            raise InputError("input must have a user's message or a tool's result")
        choice, form, effort = self.tool_choice, self.text.format, self.reasoning.effort
        mode, name = (choice, None) if isinstance(choice, str) else ("required", choice.name)
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        chat = self.chat_request(
            request,
            defaults,
            ("input", [*((0, each) for each in first), *given[len(own) :]]),
            Offer(list(self._tools()), mode, name, self.parallel_tool_calls),
            self.max_output_tokens,
            None if form.type == "text" else form.content or ANY_OBJECT,
            None if effort is None else effort != "none",
            self.user,
            logprobs=self.top_logprobs if wants_logprobs else None,
        )
        return dataclasses.replace(chat, previous=previous.place if previous else None, is_stored=self.store), system

    def echoed(self) -> Json:
        """The fields that a response repeats."""
        names = {"instructions", "previous_response_id", "store", "max_output_tokens", "tools", "tool_choice"}
        fields = self.model_dump(include=names | {"parallel_tool_calls", "metadata", "temperature", "top_p"})
        return fields | {"text": self.text.model_dump(by_alias=True, exclude_none=True)}

    def _tools(self) -> Iterator[Tool]:
        for tool in self.tools:
            if tool["type"] != "function":
                warn_once(f"the tool type {tool['type']!r:.80}")
            elif not tool.get("name"):
                raise InputError("each function in tools needs a name")
            else:
                yield Tool(tool["name"], tool.get("description"), tool.get("parameters"), tool.get("strict"))

    def _messages(self, files: FileReader) -> Iterator[tuple[int, ChatMessage]]:
        """An assistant's text and the calls after it are separate items, but one message."""
        items: list[Item] = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        limits.check_messages(len(items))
        spoken = (each for each in enumerate(items) if each[1].get("type") != "reasoning")
        for is_reply, run in itertools.groupby(spoken, lambda each: _is_reply(each[1])):
            try:
                if is_reply:
                    at, parts = (first := list(run))[0][0], [item for _, item in first]
                    text = "".join(_text(item.get("content"), at) for item in parts)
                    calls = (tool_call(it["call_id"], it["name"], it["arguments"]) for it in parts if "role" not in it)
                    yield at, ChatMessage("assistant", text, calls=tuple(calls))
                for at, item in () if is_reply else run:
                    yield from ((at, message) for message in _sent(item, at, files))
            except KeyError as error:
                raise InputError(f"an item of input lacks its {error}") from None


def _is_reply(item: Item) -> bool:
    return item.get("role") == "assistant" or item.get("type") == "function_call"


def _sent(item: Item, at: int, files: FileReader) -> Iterator[ChatMessage]:
    if (kind := item.get("type", "message")) == "function_call_output":
        yield ChatMessage("tool", _text(item["output"], at, files), call_id=item["call_id"])
        return
    if kind != "message":
        raise InputError(f"input[{at}] has the type {kind!r:.40}, which is not supported")
    content = item["content"] or ""
    if attached := [] if isinstance(content, str) else [part for part in content if part["type"] == "input_file"]:
        yield from (files.message(part.get("filename"), part.get("file_data")) for part in attached)
        content = [part for part in content if not isinstance(part, str) and part["type"] != "input_file"]
    if (text := _text(content, at)).strip() or not attached:
        yield ChatMessage(item["role"], text)


def _text(content: list[Part] | str | None, at: int, files: FileReader | None = None) -> str:
    """With `files`, a file's text stands in its place."""

    def text_of(part: Part) -> str:
        if files and part["type"] == "input_file":
            return files.message(part.get("filename"), part.get("file_data")).text
        if part["type"] not in _TEXTS:
            raise InputError(f"input[{at}] has a part of type {part['type']!r:.40}: only text and files are read")
        return part.get("text") or part.get("refusal", "")

    return content if isinstance(content, str) else "\n".join(map(text_of, content or ()))
