"""The routes of evoke_client. A request is one call as JSON, and its answer is a stream of events."""

import asyncio
import dataclasses
import json
import re
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from evoke_client.api import calls, wire
from evoke_client.api.results import Event, Progress, ServiceInfo
from evoke_client.errors import InputError
from evoke_client.transport import Profile
from evoke_dist.api.internal import Submit
from evoke_dist.documents.files import start_decoding
from evoke_dist.serving.access import Caller
from evoke_dist.serving.conversations import Conversations
from evoke_dist.serving.errors import MissingError
from evoke_dist.serving.running import Defaults, outcome_of, result_of
from evoke_dist.serving.streams import event_stream

Json = dict[str, Any]
Events = AsyncGenerator[Json, None]

_INLINE_BYTES = 1 << 16  # a larger body is parsed on a thread


def routes(submit: Submit, conversations: Mapping[str, Conversations], defaults: Defaults) -> APIRouter:
    router = APIRouter()

    @router.get(wire.PATH + "/profile")
    async def profile(request: Request, tenant: str = "") -> Response:
        async def events() -> Events:
            own = request.state.caller.acting_for(tenant)
            found = Profile(own, defaults.budget, defaults.policy, defaults.codec, dict(defaults.sampling))
            yield {"result": wire.encode(found)}

        return await event_stream(request, events())

    @router.put(wire.PATH + "/text")
    async def text(request: Request, name: str) -> Response:
        data = await request.body()

        async def events() -> Events:
            decoding = await asyncio.to_thread(start_decoding, data, name, None, request.state.caller.tenant)
            yield {"result": await outcome_of(decoding, request)}

        return await event_stream(request, events())

    @router.post(wire.PATH + "/{name}")
    async def run(request: Request, name: str, events: bool = False) -> Response:
        body = await request.body()
        call = _parse(name, body) if len(body) <= _INLINE_BYTES else await asyncio.to_thread(_parse, name, body)
        _authorize(call, request.state.caller, defaults)
        if request_id := request.headers.get(wire.REQUEST_ID):
            if not re.fullmatch(r"[A-Za-z0-9_-]{16,64}", request_id):
                raise InputError(f"{wire.REQUEST_ID} must have 16 to 64 letters, digits, dashes or underscores")
            request.state.id = request_id
        return await event_stream(request, answer(request, call, events))

    async def answer(request: Request, call: calls.Call[Any], has_events: bool) -> Events:
        loop = asyncio.get_running_loop()
        queue = asyncio.Queue[Event | None]()

        def emit(event: Event) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, event)

        handle = submit(call, emit if has_events else None, request.state.id)
        ending = asyncio.create_task(result_of(handle, request))
        ending.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (event := await queue.get()) is not None:
                if isinstance(event, str):
                    yield {"text": event}
                elif isinstance(event, Progress):
                    yield {"progress": wire.encode(event)}
            result = ending.result()
        finally:
            handle.cancel()
            ending.cancel()
        if isinstance(call, calls.Delete) and call.options.tenant in conversations:
            conversations[call.options.tenant].forget(call.options.name)
        if isinstance(result, ServiceInfo) and not request.state.caller.admin:
            result = _without_usage(result)
        yield {"result": wire.encode(result)}

    return router


def _parse(name: str, body: bytes) -> calls.EngineCall[Any] | calls.TenantCall[Any]:
    if name not in calls.BY_NAME:
        raise MissingError(f"this server does not know the call {name!r:.60}")
    try:
        fields = json.loads(body)
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    call: calls.EngineCall[Any] | calls.TenantCall[Any] = wire.decode(calls.BY_NAME[name], fields, name, is_strict=True)
    return call


def _authorize(call: calls.EngineCall[Any] | calls.TenantCall[Any], caller: Caller, defaults: Defaults) -> None:
    """A call names its tenant, and may name a policy."""
    if isinstance(call, calls.EngineCall):
        caller.acting_for(call.options.tenant)
        defaults.check_policy(call.options.policy)
        return
    caller.acting_for(call.tenant)
    if isinstance(call, calls.SubmitJob):
        defaults.check_policy(call.spec.session.policy)
    elif isinstance(call, calls.CheckPolicy):
        defaults.check_policy(call.policy)


def _without_usage(info: ServiceInfo) -> ServiceInfo:
    """What the service holds and does would tell a tenant about the others."""
    engines = [
        dataclasses.replace(
            engine,
            moved_bytes={},
            prefilled_tokens=0,
            hot_tokens=0,
            leases=0,
            resident_bytes=0,
            queued_requests=0,
            counters={},
        )
        for engine in info.engines
    ]
    return ServiceInfo(
        engines, stores=[], absent_stores=[], whole=info.whole, errors=[], new_name_suffix=info.new_name_suffix
    )
