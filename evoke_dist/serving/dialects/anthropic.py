"""Anthropic's Messages API."""

import contextlib
import uuid
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any, ClassVar, Literal, Required

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field
from typing_extensions import TypedDict

from evoke_client.api import limits
from evoke_client.api.results import CountedReply
from evoke_client.errors import InputError
from evoke_dist.api.history import ChatMessage
from evoke_dist.api.internal import CountTokens
from evoke_dist.model.replies import Delta
from evoke_dist.serving.backend import Defaults, result_of
from evoke_dist.serving.chat import Answer, ChatEvents, ChatRequest, Chats, Started
from evoke_dist.serving.dialects.fields import Body, Chatting, Items, Json, evoke_object, session_object, warn_once
from evoke_dist.serving.files import FileReader, KeptFiles
from evoke_dist.serving.history import Offer, Tool, arguments_so_far, tool_call
from evoke_dist.serving.streams import event_stream

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}
_BILLING = "x-anthropic-billing-header:"  # a system block that is not for the model, and differs in every request


class Source(TypedDict, total=False):
    type: Required[str]
    media_type: str
    data: str
    content: "Items[Block] | str"


class Block(TypedDict, total=False):
    type: Required[str]
    text: str
    id: str
    name: str
    input: Json
    tool_use_id: str
    content: "Items[Block] | str | None"
    is_error: bool | None
    source: Source
    title: str | None


class Message(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: Items[Block] | str


class ToolBody(TypedDict, total=False):
    name: Required[str]
    description: str | None
    input_schema: Json
    strict: bool | None


class ToolChoiceBody(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Format(Body):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class OutputConfig(Body):
    harmless = ("effort",)
    format: Format | None = None


class Thinking(Body):
    harmless = ("budget_tokens", "display")
    type: str


class MessagesBody(Chatting):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"mcp_servers": ([],)}
    harmless = ("model", "service_tier", "cache_control")
    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Items[Block] | str = ""
    max_tokens: int = 2048
    stop: str | Items[str] = Field(default=[], alias="stop_sequences")
    tools: Items[ToolBody] = Field(default_factory=list)
    tool_choice: ToolChoiceBody = ToolChoiceBody()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # its older place
    thinking: Thinking | None = None
    metadata: Json = Field(default_factory=dict)

    def translate(self, request: Request, defaults: Defaults, files: FileReader) -> ChatRequest:
        choice, form = self.tool_choice, self.output_config.format or self.output_format
        mode = "required" if choice.type in ("any", "tool") else choice.type
        name = choice.name if choice.type == "tool" else None
        return self.chat_request(
            request,
            defaults,
            ("messages", self._messages(files)),
            Offer(list(self._tools()), mode, name, not choice.disable_parallel_tool_use),
            self.max_tokens,
            form.content if form else None,
            self.thinking.type != "disabled" if self.thinking else None,
            self.metadata.get("user_id"),
        )

    def _tools(self) -> Iterator[Tool]:
        for tool in self.tools:
            if "input_schema" in tool:
                yield Tool(tool["name"], tool.get("description"), tool["input_schema"], tool.get("strict"))
            else:
                warn_once(f"the built-in tool {tool['name']!r:.80}")

    def _messages(self, files: FileReader) -> Iterator[tuple[int, ChatMessage]]:
        at = 0
        try:
            texts = (_text([block], files) for block in _blocks(self.system))
            yield from ((at, ChatMessage("system", text)) for text in texts if not text.startswith(_BILLING))
            for at, message in enumerate(self.messages):
                yield from ((at, each) for each in _split(message, files))
        except KeyError as error:
            raise InputError(f"a block of messages[{at}] lacks its {error}") from None


def routes(chats: Chats, files: Mapping[str, KeptFiles], defaults: Defaults, model: str) -> APIRouter:
    router = APIRouter()

    async def translated(body: MessagesBody, request: Request) -> ChatRequest:
        kept = files[request.state.caller.tenant]
        return await kept.translate(request, lambda reader: body.translate(request, defaults, reader))

    @router.post("/v1/messages")
    async def create(body: MessagesBody, request: Request) -> Response:
        events = chats.run(request, await translated(body, request))
        start = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        if body.stream:
            return await event_stream(request, _events(start, events), is_named=True)
        ((answer, counted),) = [(answer, event) async for answer, event in events if isinstance(event, CountedReply)]
        blocks = [{"type": "thinking", "thinking": answer.reasoning, "signature": ""}] * bool(answer.reasoning)
        blocks += [{"type": "text", "text": answer.content}] * bool(answer.content or not answer.calls)
        uses = [
            {"type": "tool_use", "id": id, "name": name, "input": arguments_so_far(it)} for id, name, it in answer.calls
        ]
        return JSONResponse(start | {"content": [*blocks, *uses]} | _ending(answer, counted) | _usage(counted))

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: MessagesBody, request: Request) -> Json:
        chat = await translated(body, request)
        counting = chats.submit(CountTokens(chat.options, chat.history, chat.question))
        return {"input_tokens": await result_of(counting, request)}

    return router


def _blocks(content: list[Block] | str | None) -> list[Block]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _split(message: Message, files: FileReader) -> Iterator[ChatMessage]:
    """Tool results and documents become messages of their own, before the text."""
    calls, texts, has_others = [], [], False
    for block in _blocks(message["content"]):
        if (kind := block["type"]) == "tool_use":
            calls.append(tool_call(block["id"], block["name"], block["input"]))
        elif kind == "tool_result":
            text = "Error: " * bool(block.get("is_error")) + _text(_blocks(block.get("content")), files)
            yield ChatMessage("tool", text, call_id=block["tool_use_id"])
        elif kind == "document":
            yield _document(block, files)
        elif kind not in ("thinking", "redacted_thinking"):
            texts.append(block)
        has_others |= kind in ("tool_result", "document")
    if (text := _text(texts, files)).strip() or calls or not has_others:
        yield ChatMessage(message["role"], text, calls=tuple(calls))


def _document(block: Block, files: FileReader) -> ChatMessage:
    source, title = block["source"], block.get("title")
    if source["type"] in ("text", "content"):
        return files.text_message(title, source.get("data") or _text(_blocks(source.get("content")), files))
    return files.message(title, source.get("data"), source.get("media_type"))


def _text(blocks: list[Block], files: FileReader) -> str:
    for kind in {block["type"] for block in blocks} - {"text", "document"}:
        raise InputError(f"a block of type {kind!r:.40} is not supported: only text and documents are read")
    return "\n".join(block["text"] if block["type"] == "text" else _document(block, files).text for block in blocks)


async def _events(start: Json, events: ChatEvents) -> AsyncGenerator[Json, None]:
    index, open_kind = -1, ""
    async with contextlib.aclosing(events):
        async for answer, event in events:
            is_end = isinstance(event, CountedReply)
            if isinstance(event, Started):
                usage = {"input_tokens": event.prompt_tokens, "output_tokens": 0}
                message: Json = start | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
                yield {"type": "message_start", "message": message | session_object(event.session)}
            elif (delta := Delta("content", "") if is_end and index < 0 else event) and isinstance(delta, Delta):
                if delta.kind == "call" or delta.kind not in (open_kind, "arguments"):
                    if open_kind:
                        yield {"type": "content_block_stop", "index": index}
                    index, open_kind = index + 1, delta.kind
                    yield {"type": "content_block_start", "index": index, "content_block": _opened(answer, delta)}
                if delta.kind != "call":
                    kind, field = _DELTAS[delta.kind]
                    yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, field: delta.text}}
            if isinstance(event, CountedReply):
                yield {"type": "content_block_stop", "index": index}
                yield {"type": "message_delta", "delta": _ending(answer, event)} | _usage(event)
                yield {"type": "message_stop"}


def _opened(answer: Answer, delta: Delta) -> Json:
    if delta.kind == "call":
        return {"type": "tool_use", "id": answer.calls[-1].id, "name": delta.text, "input": {}}
    return (
        {"type": "text", "text": ""}
        if delta.kind == "content"
        else {"type": "thinking", "thinking": "", "signature": ""}
    )


def _ending(answer: Answer, counted: CountedReply) -> Json:
    stop = counted.reply.stop_string if answer.finish_reason == "stop" else None
    return {"stop_reason": "stop_sequence" if stop else _STOP_REASONS[answer.finish_reason], "stop_sequence": stop}


def _usage(counted: CountedReply) -> Json:
    """The three input counts add up to the prompt."""
    usage = {
        "input_tokens": counted.prompt_tokens - counted.cached_tokens,
        "cache_read_input_tokens": counted.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": counted.reply.stats.generated_tokens,
    }
    return {"usage": usage} | evoke_object(counted)
