"""The routes for sessions and their documents."""

import dataclasses
import urllib.parse
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Request

from evoke_client.api import calls
from evoke_client.api.requests import Addition, SessionOptions, check_name
from evoke_client.errors import InputError, NotFoundError
from evoke_dist.api.internal import Submit
from evoke_dist.serving.conversations import PREFIX, Conversations
from evoke_dist.serving.errors import MissingError
from evoke_dist.serving.files import read_upload
from evoke_dist.serving.running import Defaults, result_of

T = TypeVar("T")
Json = dict[str, Any]
PATH = "/v1/sessions/"
_SOURCE = PATH + "{name:path}/sources/{source:path}"


def routes(submit: Submit, conversations: Mapping[str, Conversations], defaults: Defaults) -> APIRouter:
    router = APIRouter()

    async def exists(request: Request, name: str) -> bool:
        return await result_of(submit(calls.HasSession(request.state.caller.tenant, name)))

    async def run(call: calls.Call[T]) -> T:
        try:
            return await result_of(submit(call))
        except NotFoundError as error:
            raise MissingError(str(error)) from None

    async def existing(request: Request, name: str) -> SessionOptions:
        if not await exists(request, name):
            raise MissingError(f"there is no session named {name!r:.80}")
        return SessionOptions(name, tenant=request.state.caller.tenant)

    @router.get(PATH.rstrip("/"))
    async def list_sessions(request: Request) -> Json:
        names = await result_of(submit(calls.ListSessions(request.state.caller.tenant)))
        data = [{"object": "session", "name": name, "automatic": name.startswith(PREFIX)} for name in sorted(names)]
        return {"object": "list", "data": data}

    @router.get(PATH + "{name:path}")
    async def describe(request: Request) -> Json:
        options = await existing(request, _names(request)[0])
        info = await run(calls.Describe(options))
        return {"object": "session"} | dataclasses.asdict(info)

    @router.put(_SOURCE)
    async def put_source(
        request: Request,
        pinned: bool = False,
        priority: Annotated[float, Query(gt=0)] = 1.0,
        encoding: str | None = None,
    ) -> Json:
        name, source = _names(request, needs_source=True)
        if name.startswith(PREFIX):
            raise InputError(f"names that begin with {PREFIX} are kept for conversations")
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise InputError("the body must be the file's bytes, not a form: use curl's --upload-file")
        text = await read_upload(request, await request.body(), source, encoding)
        addition, tenant = Addition(text, source, pinned, priority), request.state.caller.tenant
        options = SessionOptions(name, tenant=tenant)  # a stored session keeps its own settings
        if not await exists(request, name):
            options = defaults.options(tenant, name, None, None, None)
        adding = submit(calls.Add(options, addition), None, request.state.id)
        added = await result_of(adding, request)
        return {"object": "source", "name": source, "session": name} | dataclasses.asdict(added)

    @router.delete(PATH + "{name:path}")
    async def delete(request: Request) -> Json:
        name, source = _names(request)
        options = await existing(request, name)
        if source:
            await run(calls.Remove(options, source))
        else:
            await run(calls.Delete(options))
            conversations[options.tenant].forget(name)
        return {"object": "source" if source else "session", "name": source or name, "deleted": True}

    return router


def _names(request: Request, needs_source: bool = False) -> tuple[str, str]:
    """The session's name, and the source's or "". The raw path tells a `/` in a name, which is `%2F`, from others."""
    session, between, source = request.scope["raw_path"][len(PATH) :].partition(b"/sources/")
    try:
        names = [urllib.parse.unquote_to_bytes(part).decode() for part in (session, source)]
    except UnicodeDecodeError:
        raise InputError("the names in the path must be percent-encoded UTF-8") from None
    if between and request.method == "GET":
        raise MissingError("a source cannot be read back: GET the session for the names of its sources")
    if between or needs_source:
        check_name(names[1], "the source's name")
    return names[0], names[1]
