"""Turns a reply's tokens into pieces of text as they are generated."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from evoke_dist.model.replies import ReasoningSplitter
from evoke_dist.model.translator import Translator


class Detokenizer:
    """Holds back half a character, and any text that may turn out to be the start of a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: tuple[str, ...],
        skips_special: bool = True,
        reasoning: ReasoningSplitter | None = None,
        translator: Translator | None = None,
    ) -> None:
        """With `reasoning`, stop strings apply only to the answer."""
        self._translator = translator
        self._reasoning = reasoning if stops else None
        self._tokenizer, self._stops, self._skips_special = tokenizer, stops, skips_special
        self._stream = DecodeStream(skip_special_tokens=skips_special)
        self._undecoded: list[int] = []  # the tokens that the stream holds back
        self._held = ""
        self.stop_string: str | None = None  # the one that was found

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int, may_stop: bool = True) -> str:
        self._undecoded.append(token)
        try:
            new = self._stream.step(self._tokenizer, token)
        except Exception:  # with byte fallback, an invalid byte changes how the bytes before it are decoded
            self._stream, new = DecodeStream(skip_special_tokens=self._skips_special), self._decode_rest()
        return self._release(new, self._stops if may_stop else (), is_last=False) if new else ""

    def finish(self) -> str:
        """Returns the text that is still held back."""
        return "" if self.stopped else self._release(self._decode_rest(), self._stops, is_last=True)

    def _decode_rest(self) -> str:
        return str(self._tokenizer.decode(self._undecoded, skip_special_tokens=self._skips_special))

    def _release(self, new: str, stops: tuple[str, ...], is_last: bool) -> str:
        self._undecoded = []
        if self._translator:
            new = self._translator.translate(new, is_last)
        thought, answer = self._reasoning.split(new, is_last) if self._reasoning else ("", new)
        return thought + self._before_stop(answer, stops, is_last)

    def _before_stop(self, new: str, stops: tuple[str, ...], is_last: bool) -> str:
        text = self._held + new
        if found := [(at, stop) for stop in stops if (at := text.find(stop)) >= 0]:
            end, self.stop_string = min(found)
            return text[:end]
        partial = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        ready = len(text) - (0 if is_last else max(partial, default=0))
        self._held = text[ready:]
        return text[:ready]
