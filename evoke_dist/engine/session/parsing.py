"""Parses callers' texts in the sandbox, so that a costly one takes neither the engine's memory nor its workers."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from evoke_client.errors import BusyError, InputError
from evoke_dist.documents import bounded, formats
from evoke_dist.documents.outline import Outline
from evoke_dist.engine.scheduler.needs import Wait, process_text
from evoke_dist.model.template import ChatTemplate, TokenizedMessage

T = TypeVar("T")

_SHORT_CHARACTERS = 4096  # of prose, whose parsing takes a few milliseconds
_WAIT_SECONDS = 3600.0  # the sandbox has deadlines of its own


@dataclass(frozen=True)
class Parser:
    tenant: str

    async def visible_text(self, text: str, file_name: str | None) -> str:
        if not formats.is_rendered(file_name):
            return text
        return await _outcome(bounded.visible_text(text, file_name, self.tenant))

    async def parse(
        self, template: ChatTemplate, role: str, text: str, file_name: str | None
    ) -> tuple[TokenizedMessage, Outline]:
        """What `MessageFactory.message` would otherwise work out itself."""
        framed = await process_text(len(text), lambda: template.frame("user" if role == "tool" else role, text))
        return framed, await self.outline(framed.text, file_name)

    async def outline(self, text: str, file_name: str | None) -> Outline:
        """A text that passes the bounds, or crashes its parser, is still read, without sections."""
        if is_cheap(text, file_name):
            return formats.find_outline(text, file_name)
        try:
            fields = await _outcome(bounded.find_outline(text, file_name, self.tenant))
        except InputError:
            return await process_text(len(text), lambda: formats.bare_outline(text, file_name))
        return await process_text(len(text), lambda: bounded.as_outline(fields))


def is_cheap(text: str, file_name: str | None) -> bool:
    """Whether the engine may parse it itself. The parsers of code are native, and can crash."""
    return len(text) <= _SHORT_CHARACTERS and not formats.is_code(file_name)


async def _outcome(future: Future[T]) -> T:
    try:
        if not await Wait(future, _WAIT_SECONDS):
            raise BusyError("the machine is too busy to read the text: try again later")
        return future.result()
    finally:
        future.cancel()
