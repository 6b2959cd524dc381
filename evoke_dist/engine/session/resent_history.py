"""A history that a client resends whole: which of it a session already has, and how the rest becomes messages."""

import itertools
from collections.abc import Sequence

from evoke_dist.api.requests import History, Question, Said
from evoke_dist.blocks.keys import digest
from evoke_dist.engine.session.message import Drafter, Message
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.errors import UnavailableError
from evoke_dist.model import tools
from evoke_dist.model.template import ChatTemplate, Framed
from evoke_dist.store.interface import Storage


class Resent:
    def __init__(self, template: ChatTemplate, history: History, question: Question) -> None:
        """Refuses tools that the template cannot take."""
        self._template, self.history, self.question = template, history, question
        self.messages, self.header_tokens = history.messages, len(template.generation_prompt)
        self._framed: dict[int, Framed] = {}
        if history.tools:
            tools.preamble(template, history.system, history.tools)
        for at in [at for at, said in enumerate(self.messages) if said.calls][-1:]:
            self._frame(at)

    def in_common(self, turns: Sequence[Message]) -> tuple[int, int]:
        """Where the longest run of the history's first messages begins among the turns, and its length."""
        runs = []
        for start in [0] if self.history.anchored else range(len(turns)):
            pairs = zip(range(len(self.messages) - 1), itertools.islice(turns, start, None), strict=False)
            runs.append((sum(1 for _ in itertools.takewhile(lambda pair: self._is(*pair), pairs)), start))
        length, start = max(runs, default=(0, 0))
        return start if length or self.history.anchored else len(turns), length

    def pinned(self, already: Sequence[Message]) -> list[Message]:
        """Drafts of the messages that it pins, other than those."""
        wanted = (at for at, said in enumerate(self.messages) if said.pinned)
        new = (at for at in wanted if at == len(self.messages) - 1 or not any(self._is(at, each) for each in already))
        return [self.draft(Drafter(self._template, 0), at) for at in new]

    def draft(self, drafter: Drafter, at: int) -> Message:
        said = self.messages[at]
        message = drafter.message(said.role, said.text, None, said.pinned, said.priority, framed=self._frame(at))
        message.mark = self._mark(at)
        return message

    def _is(self, at: int, message: Message) -> bool:
        """Texts count as the same if the template writes them so, as it does a reply with and without its thinking."""
        said, mark = self.messages[at], self._mark(at)
        if said.role != message.role or mark or message.mark:
            return mark is not None and mark == message.mark
        text = message.text.strip()
        return said.text.strip() == text or self._template.as_written(said.role, said.text).strip() == text

    def _mark(self, at: int) -> bytes | None:
        said = self.messages[at]
        if not said.calls and said.role != "tool":
            return None
        return digest(repr((said.role, said.text, [(call.name, call.arguments) for call in said.calls])).encode())[:16]

    def _frame(self, at: int) -> Framed | None:
        if self._mark(at) and at not in self._framed:
            start = next(index for index in range(at, -1, -1) if self.messages[index].calls)
            results = list(itertools.takewhile(_is_result, self.messages[start + 1 :]))
            self._framed |= enumerate(tools.exchange(self._template, self.messages[start], results), start)
        return self._framed.get(at)


def turns_of(transcript: Transcript) -> list[Message]:
    """Named sources are no part of any client's history, and stay whatever it says."""
    return [message for message in transcript.in_order()[1:] if message.name is None]


def read_transcript(storage: Storage, tenant: str, name: str) -> Transcript:
    """Without taking the session over. It is empty if the session is gone."""
    try:
        return Transcript.replayed(storage.peek_log(tenant, name))
    except UnavailableError:
        return Transcript()


def _is_result(said: Said) -> bool:
    return said.role == "tool"
