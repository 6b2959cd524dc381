"""OpenAI's Chat Completions API."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Required

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from evoke_client.api import limits
from evoke_client.api.results import CountedReply, Logprob, Token
from evoke_client.errors import InputError
from evoke_dist.api.history import ChatMessage
from evoke_dist.model.replies import Delta
from evoke_dist.serving.chat import Answer, ChatEvents, ChatRequest, Chats, Started
from evoke_dist.serving.dialects.fields import Body, Chatting, Items, Json, session_object
from evoke_dist.serving.dialects.openai_fields import Common, final_usage, head, running_usage
from evoke_dist.serving.files import FileReader, KeptFiles
from evoke_dist.serving.history import Offer, Tool, tool_call
from evoke_dist.serving.parts import Piece, Sent, left_out, only_type_unless, with_pieces
from evoke_dist.serving.running import Defaults
from evoke_dist.serving.streams import event_stream

Priority = Annotated[float, Field(gt=0, allow_inf_nan=False)]


# Messages are plain dicts, because a request may have thousands, and models are ten times slower to validate.
class File(TypedDict, total=False):
    filename: str | None
    file_data: str | None


class _Part(TypedDict, total=False):
    type: Required[str]
    text: str
    refusal: str
    file: File


Part = Annotated[_Part, BeforeValidator(only_type_unless({"text", "refusal", "file"}))]


class Function(TypedDict):
    name: str
    arguments: str


class Call(TypedDict):
    id: str
    function: Function


class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: Items[Part] | str | None
    tool_calls: Items[Call] | None
    tool_call_id: str | None
    pin: bool | None
    pinned: bool | None
    priority: Priority | None


class FunctionDefinition(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class ToolBody(Body):
    harmless = ("cache_control",)
    type: Literal["function"]
    function: FunctionDefinition


class ChatBody(Common, Chatting):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = Common.neutral | {"echo": (False,)}
    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Items[ToolBody] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ToolBody = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    pin: bool = False  # these three are for the last message
    pinned: bool = False
    priority: Priority = 1.0

    def translate(self, request: Request, defaults: Defaults, files: FileReader) -> ChatRequest:
        continues = self.messages[-1]["role"] == "assistant"
        if self.continue_final_message == (not continues) or self.add_generation_prompt == continues:
            raise InputError(
                "the last message is continued if it is the assistant's, and answered if not: "
                "continue_final_message and add_generation_prompt cannot change that"
            )
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        tools, choice = [Tool(**dict(tool.function)) for tool in self.tools], self.tool_choice
        mode, name = (choice, None) if isinstance(choice, str) else ("required", choice.function.name)
        chat = self.chat_request(
            request,
            defaults,
            ("messages", self._messages(files)),
            Offer(tools, mode, name, self.parallel_tool_calls),
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            self.response_format.wanted,
            None if self.reasoning_effort is None else self.reasoning_effort != "none",
            self.user,
            logprobs=self.top_logprobs if self.logprobs else None,
            tells_tokens=self.counts_continuously,
        )
        return dataclasses.replace(chat, choices=self.n)

    def _messages(self, files: FileReader) -> Iterator[Sent]:
        last = len(self.messages) - 1
        for at, message in enumerate(self.messages):
            role, content = message["role"], message.get("content") or ""
            pinned = bool(message.get("pin") or message.get("pinned") or (at == last and (self.pin or self.pinned)))
            priority = (message.get("priority") or 1.0) * (self.priority if at == last else 1)
            calls = tuple(tool_call(call["id"], **call["function"]) for call in message.get("tool_calls") or ())
            pieces = [Piece(content)] if isinstance(content, str) else [_piece(part, files) for part in content]
            yield from with_pieces(
                at, ChatMessage(role, "", pinned, priority, calls, message.get("tool_call_id")), pieces
            )


def routes(chats: Chats, files: Mapping[str, KeptFiles], defaults: Defaults, model: str) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def chat(body: ChatBody, request: Request) -> Response:
        kept = files[request.state.caller.tenant]
        translated = await kept.translate(request, lambda reader: body.translate(request, defaults, reader))
        events = chats.run(request, translated)
        if body.stream:
            chunks = _chunks(body, head("chatcmpl", "chat.completion.chunk", model), events)
            return await event_stream(request, chunks, last="[DONE]")
        ended = {answer.index: (answer, event) async for answer, event in events if isinstance(event, CountedReply)}
        choices = [_choice(*ended[index]) for index in range(body.n)]
        usage = final_usage([ended[index][1] for index in range(body.n)], body.n)
        return JSONResponse(head("chatcmpl", "chat.completion", model) | {"choices": choices} | usage)

    return router


def token_logprobs(tokens: Sequence[Logprob]) -> list[Json]:
    def described(token: Logprob) -> Json:
        return {"token": token.text, "logprob": token.logprob, "bytes": token.utf8}

    return [described(token) | {"top_logprobs": list(map(described, token.top))} for token in tokens]


def _piece(part: Part, files: FileReader) -> Piece:
    if part["type"] == "file":
        file = part.get("file", {})
        return files.piece(file.get("filename"), file.get("file_data"))
    if part["type"] in ("text", "refusal"):
        return Piece(part.get("text") or part.get("refusal", ""))
    return left_out(part["type"])


def _choice(answer: Answer, counted: CountedReply) -> Json:
    message: Json = {"role": "assistant", "content": (answer.content or None) if answer.calls else answer.content}
    if answer.reasoning:
        message |= {"reasoning": answer.reasoning, "reasoning_content": answer.reasoning}
    if answer.calls:
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in answer.calls
        ]
    logprobs = None if counted.reply.logprobs is None else {"content": token_logprobs(counted.reply.logprobs)}
    return {"index": answer.index, "message": message, "logprobs": logprobs, "finish_reason": answer.finish_reason}


async def _chunks(body: ChatBody, start: Json, events: ChatEvents) -> AsyncGenerator[Json, None]:
    replies, opened, unsent = dict[int, CountedReply](), set[int](), list[Logprob]()
    prompt_tokens = generated_tokens = 0

    def chunk(index: int, delta: Json, reason: str | None = None) -> Json:
        role, logprobs = {} if index in opened else {"role": "assistant"}, token_logprobs(unsent)
        opened.add(index)
        unsent.clear()
        choice = {"index": index, "delta": role | delta, "finish_reason": reason}
        usage = {"usage": running_usage(prompt_tokens, generated_tokens)} if body.counts_continuously else {}
        return start | {"choices": [choice | {"logprobs": {"content": logprobs} if logprobs else None}]} | usage

    async with contextlib.aclosing(events):
        async for answer, event in events:
            if isinstance(event, Started):
                prompt_tokens = event.prompt_tokens
                for index in range(body.n):  # clients expect the choices to begin in order
                    yield chunk(index, {"content": ""}) | session_object(event.session)
            elif isinstance(event, Token):
                generated_tokens += body.ignore_eos or not event.special
                unsent += [event.details] if event.details and not event.special else []
            elif isinstance(event, Delta):
                yield chunk(answer.index, _delta(answer, event))
            elif isinstance(event, CountedReply):
                replies[answer.index] = event
                last = chunk(answer.index, {"content": None if answer.calls else ""}, answer.finish_reason)
                yield last | session_object(event.session)
    if body.stream_options.include_usage:
        yield start | {"choices": []} | final_usage([replies[index] for index in range(body.n)], body.n)


def _delta(answer: Answer, delta: Delta) -> Json:
    if delta.kind == "content":
        return {"content": delta.text}
    if delta.kind == "reasoning":
        return {"content": "", "reasoning": delta.text, "reasoning_content": delta.text}
    call: Json = {"index": len(answer.calls) - 1, "function": {"arguments": delta.text}}
    if delta.kind == "call":
        call |= {"id": answer.calls[-1].id, "type": "function", "function": {"name": delta.text, "arguments": ""}}
    return {"content": None, "tool_calls": [call]}
