"""Turns a reply's tokens into pieces of text as they are generated."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Holds back half a character, and any text that may turn out to be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: tuple[str, ...]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._stream = DecodeStream(skip_special_tokens=True)
        self._undecoded: list[int] = []  # the tokens that the stream holds back
        self._held = ""
        self.stopped = False  # whether a stop string was found

    def push(self, token: int) -> str:
        self._undecoded.append(token)
        try:
            new = self._stream.step(self._tokenizer, token)
        except Exception:  # with byte fallback, an invalid byte changes how the bytes before it are decoded
            self._stream, new = DecodeStream(skip_special_tokens=True), self._tokenizer.decode(self._undecoded)
        return self._release(new, is_last=False) if new else ""

    def finish(self) -> str:
        """Returns the text that is still held back."""
        return "" if self.stopped else self._release(self._tokenizer.decode(self._undecoded), is_last=True)

    def _release(self, new: str, is_last: bool) -> str:
        text, self._undecoded = self._held + new, []
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        partial = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        ready = len(text) - (0 if is_last else max(partial, default=0))
        self._held = text[ready:]
        return text[:ready]
