"""The bodies of OpenAI's requests, and their translation into this package's types."""

import itertools
import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from evoke_dist.api import limits
from evoke_dist.api.requests import ChatMessage, History, ToolCall, check_text
from evoke_dist.errors import InputError
from evoke_dist.serving.fields import Items, Sampling, Strict

Pin = Annotated[bool, Field(validation_alias=AliasChoices("pin", "pinned"))]
Priority = Annotated[float, Field(gt=0)]
_SYSTEM = ("system", "developer")
_USER_CHARACTERS = 128


class Part(Strict):
    harmless = ("cache_control",)
    type: Literal["text"]
    text: str


class Function(Strict):
    harmless = ("parsed_arguments",)
    name: str
    arguments: str


class ToolCallBody(Strict):
    harmless = ("index",)
    id: str
    type: Literal["function"] = "function"
    function: Function

    def call(self) -> ToolCall:
        limits.check_json(f"the tool call {self.id!r:.80}", self.function.arguments.encode(errors="replace"))
        try:
            return ToolCall(self.id, self.function.name, json.dumps(json.loads(self.function.arguments or "{}")))
        except ValueError:
            raise InputError(f"the arguments of the tool call {self.id!r} are not valid JSON") from None


class Message(Strict):
    harmless = ("name", "refusal", "annotations", "reasoning_content", "reasoning")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Part] | str = ""
    tool_calls: Items[ToolCallBody] = Field(default_factory=list)
    tool_call_id: str | None = None
    pin: Pin = False
    priority: Priority = 1.0

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class FunctionDefinition(Strict):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"strict": (False,)}
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)


class Tool(Strict):
    type: Literal["function"]
    function: FunctionDefinition


class StreamOptions(Strict):
    harmless = ("include_obfuscation",)
    include_usage: bool = False


class Common(Sampling):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
        **dict.fromkeys(("n", "best_of"), (1,)),
        **dict.fromkeys(("logprobs", "echo", "store"), (False,)),
        "logit_bias": ({},),
        "suffix": ("",),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "parallel_tool_calls": (True,),
    }
    harmless = ("model", "metadata", "service_tier", "prompt_cache_key", "safety_identifier")
    user: Any = None  # only a label, so no value is refused
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Completion(Common):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]
    max_tokens: int = 16


class Chat(Common):
    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    max_tokens: int = 2048
    max_completion_tokens: int | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"
    scope: str = "recall"
    sources: Items[str] | None = None
    pin: Pin = False  # these two are for the last message
    priority: Priority = 1.0

    @property
    def offered(self) -> list[Tool]:
        return self.tools if self.tool_choice == "auto" else []

    def history(self) -> History:
        """Chat templates allow a system prompt only at the start, so a later one becomes a user message."""
        system = list(itertools.takewhile(lambda message: message.role in _SYSTEM, self.messages))
        sent, open_calls = list[ChatMessage](), set[str | None]()
        for at, message in enumerate(self.messages):
            role, last = "user" if message.role in _SYSTEM else message.role, at == len(self.messages) - 1
            if message.text.strip() or (last and role == "user"):
                check_text(message.text, f"messages[{at}]")
            if role == "tool" and message.tool_call_id not in open_calls:
                raise InputError(f"messages[{at}] answers no tool call of the message before it")
            if message.tool_calls and role != "assistant":
                raise InputError(f"messages[{at}] has tool calls, but is not the assistant's")
            open_calls = open_calls if role == "tool" else {each.id for each in message.tool_calls}
            pinned, priority = message.pin or (last and self.pin), message.priority * (self.priority if last else 1)
            calls = tuple(each.call() for each in message.tool_calls)
            sent += [ChatMessage(role, message.text, pinned, priority, calls, message.tool_call_id)] * (
                at >= len(system)
            )
        if not sent or sent[-1].role == "assistant":
            raise InputError("the last of the messages must be a user's or a tool's")
        tools = json.dumps([tool.model_dump(exclude_unset=True) for tool in self.offered]) if self.offered else None
        prompt = "\n\n".join(each.text for each in system if each.text.strip()) or None
        for text, what in ((prompt, "the system prompt"), (tools, "the list of tools")):
            check_text(text or "none", what)
        user = str(self.user)[:_USER_CHARACTERS] if isinstance(self.user, str | int) else ""
        return History(tuple(sent), prompt, tools, user=user.encode(errors="replace").decode() or None)
