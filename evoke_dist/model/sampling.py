"""From logits to tokens, and from tokens to text."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from evoke_dist.errors import ModelError

Logits = NDArray[np.float32]


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        self._temperature, self._top_p = temperature, top_p
        self._random = np.random.default_rng(None if seed is None else seed % 2**64)

    def __call__(self, logits: Logits) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ModelError("the model's logits are not finite: try the dtype bfloat16 or float32")
        if self._temperature == 0:
            return best
        weights = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        order = np.argsort(-weights, kind="stable") if self._top_p < 1 else np.arange(len(weights))
        cumulative = weights[order].cumsum()
        kept = min(int(np.searchsorted(cumulative, self._top_p * cumulative[-1])), len(order) - 1)
        return int(order[np.searchsorted(cumulative, self._random.random() * cumulative[kept], side="right")])


def logprob(logits: Logits, token: int) -> float:
    shifted = logits - logits.max()
    return float(shifted[token] - np.log(np.exp(shifted).sum()))


class TextStream:
    """Turns tokens into pieces of text, holding back half a character and what may become a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], stops: tuple[str, ...]) -> None:
        self._decode, self._stops = decode, stops
        # A token's text can depend on the one before it, so the last tokens decoded stay as context.
        self._context: list[int] = []
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._undecoded.append(token)
        return self._advance(final=False)

    def finish(self) -> str:
        return "" if self.stopped else self._advance(final=True)

    def _advance(self, final: bool) -> str:
        new = self._decode(self._context + self._undecoded)[len(self._decode(self._context)) :]
        if not final and (not new or new.endswith("\ufffd")):
            return ""
        self._context, self._undecoded = self._undecoded, []
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        partial = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        ready = len(text) - (0 if final else max(partial, default=0))
        self._held = text[ready:]
        return text[:ready]
