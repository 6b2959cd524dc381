"""A session's state in memory. Applying changes as they happen gives the same state as replaying the log later."""

import os
from collections.abc import Callable, Iterable
from itertools import groupby

from evoke_client.api.requests import SourceFile
from evoke_dist.api.history import Owner, preamble_key
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.blocks.summary import MARK, MAX_LINKS, Summary, Usage, count_tokens
from evoke_dist.context.messages import PREAMBLE, Message, Messages
from evoke_dist.engine.session.change import Carried, Change, Scores, Setup, validating
from evoke_dist.engine.session.folded_history import FoldedHistory
from evoke_dist.engine.session.traces import Trace, Traces

REREAD_TOKENS = 128
_USER_LABEL = "of "


class Transcript(Messages):
    def __init__(self) -> None:
        super().__init__()
        self.setup: Setup | None = None
        self.named: dict[str, Message] = {}
        self.files: dict[str, SourceFile] = {}  # by source name
        self.system = Message(-1, "system", pinned=True)
        self.preamble: Message | None = None  # the rest of the system message, if that is tiered
        self.pinned: list[Message] = []
        self.focus: Message | None = None  # until the next remembered turn
        self.folded: FoldedHistory | None = None
        self.trace: Trace | None = None  # of the last remembered turn, even if that has been removed
        self.traced_reply: int | None = None  # the id of that turn's reply
        self.traces = Traces()
        self.labels: dict[str, str] = {}
        self.attachments: dict[str, tuple[int, bytes]] = {}  # as in Change
        self.tokens = 0
        self.text_tokens = 0  # without the framing
        self.turns = 0
        self.next_id = 0
        self.rekeyed: set[Summary] = set()  # spans that were recomputed, whose new keys are not in the log yet

    @staticmethod
    def replayed(payloads: Iterable[bytes]) -> "Transcript":
        transcript = Transcript()
        for payload in payloads:
            with validating():
                transcript.apply(Change.decode(payload))
        return transcript

    def apply(self, change: Change) -> None:
        self.trace = change.trace or self.trace
        self.labels |= change.labels
        if "user" in change.labels:
            self.labels |= user_labels([change.labels["user"]])
        for label, attached in change.attachments.items():
            self.attachments.pop(label, None)
            self.attachments |= {label: attached} if attached else {}
        self.setup = change.setup or self.setup
        removed = [self.messages[id].name for id in change.removed]
        for id in change.removed:
            self._remove(self.messages[id])
        for id, pinned in change.pins.items():
            self._pin(self.messages[id], pinned)
        self.folded = change.folded or self.folded
        for id, key in change.remaps.items():
            if id in self.spans:
                self.spans[id].key = key
        self.turns += change.scores is not None
        for message in change.messages:
            self._add(message)
        for name in removed:
            if name is not None and name not in self.named:
                self.files.pop(name, None)
        self.files |= {name: file for name, file in change.files.items() if name in self.named}
        if change.scores:
            self._score(change.scores)
            self.traced_reply = change.messages[-1].id if change.messages else None
            if change.trace and self.traced_reply is not None:
                self.trace = change.trace | {"turn": self.turns}
                self.traces.add(self.traced_reply, self.trace)
        self.traces.packed |= change.traces
        for id, count in change.widened.items():
            self.messages[id].wide_blocks = count
        if change.carried:
            self._carry(change.carried)
        if change.focus is not None:
            self.focus = self.messages[change.focus]
        elif self.focus and (change.scores or self.focus.id not in self.messages):
            self.focus = None

    @property
    def owner(self) -> Owner:
        return Owner(self.labels.get("user"), self.labels.get("cache_key"))

    @property
    def users(self) -> set[str]:
        """Every `user` whose text the session may have, so that it is erased with each of them."""
        return {label.removeprefix(_USER_LABEL) for label in self.labels if label.startswith(_USER_LABEL)}

    @property
    def preamble_key(self) -> bytes:
        return preamble_key(*self.setup.preamble, self.setup.template_options) if self.setup else b""

    def source(self, name: str) -> Message | None:
        """The source with this name, or else the latest whose file was typed as it."""
        if name not in self.named:
            name = next((own for own, file in reversed(self.files.items()) if name in file.names), name)
        return self.named.get(name)

    def file_name(self, name: str | None, file: SourceFile | None = None) -> str | None:
        """The name whose suffix gives a source's format: its file's, if it has one."""
        file = file or self.files.get(name or "")
        return os.fsdecode(file.path) if file and file.path else name

    def rekey(self, span: Summary, key: BlockKey) -> None:
        """Points a span at newly computed KV."""
        if span.key != key and self.holds(span):
            self.rekeyed.add(span)
        span.key = key

    def refers_to(self, span: Summary) -> bool:
        if self.holds(span) or span.id == MARK:
            return True
        return bool(self.folded and any(cache.span is span for cache in self.folded.caches))

    def keeps_exact(self) -> bool:
        """Whether a history that fits is prefilled again after a change before its end. A short one always is."""
        return not (self.setup and self.setup.drifting) or self.tokens - self.system.tokens <= REREAD_TOKENS

    def has_folded(self, message: Message) -> bool:
        return bool(self.folded and not message.pinned and message.id < self.folded.through)

    def protects(self, span: Summary) -> bool:
        return self.holds(span) and self.messages[span.message].pinned

    def in_order(self, without: Message | None = None) -> list[Message]:
        """The system message, then the sources and turns. A tiered preamble is not among them."""
        left_out = (self.system, self.preamble, without)
        return [self.system, *(message for message in self.messages.values() if message not in left_out)]

    def protected(self, without: Message | None = None) -> list[Message]:
        """The messages that are always in the working set: the system message, then the pinned ones."""
        return [self.system, *(message for message in self.pinned if message is not without)]

    def latest(self, room_tokens: int, shown: Callable[[Message], bool] = lambda _: True) -> list[Summary]:
        """The newest unprotected blocks that fit, in order. Their messages' framing counts against the room."""
        blocks: list[Summary] = []
        for message in reversed(self.messages.values()):
            if message.pinned or message is self.preamble or not shown(message) or not message.blocks:
                continue
            room_tokens -= count_tokens(message.opener + message.title + message.closer)
            for block in reversed(message.blocks):
                if (room_tokens := room_tokens - len(block)) < 0:
                    return blocks[::-1]
                blocks.append(block)
        return blocks[::-1]

    def framed(self, blocks: Iterable[Summary]) -> list[Summary]:
        """The blocks with their messages' framing around them, also where only a part of a message is given."""
        runs = groupby(blocks, lambda block: self.messages[block.message])
        return [span for message, run in runs for span in (*message.opener, *message.title, *run, *message.closer)]

    def before(self, span: Summary, room_tokens: int) -> list[Summary]:
        """The spans just before this one in its message, as many as fit."""
        earlier = []
        while (previous := self.spans.get(span.id - 1)) is not None and previous.message == span.message:
            if (room_tokens := room_tokens - len(previous)) < 0:
                break
            earlier.append(span := previous)
        return earlier[::-1]

    def _add(self, message: Message) -> None:
        self.insert(message)
        for span in message.spans:
            span.usage.last_turn = self.turns
        self.tokens += message.tokens
        self.text_tokens += count_tokens(message.blocks)
        self.next_id = max(self.next_id, message.id + len(message.spans) + 1)
        if message.role == "system":
            self.system = message
        elif message.role == PREAMBLE:
            self.preamble = message
        elif message.pinned:
            self.pinned.append(message)
        if message.name is not None:
            self.named[message.name] = message

    def _remove(self, message: Message) -> None:
        self.delete(message)
        self.traces.note_removal(message.id, self.turns)
        self.tokens -= message.tokens
        self.text_tokens -= count_tokens(message.blocks)
        if self.has_folded(message):
            self.folded = None  # the message's tokens cannot be taken out of the caches
        if message is self.preamble:
            self.preamble = None
        if message in self.pinned:
            self.pinned.remove(message)
        if message.name is not None:
            del self.named[message.name]

    def _pin(self, message: Message, pinned: bool) -> None:
        message.pinned = pinned
        self.pinned = [each for each in self.in_order()[1:] if each.pinned]
        if self.folded and message.id < self.folded.through:
            self.folded = None

    def _carry(self, carried: Carried) -> None:
        self.turns, self.next_id, self.traced_reply = int(carried.turns), int(carried.next_id), carried.traced_reply
        self.pinned = [self.messages[id] for id in carried.pinned]
        if self.trace and self.traced_reply in self.messages and self.traced_reply not in self.traces.packed:
            self.traces.add(self.traced_reply, self.trace | {"turn": self.turns})  # it was all that a snapshot kept
        for id, (*numbers, links) in carried.usage.items():
            self.spans[id].usage = usage = Usage(*numbers)
            usage.links = tuple(links)

    def _score(self, scores: Scores) -> None:
        for id, share in scores.attention.items():
            self.spans[id].usage.attended(self.turns, share)
        for id, score in scores.matches.items():
            self.spans[id].usage.matched(self.turns, score)
        nearest = scores.recalled[::-1][: MAX_LINKS + 1]
        for id in scores.recalled:
            self.spans[id].usage.recalled([other for other in nearest if other != id])


def user_labels(users: Iterable[str]) -> dict[str, str]:
    return {_USER_LABEL + user: "" for user in users}
