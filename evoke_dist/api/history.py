"""A conversation as a client resends it, and how it is matched against the turns that a session has."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

TAIL_TURNS = 4  # a trimmed history must have one of the session's last turns, to count as the same conversation
_TOOL_RESULT = b"t"
_REPLY = b"a"
_SURROGATE = re.compile("[\ud800-\udfff]")


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON

    def normalized(self) -> "ToolCall":
        """Its arguments as an object that any template can write, and the same however a client spaced them.

        Text that is no JSON object is kept in one, so that an agent can tell the model of its mistake.
        """
        try:
            value = json.loads(self.arguments or "{}")
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            value = {"invalid_arguments": self.arguments}
        return self._replace(arguments=json.dumps(json.loads(valid_unicode(json.dumps(value, ensure_ascii=False)))))


class ChatMessage(NamedTuple):
    """One message of a history that a client keeps. It is a tuple, since thousands are sent with every request."""

    role: str  # user, assistant or tool
    text: str
    pinned: bool = False
    priority: float = 1.0
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # the call that a tool's message answers
    file: str | None = None  # the name of the file that the text is from
    is_instruction: bool = False  # it was sent as a system message, which templates take only at the start

    @property
    def mark(self) -> bytes | None:
        """A digest of a tool call or result, whose text the template rewrites. It is part of the stored format."""
        if not self.calls and self.role != "tool":
            return None
        return _digest(repr((self.role, self.text, [(call.name, call.arguments) for call in self.calls])))

    @property
    def key(self) -> bytes:
        return turn_key(self.role, self.text, self.mark, self.file)


@dataclass(frozen=True)
class ToolChoice:
    required: bool = False
    name: str | None = None  # the one tool that must be called
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # the tools whose arguments must obey their schemas
    schemas: tuple[tuple[str, str], ...] = ()  # by tool: a JSON schema that holds in place of the one that is shown


class Owner(NamedTuple):
    """Whose conversation it is, as far as its client says."""

    user: str | None = None
    cache_key: str | None = None


class StoredTurns(NamedTuple):
    """What the HTTP server needs to know of a session, to match histories against it."""

    keys: list[bytes]
    owner: Owner
    preamble_key: bytes


@dataclass(frozen=True)
class History:
    """A whole conversation, whose last message is to be answered."""

    messages: tuple[ChatMessage, ...]
    keys: tuple[bytes, ...]  # the messages'
    system: str | None = None
    tools: str | None = None  # JSON, in the form that chat templates take
    tool_choice: ToolChoice = ToolChoice()
    template_options: str | None = None  # a JSON object of the chat template's variables
    parent: str | None = None  # a new session copies the messages that it shares with this one
    start: int | None = 0  # the index of the session's turn at which the history begins; None if it may be any
    user: str | None = None  # the client's name for its end user, which operators see
    cache_key: str | None = None  # a digest of the client's name for the conversation
    reply_call_id: str | None = None  # the id that the client gets with the reply's first tool call
    is_guessed: bool = False  # whether only the messages led to its session or its parent, which may be a stranger's

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain tuples pickle several times faster than named ones."""
        return _unpickled, (list(map(tuple, self.messages)), vars(self) | {"messages": ()})

    @property
    def owner(self) -> Owner:
        return Owner(self.user, self.cache_key)

    @property
    def preamble_key(self) -> bytes:
        return preamble_key(self.system, self.tools, self.template_options)

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in json.loads(self.tools or "[]")]


def _unpickled(messages: list[tuple[Any, ...]], fields: dict[str, Any]) -> History:
    return replace(History(**fields), messages=tuple(map(ChatMessage._make, messages)))


def valid_unicode(text: str) -> str:
    """A client that cuts text by UTF-16 units leaves half a character, which becomes U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def turn_key(role: str, text: str, mark: bytes | None, file: str | None) -> bytes:
    """Equal keys mean the same turn. The first byte tells the role."""
    return role[0].encode() + (mark or _digest(f"{file}\0{text.strip()}"))


def preamble_key(system: str | None, tools: str | None, template_options: str | None) -> bytes:
    """Equal keys mean the same text before the turns."""
    return b"".join(_digest(text or "") for text in (system, tools, template_options))


def has_tools(preamble_key: bytes) -> bool:
    none = _digest("")
    return preamble_key[len(none) : 2 * len(none)] not in (none, b"")


def _digest(text: str) -> bytes:
    return hashlib.sha256(len(encoded := text.encode()).to_bytes(8, "little") + encoded).digest()[:16]


def last_exchange_start(keys: Sequence[bytes]) -> int:
    """The index of the first turn that the last reply answers. It is 0 if there is no reply before that one."""
    return next((at + 1 for at in reversed(range(len(keys) - 1)) if keys[at].startswith(_REPLY)), 0)


def after_trimming(known: Sequence[bytes], sent: Sequence[bytes]) -> dict[int, int]:
    """If `sent` is `known` with turns left out or tool results replaced, maps indices in `sent` to those in `known`.

    Otherwise the result is empty. Any other edit is the user's, and what follows it must be computed again.
    """
    pairs = _align(known, sent)
    common = next((at for at in range(len(pairs)) if pairs.get(at) != at), len(pairs))
    if len(pairs) < common + 2 or pairs[last := max(pairs)] < len(known) - TAIL_TURNS:
        return {}
    is_trimmed = pairs[last] > last or all(at in pairs or sent[at][:1] == _TOOL_RESULT for at in range(last))
    return pairs if is_trimmed else {}


def _align(known: Sequence[bytes], sent: Sequence[bytes]) -> dict[int, int]:
    """Pairs equal turns in order, in linear time. After a difference, it finds its place again at a unique turn."""
    counts, pairs, expected = Counter(known), dict[int, int](), 0
    unique = {key: at for at, key in enumerate(known) if counts[key] == 1}
    for at, key in enumerate(sent):
        found = expected if expected < len(known) and known[expected] == key else unique.get(key, -1)
        if found >= expected:
            for back in range(min(at, found - expected) + 1):
                if at - back in pairs or sent[at - back] != known[found - back]:
                    break
                pairs[at - back] = found - back
            expected = found + 1
    return pairs
