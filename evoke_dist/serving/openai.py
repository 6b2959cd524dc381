"""OpenAI's routes."""

import contextlib
import dataclasses
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import JSONResponse

from evoke_dist.api.requests import ToolCall
from evoke_dist.api.results import CountedReply
from evoke_dist.engine import calls as engine_calls
from evoke_dist.serving import tool_calls
from evoke_dist.serving.backend import Backend, Defaults, Outputs, generate, started
from evoke_dist.serving.conversations import Conversations
from evoke_dist.serving.openai_bodies import Chat, Common, Completion
from evoke_dist.serving.responses import event_stream

Json = dict[str, Any]


def routes(backend: Backend, conversations: dict[str, Conversations], defaults: Defaults, model: str) -> APIRouter:
    router, created = APIRouter(prefix="/v1"), int(time.time())

    @router.get("/models")
    def models() -> Json:
        return {"object": "list", "data": [{"id": model, "object": "model", "created": created, "owned_by": "evoke"}]}

    @router.post("/chat/completions")
    async def chat(body: Chat, request: Request, x_evoke_session: Annotated[str | None, Header()] = None) -> Response:
        history, names = body.history(), [tool.function.name for tool in body.offered]
        options = body.options(request, x_evoke_session or "unnamed", defaults)
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        text, sources = history.messages[-1].text, None if body.sources is None else tuple(body.sources)
        question = body.question(text if text.strip() else "(nothing)", max_tokens, scope=body.scope, sources=sources)

        async def run() -> Outputs:
            async with contextlib.AsyncExitStack() as stack:
                call, found = engine_calls.Chat(options, dataclasses.replace(history, anchored=False), question), None
                if not x_evoke_session:
                    found = await stack.enter_async_context(conversations[options.tenant].claimed(history.messages))
                    own = dataclasses.replace(options, name=found.name)
                    call = engine_calls.Chat(own, dataclasses.replace(history, parent=found.parent), question)
                outputs = generate(backend, request, call, body.stream)
                async for output in await stack.enter_async_context(contextlib.aclosing(outputs)):
                    if isinstance(output, CountedReply):
                        break
                    yield output
                if found and isinstance(output, CountedReply):
                    content, calls = tool_calls.split(output.text, names)
                    found.add_reply(content, bool(calls))
            yield output  # only now, so that the client's next turn finds the conversation free

        def choice(text: str, calls: list[ToolCall], opening: bool) -> Json:
            message: Json = {"role": "assistant"} if opening else {}
            message |= {"content": (text or None) if calls else text} | (
                {"tool_calls": _called(calls, body.stream)} if calls else {}
            )
            return {"delta" if body.stream else "message": message}

        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return await _respond(body, _head("chatcmpl", kind, model), await started(run()), choice, names)

    @router.post("/completions")
    async def complete(body: Completion, request: Request) -> Response:
        prompt = body.prompt if isinstance(body.prompt, str) else body.prompt[0]
        question, options = (
            body.question(prompt, body.max_tokens, remember=False),
            body.raw_options(request, prompt, defaults),
        )
        outputs = await started(generate(backend, request, engine_calls.Complete(options, question), body.stream))
        return await _respond(
            body, _head("cmpl", "text_completion", model), outputs, lambda text, *_: {"text": text}, []
        )

    return router


async def _respond(
    body: Common,
    head: Json,
    outputs: Outputs,
    choice: Callable[[str, list[ToolCall], bool], Json],
    names: list[str],
) -> Response:
    def chunk(text: str, calls: list[ToolCall], opening: bool, reason: str | None = None) -> Json:
        return head | {
            "choices": [{"index": 0, **choice(text, calls, opening), "logprobs": None, "finish_reason": reason}]
        }

    async def chunks() -> AsyncIterator[Json]:
        text, sent = "", 0
        async for output in outputs:
            if isinstance(output, str) and body.stream:
                if (ready := tool_calls.streamable_length(text := text + output, names)) > sent:
                    yield chunk(text[sent:ready], [], not sent)
                    sent = ready
            elif isinstance(output, CountedReply):
                content, calls = tool_calls.split(output.text, names)
                last = chunk(content[sent:], calls, not sent, "tool_calls" if calls else output.reply.finish_reason)
                yield last if body.stream else last | _usage(output)
                if body.stream and body.stream_options.include_usage:
                    yield head | {"choices": []} | _usage(output)

    return event_stream(chunks(), "[DONE]") if body.stream else JSONResponse([each async for each in chunks()][-1])


def _head(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _called(calls: list[ToolCall], streamed: bool) -> list[Json]:
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | ({"index": index} if streamed else {})
        for index, call in enumerate(calls)
    ]


def _usage(answered: CountedReply) -> Json:
    stats, prompt_tokens = answered.reply.stats, answered.prompt_tokens
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": stats.generated_tokens,
        "total_tokens": prompt_tokens + stats.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": max(prompt_tokens - stats.prefilled_tokens, 0)},
    }
    return {
        "usage": usage,
        "evoke": dataclasses.asdict(stats) | {"recalled": list(map(dataclasses.asdict, answered.reply.recalled))},
    }
