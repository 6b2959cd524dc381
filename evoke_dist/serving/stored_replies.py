"""Stores a reply's response with it in its session, so that it can be fetched, or continued by its id."""

import asyncio
import base64
import json
import secrets
import zlib
from typing import Any, NamedTuple

from evoke_dist.api.history import ChatMessage, ToolCall
from evoke_dist.api.requests import SessionOptions
from evoke_dist.engine.calls import Attach, ReadAttachment
from evoke_dist.serving.backend import result_of
from evoke_dist.serving.chat import Chats, Previous

_PREFIX, _RANDOM_CHARACTERS = "resp_", 16


class StoredReply(NamedTuple):
    response: dict[str, Any]
    message: ChatMessage
    system: list[str]  # the system messages that go on applying
    place: Previous | None = None  # None if the reply is no longer in its session


def new_id(session: str) -> str:
    """An id holds its session's name, so the server keeps no table of them."""
    encoded = base64.urlsafe_b64encode(session.encode()).decode().rstrip("=")
    return f"{_PREFIX}{secrets.token_hex(_RANDOM_CHARACTERS // 2)}{encoded}"


class StoredReplies:
    def __init__(self, chats: Chats, tenant: str) -> None:
        self._backend, self._conversations, self._tenant = chats.backend, chats.conversations[tenant], tenant

    async def save(self, id: str, message_id: int, reply: StoredReply) -> None:
        fields = {"response": reply.response, "text": reply.message.text, "calls": reply.message.calls}
        await self._attach(id, (message_id, zlib.compress(json.dumps(fields | {"system": reply.system}).encode())))

    async def load(self, id: str) -> StoredReply | None:
        name = _session_of(id)
        if name not in self._conversations and not await asyncio.to_thread(
            self._backend.has_session, self._tenant, name
        ):
            return None
        call = ReadAttachment(SessionOptions(name, tenant=self._tenant), id)
        if not (found := await result_of(self._backend.submit(call))):
            return None
        fields = json.loads(zlib.decompress(found.data))
        message = ChatMessage("assistant", fields["text"], calls=tuple(ToolCall(*each) for each in fields["calls"]))
        place = None if found.turn is None else Previous(name, found.turn, found.is_last)
        return StoredReply(fields["response"], message, fields["system"], place)

    async def delete(self, id: str) -> None:
        await self._attach(id, None)

    async def _attach(self, id: str, attached: tuple[int, bytes] | None) -> None:
        await result_of(
            self._backend.submit(Attach(SessionOptions(_session_of(id), tenant=self._tenant), id, attached))
        )


def _session_of(id: str) -> str:
    try:
        return base64.urlsafe_b64decode(id[len(_PREFIX) + _RANDOM_CHARACTERS :] + "==").decode()
    except ValueError:
        return ""
