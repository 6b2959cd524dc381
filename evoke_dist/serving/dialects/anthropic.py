"""Anthropic's Messages API."""

import contextlib
import uuid
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Required

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from evoke_client.api import limits
from evoke_client.api.results import CountedReply
from evoke_client.errors import InputError
from evoke_dist.api.history import ChatMessage
from evoke_dist.api.internal import CountTokens
from evoke_dist.model.replies import Delta
from evoke_dist.serving.chat import Answer, ChatEvents, ChatRequest, Chats, Started
from evoke_dist.serving.dialects.fields import Body, Chatting, Items, Json, evoke_object, session_object, with_unserved
from evoke_dist.serving.files import FileReader, KeptFiles
from evoke_dist.serving.history import Offer, Tool, arguments_so_far, tool_call
from evoke_dist.serving.parts import Piece, Sent, left_out, only_type_unless, with_pieces
from evoke_dist.serving.running import Defaults, result_of
from evoke_dist.serving.streams import event_stream

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}
_BLOCKS = {"text", "document", "tool_use", "tool_result", "tool_reference"}
_BILLING = "x-anthropic-billing-header:"  # a system block that is not for the model, and differs in every request


class Source(TypedDict, total=False):
    type: Required[str]
    media_type: str
    data: str
    content: "Items[Block] | str"


class _Block(TypedDict, total=False):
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
    tool_name: str


Block = Annotated[_Block, BeforeValidator(only_type_unless(_BLOCKS))]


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
    harmless = ("model", "service_tier", "cache_control", "context_management")
    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Items[Block] | str = ""
    max_tokens: int | None = None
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

    @property
    def ignored_tools(self) -> list[str]:
        """Anthropic's built-in tools, which only its own models know."""
        return [tool["name"] for tool in self.tools if "input_schema" not in tool]

    def _tools(self) -> Iterator[Tool]:
        for tool in self.tools:
            if "input_schema" in tool:
                yield Tool(tool["name"], tool.get("description"), tool["input_schema"], tool.get("strict"))

    def _messages(self, files: FileReader) -> Iterator[Sent]:
        at = 0
        try:
            texts = (_piece(block, files).text for block in _blocks(self.system))
            yield from (Sent(at, ChatMessage("system", text)) for text in texts if not text.startswith(_BILLING))
            for at, message in enumerate(self.messages):
                yield from _split(at, message, files)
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
            return await event_stream(request, _events(start, events, body.ignored_tools), is_named=True)
        blocks: list[Json] = []
        async for answer, event in events:
            if isinstance(event, Delta):
                _extend(blocks, answer, event)
            elif isinstance(event, CountedReply):
                ending = _ending(answer, event) | with_unserved(_usage(event), body.ignored_tools)
        uses = (block for block in blocks if block["type"] == "tool_use")
        for block, call in zip(uses, answer.calls, strict=True):
            block["input"] = arguments_so_far(call.arguments)
        return JSONResponse(start | {"content": blocks or [{"type": "text", "text": ""}]} | ending)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: MessagesBody, request: Request) -> Json:
        chat = await translated(body, request)
        counting = chats.submit(CountTokens(chat.options, chat.history, chat.question))
        return {"input_tokens": await result_of(counting, request)}

    return router


def _blocks(content: list[Block] | str | None) -> list[Block]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _split(at: int, message: Message, files: FileReader) -> Iterator[Sent]:
    """Tool results become messages of their own, before the text."""
    calls = []
    pieces = []
    has_results = False
    for block in _blocks(message["content"]):
        if block["type"] == "tool_use":
            calls.append(tool_call(block["id"], block["name"], block["input"]))
        elif block["type"] == "tool_result":
            has_results = True
            text = "Error: " * bool(block.get("is_error")) + _text(block.get("content"), files)
            yield Sent(at, ChatMessage("tool", text, call_id=block["tool_use_id"]))
        elif block["type"] not in ("thinking", "redacted_thinking"):
            pieces.append(_piece(block, files))
    if calls or not has_results or any(piece.text.strip() for piece in pieces):
        yield from with_pieces(at, ChatMessage(message["role"], "", calls=tuple(calls)), pieces)


def _piece(block: Block, files: FileReader) -> Piece:
    if block["type"] == "text":
        return Piece(block["text"])
    if block["type"] == "tool_reference":
        return Piece(f"The tool {block['tool_name']} can now be called.")
    if block["type"] != "document":
        return left_out(block["type"])
    source = block["source"]
    if source["type"] in ("text", "content"):
        return files.text_piece(block.get("title"), source.get("data") or _text(source.get("content"), files))
    return files.piece(block.get("title"), source.get("data"), source.get("media_type"))


def _text(content: list[Block] | str | None, files: FileReader) -> str:
    return "\n".join(_piece(block, files).text for block in _blocks(content))


def _extend(blocks: list[Json], answer: Answer, delta: Delta) -> None:
    """Adds the delta to a whole message's blocks, as a client adds it to those of a stream."""
    if delta.kind == "arguments":
        return
    opened = _opened(answer, delta)
    if delta.kind == "call" or not blocks or blocks[-1]["type"] != opened["type"]:
        blocks.append(opened)
    if delta.kind != "call":
        blocks[-1][_DELTAS[delta.kind][1]] += delta.text


async def _events(start: Json, events: ChatEvents, ignored_tools: list[str]) -> AsyncGenerator[Json, None]:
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
                usage = with_unserved(_usage(event), ignored_tools)
                yield {"type": "message_delta", "delta": _ending(answer, event)} | usage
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
