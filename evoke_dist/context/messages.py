"""A message as a list of spans, and a session's messages in order."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from evoke_dist.api.history import turn_key
from evoke_dist.blocks.keys import BlockKey, Tokens
from evoke_dist.blocks.summary import Summary, count_tokens, text_of
from evoke_dist.documents.outline import Outline

PREAMBLE = "preamble"  # the role of a system prompt and tools that are too long to be protected


@dataclass(eq=False, slots=True)
class Message:
    """`opener` and `closer` are the template's framing, and may be empty. The system message has only an opener."""

    id: int
    role: str
    name: str | None = None
    pinned: bool = False
    priority: float = 1.0
    mark: bytes | None = None  # of a tool call or result: a digest of it as the client sent it
    time: int | None = None  # when it arrived, in seconds since 1970
    file: str | None = None  # the name of a file that was sent as a turn of the conversation
    is_unnamed_document: bool = False  # it was added with neither a name nor a role
    is_instruction: bool = False  # a client sent it as a system message, after the first turn
    generated_tokens: int = 0  # of a reply over HTTP: how many of its last tokens the model wrote in this conversation
    call_id: str | None = None  # of such a reply's first tool call; it is random, so only its client knows it
    wide_blocks: int = 0  # how many of its first blocks were computed after enough text to combine in a long prompt
    opener: list[Summary] = field(default_factory=list)
    title: list[Summary] = field(default_factory=list)  # framing that tells the model a source's name
    blocks: list[Summary] = field(default_factory=list)
    closer: list[Summary] = field(default_factory=list)
    outline: Outline = field(default_factory=Outline)
    # The rest are not stored in the log.
    segment_starts: Sequence[int] = ()  # indices into blocks
    summary_keys: list[BlockKey] = field(default_factory=list)  # of its segments' embeddings, and of their sinks
    _key: bytes | None = None

    @property
    def key(self) -> bytes:
        """The same as that of a `ChatMessage` that says the same."""
        self._key = self._key or turn_key(self.role, self.text, self.mark, self.file)
        return self._key

    @property
    def is_turn(self) -> bool:
        """Whether a client's resent history covers it."""
        return self.name is None and self.role not in ("system", PREAMBLE)

    @property
    def is_document(self) -> bool:
        return self.name is not None or self.file is not None or self.is_unnamed_document

    @property
    def is_spoken(self) -> bool:
        """Whether it is a part of the conversation proper, which always keeps its role and its place."""
        return self.is_turn and not self.is_document

    @property
    def spans(self) -> list[Summary]:
        return [*self.opener, *self.title, *self.blocks, *self.closer]

    @property
    def tokens(self) -> int:
        return count_tokens(self.spans)

    @property
    def text(self) -> str:
        return text_of(self.blocks)

    def says_the_same(self, other: "Message") -> bool:
        """A source that was stored without a title has no outline either, and is not read again for that."""
        parts = ("text", "role", "pinned", "priority", *["outline"] * bool(self.title))
        return all(getattr(self, part) == getattr(other, part) for part in parts)

    def span(self, id: int, tokens: Tokens, text: str | None = None) -> Summary:
        """Makes a span of this message. Without text, the span is framing."""
        return Summary(id, tokens, text or "", text is None, self.id, self.role, self.name or self.file, self.priority)


class Messages:
    """A session's messages, with the look-ups that take no longer in a long session than in a short one."""

    def __init__(self) -> None:
        self.messages: dict[int, Message] = {}  # by id, in order
        self.spans: dict[int, Summary] = {}  # by id
        self._turn_ids: list[int] = []  # ascending
        self._user_turn_ids: list[int] = []

    def holds(self, span: Summary) -> bool:
        return self.spans.get(span.id) is span

    def turns_after(self, message: Message) -> Iterator[Message]:
        start = bisect_right(self._turn_ids, message.id)
        return self._turns(range(start, len(self._turn_ids)))

    def turns_before(self, message: Message) -> Iterator[Message]:
        """The nearest first."""
        end = bisect_left(self._turn_ids, message.id)
        return self._turns(reversed(range(end)))

    def first_user_turn(self) -> Message | None:
        return self.messages[self._user_turn_ids[0]] if self._user_turn_ids else None

    def user_turn_before(self, message: Message) -> Message | None:
        at = bisect_left(self._user_turn_ids, message.id)
        return self.messages[self._user_turn_ids[at - 1]] if at else None

    def user_turn_after(self, message: Message) -> Message | None:
        at = bisect_right(self._user_turn_ids, message.id)
        return self.messages[self._user_turn_ids[at]] if at < len(self._user_turn_ids) else None

    def reply_to(self, message: Message) -> Message | None:
        """The assistant's message that directly follows this one."""
        following = next(self.turns_after(message), None)
        return following if following and following.role == "assistant" else None

    def answered_by(self, reply: Message) -> Message | None:
        said = next(self.turns_before(reply), None) if reply.role == "assistant" else None
        return said if said and said.role == "user" else None

    def call_of(self, result: Message) -> Message | None:
        return next((turn for turn in self.turns_before(result) if turn.role == "assistant"), None)

    def results_of(self, call: Message) -> list[Message]:
        return list(takewhile(lambda turn: turn.role == "tool", self.turns_after(call)))

    def insert(self, message: Message) -> None:
        self.messages[message.id] = message
        self.spans.update((span.id, span) for span in message.spans)
        for ids in self._lists_of(message):
            insort(ids, message.id)

    def delete(self, message: Message) -> None:
        del self.messages[message.id]
        for span in message.spans:
            del self.spans[span.id]
        for ids in self._lists_of(message):
            del ids[bisect_left(ids, message.id)]

    def _lists_of(self, message: Message) -> list[list[int]]:
        if not message.is_spoken:
            return []
        return [self._turn_ids, self._user_turn_ids] if message.role == "user" else [self._turn_ids]

    def _turns(self, places: Iterable[int]) -> Iterator[Message]:
        return (self.messages[self._turn_ids[at]] for at in places)
