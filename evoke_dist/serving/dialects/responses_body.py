"""The request of OpenAI's Responses API."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, cast

from fastapi import Request
from pydantic import Field

from evoke_client.api import limits
from evoke_client.errors import InputError
from evoke_dist.api.history import ChatMessage
from evoke_dist.serving.chat import ChatRequest
from evoke_dist.serving.dialects.fields import ANY_OBJECT, Body, Chatting, Items, Json
from evoke_dist.serving.dialects.responses_input import Item, added_tools, messages_of, type_of
from evoke_dist.serving.dialects.responses_tools import ToolBody, ToolSet, flat_name
from evoke_dist.serving.files import FileReader
from evoke_dist.serving.history import SYSTEM_ROLES, Offer
from evoke_dist.serving.parts import Sent
from evoke_dist.serving.running import Defaults
from evoke_dist.serving.stored_replies import StoredReply


class Translated(NamedTuple):
    chat: ChatRequest
    tools: ToolSet
    is_compaction: bool
    system: list[str]  # a later response inherits these two, but not `instructions` or `tools`
    added_tools: list[Any]


class NamedTool(Body):
    type: Literal["function", "custom", "shell", "apply_patch"]
    name: str | None = None
    namespace: str | None = None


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
    harmless = ("summary", "generate_summary", "context")
    effort: str | None = None


class ResponsesBody(Chatting):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"background": (False,), "conversation": (), "prompt": ()}
    harmless = ("model", "service_tier", "truncation", "stream_options", "client_metadata", "prompt_cache_retention")
    input: Items[Item] | str
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: Items[ToolBody] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = Field(default_factory=list)
    top_logprobs: int = 0
    metadata: Json = Field(default_factory=dict)
    user: Any = None

    def references(self) -> list[str]:
        """The ids of the stored items that `input` refers to."""
        items = self._items()
        limits.check_messages(len(items))
        return [item.get("id") or "" for item in items if type_of(item) == "item_reference"]

    def resolve(self, stored: Mapping[str, Json]) -> None:
        """Puts these items, by id, in the place of the references to them."""
        items = self._items()
        for at, item in enumerate(items):
            if type_of(item) == "item_reference":
                id = item.get("id") or ""
                if id not in stored:
                    raise InputError(f"the item_reference {id!r:.120} is not found: it has expired, or was not stored")
                items[at] = cast(Item, stored[id])

    def translate(
        self, request: Request, defaults: Defaults, files: FileReader, previous: StoredReply | None
    ) -> Translated:
        items = self._items()
        given = list(messages_of(items, files))
        own = [each.message.text for each in itertools.takewhile(lambda each: each.message.role in SYSTEM_ROLES, given)]
        if len(given) == len(own):
            raise InputError("input must have a user's message or a tool's result")
        system = own or (previous.system if previous else [])
        first = [ChatMessage("system", text) for text in (self.instructions or "", *system)]
        first += [previous.message] if previous else []
        added = [*(previous.added_tools if previous else ()), *added_tools(items)]
        tools = ToolSet([*self.tools, *added])
        is_compaction = type_of(items[-1]) == "compaction_trigger"
        form = self.text.format
        effort = self.reasoning.effort
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        chat = self.chat_request(
            request,
            defaults,
            ("input", [*(Sent(0, each) for each in first), *given[len(own) :]]),
            Offer() if is_compaction else self._offer(tools),
            self.max_output_tokens,
            None if form.type == "text" else form.content or ANY_OBJECT,
            None if effort is None else effort != "none",
            self.user,
            logprobs=self.top_logprobs if wants_logprobs else None,
        )
        chat = dataclasses.replace(chat, previous=previous.place if previous else None, is_stored=self.store)
        return Translated(chat, tools, is_compaction, system, added)

    def echoed(self) -> Json:
        """The fields that a response repeats."""
        names = {"instructions", "previous_response_id", "store", "max_output_tokens", "tools", "tool_choice"}
        fields = self.model_dump(include=names | {"parallel_tool_calls", "metadata", "temperature", "top_p"})
        if isinstance(self.tool_choice, NamedTool):
            fields["tool_choice"] = self.tool_choice.model_dump(exclude_none=True)
        return fields | {"text": self.text.model_dump(by_alias=True, exclude_none=True)}

    def _items(self) -> list[Item]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def _offer(self, tools: ToolSet) -> Offer:
        offered = list(tools.tools.values())
        choice = self.tool_choice
        if isinstance(choice, str):
            return Offer(offered, choice, None, self.parallel_tool_calls)
        name = flat_name(choice.namespace, choice.name or choice.type)
        return Offer(offered, "required", name, self.parallel_tool_calls)
