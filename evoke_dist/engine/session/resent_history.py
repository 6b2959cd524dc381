"""Matches the history that an HTTP client resends against a session, and builds messages for the part that is new."""

import itertools
from collections.abc import Sequence

from evoke_dist.api.requests import ChatMessage, History, Question
from evoke_dist.blocks.keys import digest
from evoke_dist.engine.session.message import Message, MessageFactory
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.errors import UnavailableError
from evoke_dist.model import tools
from evoke_dist.model.template import ChatTemplate, TokenizedMessage
from evoke_dist.store.interface import Storage


class ResentHistory:
    def __init__(self, template: ChatTemplate, history: History, question: Question) -> None:
        self._template, self.history, self.question = template, history, question
        self.messages, self.header_tokens = history.messages, len(template.generation_prompt)
        self._framed: dict[int, TokenizedMessage] = {}

    @property
    def fixed_characters(self) -> int:
        """The length of the text that is tokenized for every request: system prompt, tools and pinned messages."""
        texts = (self.history.system, self.history.tools, *(each.text for each in self.messages if each.pinned))
        return sum(len(text) for text in texts if text)

    def check_tools(self) -> None:
        """Raises InputError if the chat template does not support the tools or the tool calls."""
        if self.history.tools:
            tools.preamble(self._template, self.history.system, self.history.tools)
        for at in [at for at, sent in enumerate(self.messages) if sent.calls][-1:]:
            self._frame(at)

    def in_common(self, turns: Sequence[Message]) -> tuple[int, int]:
        """Finds the longest prefix of the history among the turns. Returns its start and its length."""
        runs = []
        for start in [0] if self.history.anchored else range(len(turns)):
            pairs = zip(range(len(self.messages) - 1), itertools.islice(turns, start, None), strict=False)
            runs.append((sum(1 for _ in itertools.takewhile(lambda pair: self._matches(*pair), pairs)), start))
        length, start = max(runs, default=(0, 0))
        return start if length or self.history.anchored else len(turns), length

    def pinned(self, already: Sequence[Message]) -> list[Message]:
        """Builds the messages that the history pins, except those that are pinned `already`."""
        wanted = (at for at, sent in enumerate(self.messages) if sent.pinned)
        new = (
            at for at in wanted if at == len(self.messages) - 1 or not any(self._matches(at, each) for each in already)
        )
        return [self.build(MessageFactory(self._template, 0), at) for at in new]

    def build(self, factory: MessageFactory, at: int) -> Message:
        sent = self.messages[at]
        message = factory.message(sent.role, sent.text, None, sent.pinned, sent.priority, framed=self._frame(at))
        message.mark = self._mark(at)
        return message

    def _matches(self, at: int, message: Message) -> bool:
        """Two texts match if the template renders them alike, such as a reply with and without its reasoning."""
        sent, mark = self.messages[at], self._mark(at)
        if sent.role != message.role or mark or message.mark:
            return mark is not None and mark == message.mark
        text = message.text.strip()
        return sent.text.strip() == text or self._template.as_written(sent.role, sent.text).strip() == text

    def _mark(self, at: int) -> bytes | None:
        sent = self.messages[at]
        if not sent.calls and sent.role != "tool":
            return None
        return digest(repr((sent.role, sent.text, [(call.name, call.arguments) for call in sent.calls])).encode())[:16]

    def _frame(self, at: int) -> TokenizedMessage | None:
        if self._mark(at) and at not in self._framed:
            start = next(index for index in range(at, -1, -1) if self.messages[index].calls)
            results = list(itertools.takewhile(_is_result, self.messages[start + 1 :]))
            self._framed |= enumerate(tools.exchange(self._template, self.messages[start], results), start)
        return self._framed.get(at)


def turns_of(transcript: Transcript) -> list[Message]:
    """The messages that a client's history covers. Named sources are not among them, so no history removes one."""
    return [message for message in transcript.in_order()[1:] if message.name is None]


def read_transcript(storage: Storage, tenant: str, name: str) -> Transcript:
    """Replays a session's log without becoming its writer. The transcript is empty if the session is gone."""
    try:
        return Transcript.replayed(storage.peek_log(tenant, name))
    except UnavailableError:
        return Transcript()


def _is_result(sent: ChatMessage) -> bool:
    return sent.role == "tool"
