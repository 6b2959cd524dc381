"""Stores a reply's response with it in its session, so that it can be fetched, or continued by its id."""

import asyncio
import base64
import json
import re
import secrets
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from evoke_client.api.calls import Call, HasSession
from evoke_client.api.requests import SessionOptions
from evoke_client.errors import InputError, NotFoundError
from evoke_dist.api.history import ChatMessage, ToolCall
from evoke_dist.api.internal import Attach, DeleteAttachment, ReadAttachment, ReadAttachments
from evoke_dist.serving.chat import Chats, Previous
from evoke_dist.serving.conversations import PREFIX
from evoke_dist.serving.running import result_of

T = TypeVar("T")

_PREFIX, _RANDOM_CHARACTERS = "resp_", 16
_ITEM_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_ITEM_ID = re.compile(r"[a-z]+_\d+_(.+)")


class StoredReply(NamedTuple):
    response: dict[str, Any]
    message: ChatMessage
    system: list[str]  # the system messages that go on applying
    added_tools: list[Any]  # and the tools that items of the input have added
    place: Previous | None = None  # None if the reply is no longer in its session


def new_id(session: str) -> str:
    """An id holds its session's name, so the server keeps no table of them."""
    encoded = base64.urlsafe_b64encode(session.encode()).decode().rstrip("=")
    return f"{_PREFIX}{secrets.token_hex(_RANDOM_CHARACTERS // 2)}{encoded}"


def item_id(kind: str, response_id: str, index: int) -> str:
    """An item's id holds its response's."""
    return f"{_ITEM_PREFIXES.get(kind, 'item')}_{index}_{response_id.removeprefix(_PREFIX)}"


class StoredReplies:
    def __init__(self, chats: Chats, tenant: str) -> None:
        self._submit, self._conversations, self._tenant = chats.submit, chats.conversations[tenant], tenant

    async def save(self, id: str, message_id: int, reply: StoredReply) -> None:
        fields = {"response": reply.response, "text": reply.message.text, "calls": reply.message.calls}
        fields |= {"system": reply.system, "added_tools": reply.added_tools}
        data = zlib.compress(json.dumps(fields).encode())
        await self._call(Attach(self._options(id), id, (message_id, data)))

    async def load(self, id: str) -> StoredReply | None:
        name = _session_of(id)
        if not await self._has_session(name):
            return None
        if not (found := await self._call(ReadAttachment(self._options(id), id))):
            return None
        fields = json.loads(zlib.decompress(found.data))
        message = ChatMessage("assistant", fields["text"], calls=tuple(ToolCall(*each) for each in fields["calls"]))
        place = None if found.turn is None else Previous(name, found.turn, found.is_last)
        return StoredReply(fields["response"], message, fields["system"], fields.get("added_tools", []), place)

    async def items(self, ids: Sequence[str]) -> dict[str, dict[str, Any]]:
        """The items that are found, by id. It asks once for each session."""
        by_session = defaultdict[str, set[str]](set)
        for found in filter(None, map(_ITEM_ID.fullmatch, ids)):
            by_session[_session_of(_PREFIX + found[1])].add(_PREFIX + found[1])
        stored: list[bytes] = []
        for name, responses in by_session.items():
            if await self._has_session(name):
                call = ReadAttachments(SessionOptions(name, tenant=self._tenant), tuple(responses))
                stored += await self._call(call) or []
        return await asyncio.to_thread(_items_in, stored) if stored else {}

    async def delete(self, id: str) -> None:
        """A named session keeps the response's turns: they are its caller's to delete."""
        options = self._options(id)
        await self._call(DeleteAttachment(options, id, with_turns=options.name.startswith(PREFIX)))

    async def _has_session(self, name: str) -> bool:
        try:
            return name in self._conversations or await result_of(self._submit(HasSession(self._tenant, name)))
        except InputError:  # the id holds no valid name
            return False

    def _options(self, id: str) -> SessionOptions:
        return SessionOptions(_session_of(id), tenant=self._tenant)

    async def _call(self, call: Call[T]) -> T | None:
        """Returns None if the session has been deleted."""
        try:
            return await result_of(self._submit(call))
        except NotFoundError:
            return None


def _items_in(stored: list[bytes]) -> dict[str, dict[str, Any]]:
    return {item["id"]: item for data in stored for item in json.loads(zlib.decompress(data))["response"]["output"]}


def _session_of(id: str) -> str:
    try:
        return base64.urlsafe_b64decode(id[len(_PREFIX) + _RANDOM_CHARACTERS :] + "==").decode()
    except ValueError:
        return ""
