"""Closes a JSON answer that is about to run out of tokens, so that it still obeys its schema.

A small model often loops inside a string or a list. The reply's `finish_reason` is then "length".
"""

import math
import re
import string
from collections import Counter
from typing import TYPE_CHECKING

from evoke_dist.model.replies import THINK, THINK_END

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_STRING_MARKS = re.compile(rb'\\.?|"', re.DOTALL)
_MAY_OPEN = re.compile(rb'["\[{,\\]')  # after any other token, closing takes about as long as before it
_CLOSERS = {False: b"}],", True: b'"'}  # by whether the text ends inside a string
_OTHERS = string.digits[1:] + '0nft"[{' + string.ascii_letters + string.punctuation + " "
_FILLERS = b"@." + _OTHERS.encode() + bytes(range(0x80, 0x100))  # the last complete a character
_SLACK_TOKENS, _FAR_TOKENS = 8, 128
_BYTES_PER_TOKEN = 8


class JsonCloser:
    def __init__(self, tokenizer: "LLTokenizer", schema: str, in_reasoning: bool) -> None:
        self._tokenizer, self._text = tokenizer, THINK.encode() * in_reasoning
        self._longest_tokens = 4 * _SLACK_TOKENS + len(schema) // 2  # closing hardly takes more than this
        self._needed_tokens, self._checked_at = 0, math.inf  # at the last check, and the tokens that were left then
        self._byte_tokens: dict[int, list[int]] = {}

    def check(self, matcher: "LLMatcher", token: int, left_tokens: int) -> list[int] | None:
        """Returns the tokens to write instead of `token`, if the answer could not be closed after it."""
        piece, needed = self._tokenizer.decode_bytes([token]), self._needed_tokens
        may_grow = _MAY_OPEN.search(piece) and left_tokens < 2 * needed + _FAR_TOKENS
        is_due = may_grow or left_tokens <= max(2 * needed + _SLACK_TOKENS, self._checked_at - 2 * _SLACK_TOKENS)
        is_reasoning = (self._text or piece).startswith(b"<")
        if is_due and left_tokens <= self._longest_tokens and not is_reasoning:
            (ahead := matcher.deep_copy()).consume_token(token)
            if (closing := self._closing(ahead, self._text + piece, left_tokens - 1)) is not None:
                self._needed_tokens, self._checked_at = len(closing), left_tokens
            elif (closing := self._closing(matcher.deep_copy(), self._text, left_tokens)) is not None:
                return closing
            else:
                self._longest_tokens = 0  # it is too late
        self._text = (self._text + piece).rpartition(THINK_END.encode())[2]
        return None

    def _closing(self, matcher: "LLMatcher", text: bytes, most_tokens: int) -> list[int] | None:
        """A short way to the end of the grammar, which it finds byte by byte."""
        in_string, closing, used = _ends_in_string(text, False), b"", Counter[int]()
        while not matcher.is_accepting():
            if not (step := matcher.compute_ff_bytes()):
                byte = self._first_allowed(matcher, _CLOSERS[in_string])
                if byte is None:  # the least used first, so that no pattern is followed in a circle
                    byte = self._first_allowed(matcher, bytes(sorted(_FILLERS, key=used.__getitem__)))
                if byte is None:
                    return None
                step, used[byte] = bytes([byte]), used[byte] + 1
            matcher.consume_tokens([token for byte in step for token in self._tokens_of(byte)])
            in_string, closing = _ends_in_string(step, in_string), closing + step
            if b'"' in step:
                used.clear()
            if matcher.is_error() or len(closing) > _BYTES_PER_TOKEN * most_tokens:
                return None
        return tokens if len(tokens := self._tokenizer.tokenize_bytes(closing)) <= most_tokens else None

    def _first_allowed(self, matcher: "LLMatcher", candidates: bytes) -> int | None:
        return next((byte for byte in candidates if matcher.validate_tokens(self._tokens_of(byte))), None)

    def _tokens_of(self, byte: int) -> list[int]:
        if byte not in self._byte_tokens:
            self._byte_tokens[byte] = self._tokenizer.tokenize_bytes(bytes([byte]))
        return self._byte_tokens[byte]


def _ends_in_string(text: bytes, begins_in_string: bool) -> bool:
    return begins_in_string ^ bool(_STRING_MARKS.findall(text).count(b'"') % 2)
