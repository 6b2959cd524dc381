"""OpenAI's Responses API. A response that is not streamed is the last event of its stream."""

import contextlib
import itertools
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping

from fastapi import APIRouter, Request, Response

from evoke_client.api.results import CountedReply, Token
from evoke_client.errors import EvokeError
from evoke_dist.model.replies import Delta
from evoke_dist.serving.chat import Answer, ChatEvents, Chats, Claimed, Started
from evoke_dist.serving.dialects.fields import Json, evoke_object, session_object, with_unserved
from evoke_dist.serving.dialects.responses_body import ResponsesBody, Translated
from evoke_dist.serving.dialects.responses_output import Compaction, Output
from evoke_dist.serving.errors import MissingError, PreviousResponseError, error_event, failed
from evoke_dist.serving.files import KeptFiles
from evoke_dist.serving.running import Defaults
from evoke_dist.serving.stored_replies import StoredReplies, StoredReply, new_id
from evoke_dist.serving.streams import event_stream, with_pauses

_CREATED_SECONDS = 0.5  # an error that comes sooner is sent as an HTTP status
_PROGRESS_SECONDS = 4.0  # an agent's idle timer counts events, but not comments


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
        body.resolve(await stored.items(body.references()))
        translated = await files[tenant].translate(
            request, lambda reader: body.translate(request, defaults, reader, previous)
        )
        chat = translated.chat

        async def save(response: Json, answer: Answer) -> None:
            if body.store and answer.counted and answer.counted.message_id is not None:
                reply = StoredReply(
                    response, answer.as_resent(chat.question.reply_start), translated.system, translated.added_tools
                )
                await stored.save(response["id"], answer.counted.message_id, reply)

        events = _Response(body.echoed() | {"model": model}, translated, save).events(chats.run(request, chat))
        if body.stream:
            return await event_stream(request, events, is_named=True)
        async for event in events:
            last = event
        return _as_json(last["response"])

    @router.get("/v1/responses")
    def refuse_websocket(request: Request) -> Response:
        """At this status, Codex goes over to HTTP without trying again."""
        if request.headers.get("upgrade", "").lower() == "websocket":
            return failed(request, 426, "WebSockets are not supported: POST the request")
        return failed(request, 405, "GET /v1/responses: Method Not Allowed")

    @router.get("/v1/responses/{id}")
    async def retrieve(id: str, request: Request) -> Response:
        return _as_json((await found(request, id))[1].response)

    @router.delete("/v1/responses/{id}")
    async def delete(id: str, request: Request) -> Json:
        await (await found(request, id))[0].delete(id)
        return {"id": id, "object": "response", "deleted": True}

    return router


def _as_json(response: Json) -> Response:
    """It is ASCII-escaped, since the fields that it repeats may not be valid Unicode."""
    return Response(json.dumps(response), media_type="application/json")


class _Response:
    def __init__(self, fields: Json, translated: Translated, save: Callable[[Json, Answer], Awaitable[None]]) -> None:
        self._fields: Json = fields | {"object": "response", "created_at": int(time.time()), "status": "in_progress"}
        self._fields |= {"output": [], "error": None, "incomplete_details": None, "usage": None}
        self._translated = translated
        self._save = save
        self._session: str | None = None
        self._is_created = False

    async def events(self, events: ChatEvents) -> AsyncGenerator[Json, None]:
        numbers = itertools.count()
        try:
            async with contextlib.aclosing(with_pauses(events, self._pause_seconds)) as paused:
                async for event in paused:
                    for each in await self._events_for(*event) if event else self._progress():
                        yield each | {"sequence_number": next(numbers)}
        except EvokeError as error:
            if not self._is_created or not self._translated.chat.stream:
                raise
            described = error_event("/v1/responses", error)
            yield described | {"sequence_number": next(numbers)}
            cause = {"code": described["code"] or "server_error", "message": described["message"]}
            response = self._fields | {"status": "failed", "error": cause, "output": self._output.so_far()}
            yield {"type": "response.failed", "response": response, "sequence_number": next(numbers)}

    def _pause_seconds(self) -> float:
        return _PROGRESS_SECONDS if self._is_created else _CREATED_SECONDS

    def _progress(self) -> list[Json]:
        """The id names the session, so nothing can be said before that is known."""
        if self._session is None:
            return []
        states = ["in_progress"] if self._is_created else ["created", "in_progress"]
        self._is_created = True
        response = self._fields | {"output": self._output.so_far()}
        return [{"type": f"response.{state}", "response": response} for state in states]

    async def _events_for(self, answer: Answer, event: Claimed | Started | Delta | Token | CountedReply) -> list[Json]:
        if isinstance(event, Claimed | Started):
            if event.session != self._session:
                self._begin(event.session)
            return self._progress() if isinstance(event, Started) and not self._is_created else []
        if isinstance(event, Token):
            if event.details and not event.special:
                self._output.unsent.append(event.details)
            return []
        if isinstance(event, Delta):
            return list(self._output.add(answer, event))
        return await self._ending(answer, event)

    def _begin(self, session: str) -> None:
        self._session = session
        id = new_id(session)
        self._fields = self._fields | {"id": id} | session_object(session)
        kind = Compaction if self._translated.is_compaction else Output
        self._output = kind(id, self._translated.tools)

    async def _ending(self, answer: Answer, counted: CountedReply) -> list[Json]:
        status = "incomplete" if answer.finish_reason == "length" else "completed"
        events = list(self._output.finish(answer, status, counted.reply.logprobs))
        response = self._fields | {"status": status, "output": self._output.items, "usage": _usage(counted)}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        await self._save(response, answer)
        tools = self._translated.tools
        added = with_unserved(evoke_object(counted), tools.ignored, tools.unenforced)
        return [*events, {"type": f"response.{status}", "response": response | added}]


def _usage(counted: CountedReply) -> Json:
    generated = counted.reply.stats.generated_tokens
    return {
        "input_tokens": counted.prompt_tokens,
        "input_tokens_details": {"cached_tokens": counted.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": generated,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": counted.prompt_tokens + generated,
    }
