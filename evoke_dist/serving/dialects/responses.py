"""OpenAI's Responses API. A response that is not streamed is the last event of its stream."""

import contextlib
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from evoke_dist.api.results import CountedReply, Logprob, Token
from evoke_dist.model.replies import Delta
from evoke_dist.serving.backend import Defaults
from evoke_dist.serving.chat import Answer, ChatEvents, Chats, Started
from evoke_dist.serving.dialects.fields import Json, evoke_object, session_object
from evoke_dist.serving.dialects.openai_chat import token_logprobs
from evoke_dist.serving.dialects.responses_body import ResponsesBody
from evoke_dist.serving.errors import MissingError, PreviousResponseError
from evoke_dist.serving.files import KeptFiles
from evoke_dist.serving.stored_replies import StoredReplies, StoredReply, new_id
from evoke_dist.serving.streams import event_stream

_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


def routes(chats: Chats, files: Mapping[str, KeptFiles], defaults: Defaults, model: str) -> APIRouter:
    router = APIRouter()

    async def found(request: Request, id: str) -> tuple[StoredReplies, StoredReply]:
        if not (reply := await (stored := StoredReplies(chats, request.state.caller.tenant)).load(id)):
            raise MissingError(f"there is no stored response {id!r:.120}")
        return stored, reply

    @router.post("/v1/responses")
    async def create(body: ResponsesBody, request: Request) -> Response:
        stored, previous = StoredReplies(chats, tenant := request.state.caller.tenant), None
        if (id := body.previous_response_id) and not ((previous := await stored.load(id)) and previous.place):
            raise PreviousResponseError(f"previous response {id!r:.120} not found: it has expired, or was not stored")
        chat, system = await files[tenant].translate(
            request, lambda reader: body.translate(request, defaults, reader, previous)
        )

        async def save(response: Json, answer: Answer) -> None:
            if body.store and answer.counted and answer.counted.message_id is not None:
                message = answer.as_resent(chat.question.reply_start)
                await stored.save(response["id"], answer.counted.message_id, StoredReply(response, message, system))

        events = _events(body.echoed() | {"model": model}, chats.run(request, chat), save)
        if body.stream:
            return await event_stream(request, events, is_named=True)
        return JSONResponse([event async for event in events][-1]["response"])

    @router.get("/v1/responses/{id}")
    async def retrieve(id: str, request: Request) -> Response:
        return JSONResponse((await found(request, id))[1].response)

    @router.delete("/v1/responses/{id}")
    async def delete(id: str, request: Request) -> Json:
        await (await found(request, id))[0].delete(id)
        return {"id": id, "object": "response", "deleted": True}

    return router


async def _events(
    fields: Json, events: ChatEvents, save: Callable[[Json, Answer], Awaitable[None]]
) -> AsyncGenerator[Json, None]:
    response = fields | {"object": "response", "created_at": int(time.time()), "status": "in_progress", "output": []}
    response |= {"error": None, "incomplete_details": None, "usage": None}
    output, numbers = _Output(), itertools.count()
    async with contextlib.aclosing(events):
        async for answer, event in events:
            new = list[Json]()
            if isinstance(event, Started):
                response |= {"id": new_id(event.session)} | session_object(event.session)
                new = [{"type": f"response.{state}", "response": response} for state in ("created", "in_progress")]
            elif isinstance(event, Token):
                output.unsent += [event.details] if event.details and not event.special else []
            elif isinstance(event, Delta):
                new = list(output.add(answer, event))
            else:
                status = "incomplete" if answer.finish_reason == "length" else "completed"
                new = list(output.finish(answer, status, event.reply.logprobs))
                ending = {"incomplete_details": {"reason": "max_output_tokens"}} if status == "incomplete" else {}
                response = response | ending | {"status": status, "output": output.items, "usage": _usage(event)}
                await save(response, answer)
                new.append({"type": f"response.{status}", "response": response | evoke_object(event)})
            for each in new:
                yield each | {"sequence_number": next(numbers)}


class _Output:
    """The response's items. Only the last is open, and each method yields the events that it causes."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self.unsent: list[Logprob] = []
        self._kind, self._text = "", ""  # of the open item

    def add(self, answer: Answer, delta: Delta) -> Iterator[Json]:
        if delta.kind == "call" or delta.kind not in (self._kind, "arguments"):
            yield from self._close("completed")
            yield from self._open(answer, delta.kind)
        if delta.kind != "call":
            self._text += delta.text
            logprobs, self.unsent = {"logprobs": token_logprobs(self.unsent)} if delta.kind == "content" else {}, []
            yield self._event(f"{_TEXT_TYPES[self._kind]}.delta", delta=delta.text, **logprobs)

    def finish(self, answer: Answer, status: str, logprobs: list[Logprob] | None) -> Iterator[Json]:
        if self._kind in ("", "reasoning") and status == "completed":  # clients expect a message or a call
            yield from self.add(answer, Delta("content", ""))
        yield from self._close(status, logprobs)

    def _open(self, answer: Answer, kind: str) -> Iterator[Json]:
        self._kind, self._text, unique = kind, "", uuid.uuid4().hex
        if kind == "call":
            call = answer.calls[-1]
            item: Json = {
                "type": "function_call",
                "id": f"fc_{unique}",
                "call_id": call.id,
                "name": call.name,
                "arguments": "",
            }
        elif kind == "reasoning":
            item = {"type": "reasoning", "id": f"rs_{unique}", "summary": [], "content": []}
        else:
            item = {"type": "message", "id": f"msg_{unique}", "role": "assistant", "content": []}
        self.items.append(item | {"status": "in_progress"})
        yield self._event("output_item.added", item=self.items[-1])
        if kind != "call":
            yield self._event("content_part.added", part=self._part(None))

    def _close(self, status: str, logprobs: list[Logprob] | None = None) -> Iterator[Json]:
        if not self._kind:
            return
        done = f"{_TEXT_TYPES[self._kind]}.done"
        if self._kind == "call":
            whole: Json = {"arguments": self._text}
            yield self._event(done, name=self.items[-1]["name"], **whole)
        else:
            whole = {"content": [part := self._part(logprobs)]}
            yield self._event(done, text=self._text, logprobs=part.get("logprobs", []))
            yield self._event("content_part.done", part=part)
        self.items[-1] = self.items[-1] | whole | {"status": status}
        yield self._event("output_item.done", item=self.items[-1])

    def _part(self, logprobs: list[Logprob] | None) -> Json:
        others = {"annotations": [], "logprobs": token_logprobs(logprobs or ())} if self._kind == "content" else {}
        return {"type": _TEXT_TYPES[self._kind], "text": self._text} | others

    def _event(self, kind: str, **fields: object) -> Json:
        place: Json = {"output_index": len(self.items) - 1}
        if not kind.startswith("output_item"):
            place |= {"item_id": self.items[-1]["id"]} | ({} if self._kind == "call" else {"content_index": 0})
        return {"type": f"response.{kind}"} | place | fields


def _usage(counted: CountedReply) -> Json:
    generated = counted.reply.stats.generated_tokens
    return {
        "input_tokens": counted.prompt_tokens,
        "input_tokens_details": {"cached_tokens": counted.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": generated,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": counted.prompt_tokens + generated,
    }
