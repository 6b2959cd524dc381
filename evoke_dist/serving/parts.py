"""The parts of a message's content. Agents resend a history for ever, so a part that cannot be read becomes a note."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from evoke_client.errors import InputError
from evoke_dist.api.history import ChatMessage

_MEDIA = ("image", "audio", "video")


class Piece(NamedTuple):
    """A part, as the model reads it."""

    text: str
    file: str | None = None  # the name of the file that the text is from
    refusal: InputError | None = None  # why the text is only a note; it is raised if the user has just sent the part


class Sent(NamedTuple):
    at: int  # its index in the request
    message: ChatMessage
    refusal: InputError | None = None


def left_out(kind: str) -> Piece:
    """For a part of a type that is not read."""
    medium = next((each for each in _MEDIA if each in kind), None)
    if not medium:
        return Piece(f"[{kind:.40} left out]")
    refusal = InputError(f"a part of type {kind!r:.40} is not supported: only text and files are read")
    return Piece(f"[{medium} left out: only text can be read]", refusal=refusal)


def unreadable(error: InputError) -> Piece:
    return Piece(f"[file left out: {error}]", refusal=error)


def only_type_unless(known: Collection[str]) -> Callable[[Any], Any]:
    """A validator that empties a part of any other type, whose fields may mean anything."""

    def emptied(part: Any) -> Any:
        is_unknown = isinstance(part, dict) and isinstance(part.get("type"), str) and part["type"] not in known
        return {"type": part["type"]} if is_unknown else part

    return emptied


def with_pieces(at: int, message: ChatMessage, pieces: Sequence[Piece]) -> Iterator[Sent]:
    """Gives the message its text. A user's files become messages of their own, before it."""
    files = [piece for piece in pieces if piece.file and message.role == "user"]
    for file in files:
        yield Sent(at, message._replace(text=file.text, file=file.file))
    others = [piece for piece in pieces if not piece.file] if files else pieces
    text = _joined(others, message.role)
    if text.strip() or not files:
        refusal = next((piece.refusal for piece in others if piece.refusal), None)
        yield Sent(at, message._replace(text=text), refusal)


def _joined(pieces: Sequence[Piece], role: str) -> str:
    """A reply's text after a tool call already begins with the line break."""
    texts = [piece.text for piece in pieces]
    if role == "assistant":
        texts[1:] = [text.removeprefix("\n") for text in texts[1:]]
    return "\n".join(texts)
